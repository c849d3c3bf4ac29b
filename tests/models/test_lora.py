"""An adapter with everything at once. `tests/peers/test_adapters.py` compares each part with PEFT."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import elm
from elm.formats.peft.export import export_adapter
from elm.models.base import trained_axes, weight_bytes
from elm.train.auxiliary import without_adapter
from tests.judged import PAIRS, train_plan
from tests.reference import llama_logits, log_softmax
from tests.training_runs import IDS, trainable_plan, with_moved_adapter

LORA = "trainer.lora={rank: 4, use_dora: true, use_rslora: true}"
PARTS = "trainer.lora.target_modules=[v_proj, down_proj]", "trainer.lora.modules_to_save=[lm_head, input_layernorm]"
BASE = "quantization=int8", "model.added_tokens=['<a>']"
NEW_IDS = np.where(np.arange(24) == 3, 320, IDS)


@pytest.fixture(scope="module")
def folder(llama, tmp_path_factory):
    """The model without its adapter, before and after that moved, and the adapter."""
    folder = tmp_path_factory.mktemp("adapted")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("elm.parallel.mesh.all_devices", lambda: jax.devices()[:1])
        patch.setattr("elm.formats.hf.export._READ_BACK_SHARE", 0)
        plan, trainer = trainable_plan(llama, LORA, *PARTS, *BASE)
        model = plan.build(trainer.lora)
        without_adapter(model).save_pretrained(folder / "base")
        model.save_pretrained(folder / "start")
        with_moved_adapter(model).save_pretrained(folder / "merged")
        export_adapter(model, folder / "adapter")
    return folder


def logits(folder):
    return np.array([llama_logits(folder, ids) for ids in NEW_IDS])


def test_a_new_adapter_changes_nothing(folder):
    np.testing.assert_allclose(logits(folder / "start"), logits(folder / "base"), atol=1e-4)
    assert np.abs(logits(folder / "merged") - logits(folder / "base")).max() > 1


def test_it_trains_on_when_sharded_and_its_reference_is_the_original(llama, folder, tmp_path):
    settings = f"model.adapter={folder}/adapter", "quantization=int8", "sharding.axis_dims=[1,2,1,2,2]"
    plan, trainer = trainable_plan(llama, LORA, *PARTS, *settings)
    model = plan.build(trainer.lora)
    np.testing.assert_allclose(model(NEW_IDS).logits, logits(folder / "merged"), atol=2e-4)
    reference = plan.with_original_weights(without_adapter(model))
    np.testing.assert_allclose(reference(NEW_IDS).logits, logits(folder / "base"), atol=2e-4)
    trained = {name.removeprefix("layers.runs.0.") for name in trained_axes(model, trainer)}
    factors = {
        f"{layer}.lora.{part}" for layer in ("attention.v_proj", "mlp.down_proj") for part in ("a", "b", "magnitude")
    }
    assert trained == factors | {"head.weight", "attention_norm.weight", "embedding.token_rows.values"}
    export_adapter(model, tmp_path)
    first, second = (load_file(each / "adapter_model.safetensors") for each in (folder / "adapter", tmp_path))
    np.testing.assert_equal(second, first)
    for file in ("adapter_config.json", "new_tokens.json"):
        assert json.loads((tmp_path / file).read_text()) == json.loads((folder / "adapter" / file).read_text())
    for other in ("use_dora=false", "modules_to_save=[lm_head]", "target_modules=all-linear"):
        with pytest.raises(elm.ConfigError, match="use_rslora=true and use_dora=true"):
            trainable_plan(llama, LORA, f"trainer.lora.{other}", *settings)


def test_the_engine_generates_with_it(one_device, llama, folder):
    settings = "loader.dtype=fp32", "quantization=int8", "inference={max_num_seqs: 1, max_num_batched_tokens: 4}"
    engine = elm.build_engine(elm.load_config(str(llama), f"model.adapter={folder}/adapter", *settings))
    (result,) = engine.generate("<a>", elm.SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, logprobs=0))
    assert result.prompt_token_ids == [320]
    expected = log_softmax(llama_logits(folder / "merged", [320, *result.outputs[0].token_ids[:-1]])).max(-1)
    np.testing.assert_allclose([entry.logprob for entry in result.outputs[0].logprobs], expected, atol=2e-4)


def test_a_merge_refuses_what_it_would_not_apply(folder, tmp_path):
    recipe = {"merge_method": "passthrough", "models": [{"model": f"{folder}/base+{folder}/adapter"}]}
    with pytest.raises(elm.CheckpointError, match="does not fit"):
        elm.merge(recipe, tmp_path / "out")


def test_a_plan_counts_the_saved_modules_of_a_reference(one_device, llama, tmp_path):
    fit = train_plan(llama, PAIRS, tmp_path, "trainer_type: dpo, lora: {modules_to_save: [lm_head]}").fit
    assert [weight_bytes(each, fit.model.runtime.layout) for each in fit.on_same_mesh] == [4 * 320 * 64]
