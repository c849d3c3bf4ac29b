import json

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

import elm
from elm.builders.model import resolve_model
from elm.checkpoint.export import export_model
from elm.checkpoint.tensors import model_tensors
from elm.models.quantizer import plan_of, size_of
from tests.checkpoints import write_llama
from tests.families import random_model, write_config
from tests.packed_checkpoints import write_pair
from tests.reference import llama_logits
from tests.runs import IDS, logged, model_of, tensors, train

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False, "damp_percent": 0.1}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "modules_to_not_convert": None}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [24, 48]}
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}


def compressed(form, activations=None, **weights):
    group = {"targets": ["Linear"], "weights": {"type": "int", "symmetric": True} | weights}
    groups = {"group_0": group | {"input_activations": activations}}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": groups, "ignore": ["lm_head"]}


VARIANTS = {
    "gptq": GPTQ,
    "gptq-asymmetric": GPTQ | {"sym": False},
    "gptq-8-bit-rows": GPTQ | {"bits": 8, "group_size": -1, "desc_act": True},
    "gptq-2-bit-v2-padded": GPTQ | {"bits": 2, "sym": False, "checkpoint_format": "gptq_v2", "group_size": 48},
    "awq": AWQ,
    "fp8": FP8,
    "nf4": NF4 | {"bnb_4bit_use_double_quant": False},
    "nf4-double": NF4 | {"bnb_4bit_use_double_quant": True},
    "w4a16": compressed("pack-quantized", num_bits=4, strategy="group", group_size=32),
    "w4a16-asymmetric": compressed("pack-quantized", num_bits=4, strategy="group", group_size=32, symmetric=False),
    "w8a16": compressed("pack-quantized", num_bits=8, strategy="channel"),
    "w8a8": compressed("int-quantized", {"dynamic": True, "strategy": "token"}, num_bits=8, strategy="channel"),
    "fp8-tensor": compressed("float-quantized", type="float", strategy="tensor"),
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Its MLP has more than 256 blocks, and rows that end within a block of 64."""
    return write_llama(tmp_path_factory.mktemp("original"), intermediate_size=288)


def assert_holds(model, plain):
    held, expected = dict(model_tensors(model)), tensors(plain)
    assert held.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(held[name], expected[name], rtol=1e-6, err_msg=name)


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_stays_packed_and_holds_its_values(one_device, original, tmp_path, monkeypatch, variant):
    monkeypatch.setattr("elm.checkpoint.load._PIECE_VALUES", 900)
    packed, plain = write_pair(original, tmp_path, VARIANTS[variant])
    model = model_of(packed)
    assert len(plan_of(model)) == 14
    assert_holds(model, plain)
    (packed / "model.safetensors").unlink()
    assert size_of(resolve_model(elm.load_config(str(packed), "loader.dtype=fp32")).abstract()) == size_of(model)


@pytest.mark.parametrize(("variant", "has_kernel"), [("gptq", True), ("awq", False), ("fp8", False)])
def test_a_kernel_takes_only_what_it_computes(one_device, original, tmp_path, variant, has_kernel):
    packed, plain = write_pair(original, tmp_path, VARIANTS[variant])
    model = model_of(packed)
    np.testing.assert_allclose(model(IDS).logits, [llama_logits(plain, ids) for ids in IDS], atol=2e-4)
    block = jax.tree.map(lambda stack: stack[0], model.layers.runs[0].mlp.up_proj)
    assert ("elm_matmul" in jax.jit(lambda m: m(np.ones((1, 64)))).lower(block).as_text()) == has_kernel


@pytest.mark.parametrize("variant", ["gptq-asymmetric", "awq", "nf4-double", "w4a16-asymmetric"])
def test_each_device_reads_its_own_part(llama, tmp_path, variant):
    packed, plain = write_pair(llama, tmp_path, VARIANTS[variant])
    model = model_of(packed, "sharding.axis_dims=[1,4,1,2,1]")
    for part in jax.tree.leaves(model.layers.runs[0].mlp.down_proj):
        assert part.addressable_shards[0].data.size == part.size // 8
    if variant == "awq":
        np.testing.assert_allclose(model(IDS).logits, [llama_logits(plain, ids) for ids in IDS], atol=2e-4)
    assert_holds(jax.device_put(model, jax.devices()[0]), plain)


def test_lora_trains_as_on_the_values_and_the_export_is_plain(one_device, llama, chats, tmp_path):
    packed, plain = write_pair(llama, tmp_path, AWQ)
    runs = [train(base, chats, base / "run", "trainer.lora.rank=4") for base in (packed, plain)]
    np.testing.assert_allclose(logged(runs[0]), logged(runs[1]), rtol=1e-4)
    export_model(model_of(packed), None, tmp_path / "out")
    assert "quantization_config" not in json.loads((tmp_path / "out/config.json").read_text())
    assert_holds(model_of(tmp_path / "out"), plain)


def test_mxfp4_experts(one_device, tmp_path):
    folder = write_config(tmp_path / "original", "gpt_oss", num_hidden_layers=2)
    stored = {name: np.ascontiguousarray(value) for name, value in model_tensors(random_model(folder))}
    save_file(stored, folder / "model.safetensors")
    packed, plain = write_pair(folder, tmp_path, MXFP4)
    model = model_of(packed)
    assert model.layers.runs[0].mlp.up_experts.weight.get_value().nbytes == 4 * 64 * 32 * 4.25 / 8
    assert_holds(model, plain)
    np.testing.assert_allclose(model(IDS).logits, model_of(plain)(IDS).logits, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "hqq"}, "packed with hqq, which elm cannot read"),
        (GPTQ | {"bits": 3}, r"quantization_config.bits=3 \(it reads 2, 4 or 8\)"),
        (GPTQ | {"desc_act": True}, "desc_act"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"rotation": "hadamard"}, "does not know the setting quantization_config.rotation"),
        (AWQ | {"version": "gemv"}, "gemv"),
        (FP8 | {"activation_scheme": "static"}, "static"),
        (FP8 | {"weight_block_size": None}, "lacks quantization_config.weight_block_size"),
        (NF4 | {"bnb_4bit_quant_type": "fp4"}, "fp4"),
        (NF4 | {"load_in_8bit": True}, "load_in_8bit"),
        (compressed("nvfp4-pack-quantized"), "nvfp4"),
        (compressed("pack-quantized", strategy="group", actorder="group"), "actorder"),
        (VARIANTS["w8a16"] | {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
        ({"quant_method": "elm", "format_version": 2}, "newer elm"),
    ],
)
def test_other_variants_are_refused_from_the_config_alone(tmp_path, settings, cause):
    folder = write_llama(tmp_path, quantization_config=settings)
    (folder / "model.safetensors").unlink()
    with pytest.raises(elm.CheckpointError, match=cause):
        model_of(folder)


@pytest.mark.parametrize(
    ("ending", "change", "cause"),
    [
        ("g_idx", lambda groups: groups[::-1], "desc_act"),
        ("qzeros", np.zeros_like, "sym=true"),
        ("scales", lambda scales: scales[:1], "scales has the shape"),
        ("qweight", np.float32, "as float32, and elm reads int32"),
        ("bias", np.ones_like, "up_proj.bias"),
    ],
)
def test_tensors_that_belie_the_config_are_refused(one_device, llama, tmp_path, ending, change, cause):
    name = f"model.layers.1.mlp.up_proj.{ending}"
    packed, _ = write_pair(llama, tmp_path, GPTQ, lambda stored: stored.update({name: change(stored[name])}))
    with pytest.raises(elm.CheckpointError, match=cause):
        model_of(packed)
