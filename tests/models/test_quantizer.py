import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

import elm
from elm.formats.hf.export import export_model
from elm.formats.tensors import model_tensors
from elm.models.quantizer import plan_of
from tests.checkpoints import write_llama
from tests.families import random_model, write_config
from tests.reference import llama_logits
from tests.training_runs import IDS, assert_same_tensors, logged, model_of, run_config, tensors, train

DTYPES = ["nf4", "int8", "ternary", "binary", "int4", "fp8", "mxfp4"]


def rounded_checkpoint(source, folder, dtype, chosen):
    quantizer = elm.Quantizer(elm.QuantizationConfig(dtype=dtype, simulate=True))
    weights = {
        name: np.asarray(quantizer.quantize_array(w)) if chosen(name) else w for name, w in tensors(source).items()
    }
    save_file(weights, write_llama(folder) / "model.safetensors")
    return folder


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.slow
@pytest.mark.exhaustive_except("nf4", "int4", "int8")
def test_every_way_to_quantize_gives_the_rounded_models_logits(one_device, llama, tmp_path, dtype):
    rounded = rounded_checkpoint(llama, tmp_path, dtype, lambda name: "proj" in name or "lm_head" in name)
    expected = [llama_logits(rounded, ids) for ids in IDS]
    later = elm.Quantizer(elm.QuantizationConfig(dtype=dtype)).quantize_linears(model_of(llama))
    ways = [[], ["quantization.simulate=true"], ["quantization.use_kernel=false"]]
    nearest = f"quantization={dtype}", "quantization.rounding=nearest"
    for model in [later, *(model_of(llama, *nearest, *way) for way in ways)]:
        np.testing.assert_allclose(model(IDS).logits, expected, atol=1e-4)


def test_use_kernel_decides_what_runs(one_device, llama):
    for use in (True, False):
        model = model_of(llama, "quantization=nf4", f"quantization.use_kernel={use}")
        assert ("elm_matmul" in jax.jit(lambda m: m(IDS)).lower(model).as_text()) == use


def test_a_pattern_picks_single_layers_on_a_mesh(llama, tmp_path):
    rounded = rounded_checkpoint(llama, tmp_path, "nf4", lambda name: "layers.1.mlp" in name)
    model = model_of(llama, "quantization.pattern='layers.1.mlp'", "sharding.axis_dims=[1,4,1,2,1]")
    np.testing.assert_allclose(model(IDS).logits, [llama_logits(rounded, ids) for ids in IDS], atol=1e-4)
    codes = model.layers.runs[1].mlp.down_proj.weight.get_value().codes
    assert codes.addressable_shards[0].data.size == codes.size // 8


def test_a_pattern_that_matches_nothing_is_an_error(llama):
    with pytest.raises(elm.ConfigError, match="matches no linear layer"):
        model_of(llama, "quantization.pattern=nothing")


def test_a_tied_table_is_stored_once_in_int8(one_device, tmp_path):
    model = model_of(write_llama(tmp_path / "tied", tie_word_embeddings=True), "quantization=binary")
    assert plan_of(model)["model.embed_tokens"].format.name == "int8"
    export_model(model, None, tmp_path / "out")
    assert not any("lm_head" in name for name in tensors(tmp_path / "out"))


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_export_reloads_bit_for_bit(one_device, llama, tmp_path, dtype):
    assert export_model(model_of(llama, f"quantization={dtype}"), None, tmp_path / "first") == 0
    export_model(model_of(tmp_path / "first"), None, tmp_path / "second")
    assert_same_tensors(tmp_path / "first", tmp_path / "second")
    assert tensors(tmp_path / "first")["lm_head.weight_codes"].dtype == np.uint8
    with pytest.raises(elm.ConfigError, match="already"):
        model_of(tmp_path / "first", "quantization.dtype=int8", "quantization.block_size=32")


@pytest.mark.slow
def test_experts_are_packed_on_a_mesh_and_reload(tmp_path):
    folder = write_config(tmp_path / "original", "mixtral")
    weights = {name: np.ascontiguousarray(value) for name, value in model_tensors(random_model(folder))}
    save_file(weights, folder / "model.safetensors")
    mesh, section = "sharding.axis_dims=[1,2,2,2,1]", "quantization={dtype: int4, block_size: 32}"
    model = model_of(folder, section, mesh)
    for part in jax.tree.leaves(model.layers.runs[0].mlp.down_experts.weight.get_value()):
        assert part.addressable_shards[0].data.size == part.size // 8
    assert export_model(model, None, tmp_path / "packed") == 0


def test_qlora_learns_and_leaves_the_base_bit_identical(one_device, llama, chats, tmp_path):
    config = run_config(
        llama, chats, tmp_path, "quantization=nf4", "trainer.lora.rank=4", "trainer.max_training_steps=12"
    )
    trainer = elm.build_trainer(config)
    before = jax.device_get(trainer.model.layers.runs[0].mlp.up_proj.weight.get_value())
    trainer.train()
    jax.tree.map(np.testing.assert_array_equal, before, trainer.model.layers.runs[0].mlp.up_proj.weight.get_value())
    assert logged(tmp_path)[-1] < 0.8 * logged(tmp_path)[0]
    np.testing.assert_allclose(model_of(tmp_path / "model")(IDS).logits, trainer.model(IDS).logits, atol=1e-4)


def test_packed_weights_alone_cannot_train(llama, chats, tmp_path):
    with pytest.raises(elm.ConfigError, match="QLoRA"):
        elm.build_trainer(run_config(llama, chats, tmp_path, "quantization=int8"))


@pytest.mark.slow
def test_ternary_aware_training_beats_quantizing_afterwards(one_device, llama, chats, tmp_path):
    def packed_loss(name, *overrides):
        run = train(llama, chats, tmp_path / name, "trainer.max_training_steps=60", *overrides)
        config = run_config(
            run / "model", chats, tmp_path / f"{name}-packed", "quantization=ternary", "trainer.lora.rank=4"
        )
        elm.build_trainer(config).train()
        return logged(tmp_path / f"{name}-packed")[0]

    assert packed_loss("aware", "quantization=ternary", "quantization.simulate=true") < 0.7 * packed_loss("after")
