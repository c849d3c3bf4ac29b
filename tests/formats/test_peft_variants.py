"""Adapters as PEFT writes them. `tests/peers/test_peft.py` has PEFT write them itself."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import elm
from elm.formats.tensors import model_tensors
from tests.checkpoints import write_llama
from tests.training_runs import model_of, run_config, tensors

pytestmark = pytest.mark.usefixtures("one_device")
Q0, Q1 = (f"model.layers.{layer}.self_attn.q_proj" for layer in (0, 1))
TABLE, NORM = "model.embed_tokens.weight", "model.layers.1.input_layernorm.weight"


def draw(*shape):
    return np.random.default_rng(shape).normal(0, 0.1, shape).astype(np.float32)


def factors(path, rank, outputs=64):
    return {f"{path}.lora_A.weight": draw(rank, 64), f"{path}.lora_B.weight": draw(outputs, rank)}


def write_adapter(folder, stored, **settings):
    folder.mkdir()
    save_file({f"base_model.model.{name}": each for name, each in stored.items()}, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["q_proj"], "use_dora": False}
    (folder / "adapter_config.json").write_text(json.dumps(config | settings))
    return f"model.adapter={folder}"


def test_patterns_saved_modules_and_a_tied_head_give_the_right_weights(chats, tmp_path):
    base = write_llama(tmp_path / "base", tie_word_embeddings=True)
    stored = factors(Q0, 4) | factors(Q1, 2) | factors("lm_head", 4, 320) | {TABLE: draw(320, 64), NORM: draw(64)}
    patterns = {"rank_pattern": {"1.self_attn.q_proj": 2}, "alpha_pattern": {r"layers\.0.*": 3}}
    adapter = write_adapter(tmp_path / "adapter", stored, **patterns)
    expected = tensors(base)
    expected["lm_head.weight"] = expected[TABLE] + 2 * draw(320, 4) @ draw(4, 64)
    expected[f"{Q0}.weight"] += 3 / 4 * draw(64, 4) @ draw(4, 64)
    expected[f"{Q1}.weight"] += 8 / 2 * draw(64, 2) @ draw(2, 64)
    expected |= {TABLE: draw(320, 64), NORM: draw(64)}
    held = dict(model_tensors(model_of(base, adapter)))
    assert held.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(held[name], expected[name], atol=1e-6, err_msg=name)
    with pytest.raises(elm.ConfigError, match="has rank_pattern, which a run could not save"):
        elm.build_trainer(run_config(base, chats, tmp_path / "run", adapter, "trainer.lora={rank: 4, alpha: 8}"))


@pytest.mark.parametrize(
    ("settings", "more", "cause"),
    [
        ({"init_lora_weights": "pissa_niter_4"}, {}, "pissa_niter_4.*path_initial_model_for_weight_conversion"),
        ({"init_lora_weights": "olora"}, {}, "olora"),
        ({"use_tomorrows_lora": True}, {}, "sets use_tomorrows_lora"),
        ({"r": None}, {}, "needs numbers above 0 for r"),
        ({"r": 8}, {}, r"lora_A.weight has the shape \[4, 64\] and not \[8, 64\]"),
        ({}, {"model.extra.weight": draw(3)}, "model.extra.weight, which has no place"),
        ({}, {TABLE: draw(322, 64)}, "vocab_size=322"),
    ],
)
def test_what_elm_would_compute_otherwise_is_refused(llama, tmp_path, settings, more, cause):
    with pytest.raises(elm.CheckpointError, match=cause):
        model_of(llama, write_adapter(tmp_path / "adapter", factors(Q0, 4) | more, **settings))


@pytest.mark.parametrize("file", ["chat_template.jinja", "tokenizer_config.json"])
def test_an_adapters_own_chat_template_is_used_unless_the_config_names_one(llama, tmp_path, file):
    adapter, template = write_adapter(tmp_path / "adapter", factors(Q0, 4)), "Q: {{ messages[0].content }}"
    (tmp_path / "adapter" / file).write_text(template if "jinja" in file else json.dumps({"chat_template": template}))

    def rendered(*overrides):
        tokenizer = elm.build_tokenizer(elm.load_config(str(llama), adapter, *overrides))
        return tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False)

    assert rendered() == "Q: hi"
    assert rendered("model.chat_template=chatml").startswith("<|im_start|>user")
