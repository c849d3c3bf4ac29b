import pytest

import elm
from elm.plan.preflight import preflight
from tests.families import write_config

pytestmark = pytest.mark.usefixtures("one_device")


def state_of(folder, model_type, *overrides):
    """transformers' defaults are the sizes of a published model."""
    (write_config(folder, "bert") / "config.json").write_text(f'{{"model_type": "{model_type}"}}')
    with pytest.MonkeyPatch.context() as patch:
        for module in ("elm.infer.capacity", "elm.plan.preflight"):
            patch.setattr(f"{module}.device_memory", lambda _: 10**13)
        facts = preflight(elm.load_config(str(folder), "loader=bf16", *overrides))
    return {entry.pop("kind"): entry for entry in facts["state"]}


def test_latent_attention_caches_only_its_latent(tmp_path):
    assert state_of(tmp_path, "deepseek_v3")["paged"]["bytes_per_token"] == 61 * (512 + 64) * 2


def test_sliding_layers_get_room_for_their_windows_alone(tmp_path):
    state = state_of(tmp_path, "gpt_oss")
    assert state["paged"] == {"bytes_per_token": 18 * 2 * 8 * 64 * 2, "tokens": 32 * 131072}
    assert state["windowed"]["bytes_per_token"] == 18 * 2 * 8 * 64 * 2
    assert 32 * 128 < state["windowed"]["tokens"] < 2 * 32 * 128


def test_layers_that_reuse_keys_and_values_store_none(tmp_path):
    state = state_of(tmp_path, "gemma4_text", "model.config_overrides.num_kv_shared_layers=18")
    assert [state[kind]["bytes_per_token"] for kind in ("windowed", "paged")] == [10 * 8 * 256 * 2, 2 * 8 * 512 * 2]


def test_a_recurrent_state_has_one_size_at_any_length(tmp_path):
    expected = {"bytes_per_sequence": 24 * (32 * 128 * 128 + 3 * 8192) * 4, "slots": 64}
    assert state_of(tmp_path, "qwen3_5_text")["recurrent"] == expected
