import jax
import numpy as np
import pytest

import elm
from elm.formats.hf.export import export_model
from tests.families import random_model, write_config
from tests.training_runs import model_of

IDS = np.random.default_rng(0).integers(3, 320, (4, 16))
MASK = np.arange(16) < np.array([[16], [9], [16], [3]])


@jax.jit
@jax.value_and_grad
def loss_and_gradients(model):
    output = model.forward(model.as_inputs(IDS, MASK))
    return (model.vocabulary_head()(output.hidden)[..., 7] * MASK).mean() + output.balance_loss


@pytest.mark.slow
def test_split_experts_give_the_single_device_loss_and_gradients(tmp_path, devices):
    folder = write_config(tmp_path, "mixtral")
    devices(1)
    expected = jax.tree.leaves(loss_and_gradients(random_model(folder)))
    for count, dims in ((4, "[2,2,1,1,1]"), (8, "[1,2,2,2,1]"), (4, "[1,2,1,1,2]")):
        devices(count)
        model = random_model(folder, "sharding.axis_names=[fsdp,ep,tp,sp,pp]", f"sharding.axis_dims={dims}")
        experts = model.layers.runs[0].mlp.up_experts.weight.get_value()
        assert experts.addressable_shards[0].data.size == experts.size // 4
        for found, wanted in zip(jax.tree.leaves(loss_and_gradients(model)), expected, strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-4 * np.abs(wanted).max())


@pytest.mark.slow
def test_quantized_experts_export_and_generate_when_split(tmp_path, devices):
    devices(1)
    model = random_model(write_config(tmp_path, "mixtral"))
    elm.Quantizer(elm.QuantizationConfig(dtype="int8", block_size=32)).quantize_linears(model)
    assert model.layers.runs[0].mlp.router.weight.get_value().dtype == np.float32
    assert export_model(model, None, tmp_path / "out") == 0
    devices(4)
    split = model_of(tmp_path / "out", "sharding.axis_dims=[1,1,2,2,1]")
    engine = elm.build_engine(elm.load_config(str(tmp_path), "inference.max_model_len=32"), split)
    answer = engine.generate(IDS[0].tolist(), elm.SamplingParams(max_tokens=1, temperature=0, logprobs=0))[0].outputs[0]
    logits = np.asarray(model(IDS[:1]).logits)[0, -1]
    assert answer.logprobs[0].logprob == pytest.approx(logits.max() - np.logaddexp.reduce(logits), abs=1e-4)


def test_a_pattern_that_splits_a_layers_experts_is_refused(tmp_path):
    with pytest.raises(elm.ConfigError, match="all or none"):
        random_model(write_config(tmp_path, "mixtral"), "quantization.pattern=experts.1.w1")
