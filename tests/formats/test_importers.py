import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import elm
from elm.builders.model import resolve_model
from elm.formats.hf.export import export_model
from elm.formats.tensors import model_tensors
from elm.models.quantizer import plan_of, size_of
from tests.checkpoints import write_llama
from tests.families import random_model, write_config
from tests.packed_checkpoints import write_pair
from tests.reference import llama_logits
from tests.tiny_configs import COMMON, EXPERTS, NEWER
from tests.training_runs import IDS, logged, model_of, tensors, train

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
    "gptq-8-bit-asymmetric": GPTQ | {"bits": 8, "sym": False},
    "gptq-desc-act": GPTQ | {"desc_act": True, "sym": False},
    "gptq-2-bit-desc-act-padded": GPTQ | {"bits": 2, "desc_act": True, "group_size": 48},
    "awq": AWQ,
    "fp8": FP8,
    "fp8-static": FP8 | {"weight_block_size": None, "activation_scheme": "static"},
    "nf4": NF4 | {"bnb_4bit_use_double_quant": False},
    "nf4-double": NF4 | {"bnb_4bit_use_double_quant": True},
    "w4a16": compressed("pack-quantized", num_bits=4, strategy="group", group_size=32),
    "w4a16-asymmetric": compressed("pack-quantized", num_bits=4, strategy="group", group_size=32, symmetric=False),
    "w4a16-actorder": compressed("pack-quantized", num_bits=4, strategy="group", group_size=32, actorder="group"),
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
    monkeypatch.setattr("elm.formats.load._PIECE_VALUES", 900)
    packed, plain = write_pair(original, tmp_path, VARIANTS[variant])
    model = model_of(packed)
    assert len(plan_of(model)) == 14
    assert_holds(model, plain)
    (packed / "model.safetensors").unlink()
    assert size_of(resolve_model(elm.load_config(str(packed), "loader.dtype=fp32")).abstract()) == size_of(model)


@pytest.mark.parametrize("variant", ["gptq-desc-act", "gptq-8-bit-asymmetric", "fp8"])
def test_the_kernels_compute_them(one_device, original, tmp_path, variant):
    packed, plain = write_pair(original, tmp_path, VARIANTS[variant])
    model = model_of(packed)
    np.testing.assert_allclose(model(IDS).logits, [llama_logits(plain, ids) for ids in IDS], atol=2e-4)
    block = jax.tree.map(lambda stack: stack[0], model.layers.runs[0].mlp.up_proj)
    assert "elm_matmul" in jax.jit(lambda m: m(jnp.ones((1, 64)))).lower(block).as_text()


@pytest.mark.parametrize("variant", ["gptq-asymmetric", "awq", "nf4-double", "w4a16-asymmetric"])
def test_each_device_reads_its_own_part(llama, tmp_path, variant):
    packed, plain = write_pair(llama, tmp_path, VARIANTS[variant])
    model = model_of(packed, "sharding.axis_dims=[1,4,1,2,1]")
    for part in jax.tree.leaves(model.layers.runs[0].mlp.down_proj):
        assert part.addressable_shards[0].data.size == part.size // 8
    if variant == "awq":
        np.testing.assert_allclose(model(IDS).logits, [llama_logits(plain, ids) for ids in IDS], atol=2e-4)
    assert_holds(jax.device_put(model, jax.devices()[0]), plain)


def test_reordered_groups_split_by_rows_only(llama, tmp_path):
    packed, plain = write_pair(llama, tmp_path, VARIANTS["gptq-desc-act"])
    model = model_of(packed, "sharding.axis_dims=[1,4,1,2,1]")
    for part in jax.tree.leaves(model.layers.runs[0].mlp.down_proj):
        assert part.addressable_shards[0].data.shape[1:] == (part.shape[1] // 4, part.shape[2])
    np.testing.assert_allclose(model(IDS).logits, [llama_logits(plain, ids) for ids in IDS], atol=2e-4)


@pytest.mark.slow
def test_lora_trains_as_on_the_values_and_the_export_is_plain(one_device, llama, chats, tmp_path):
    packed, plain = write_pair(llama, tmp_path, VARIANTS["gptq-desc-act"])
    runs = [train(base, chats, base / "run", "trainer.lora.rank=4") for base in (packed, plain)]
    np.testing.assert_allclose(logged(runs[0]), logged(runs[1]), rtol=1e-4)
    export_model(model_of(packed), None, tmp_path / "out")
    assert "quantization_config" not in json.loads((tmp_path / "out/config.json").read_text())
    assert_holds(model_of(tmp_path / "out"), plain)


@pytest.mark.parametrize(
    ("settings", "layers"),
    [
        (FP8 | {"weight_per_tensor": False, "act_per_tensor": False, "fmt": "float8_e4m3fn"}, 14),
        (AWQ | {"method": "awq", "lm_head": False, "pack_dtype": "int32", "zero_point": True}, 14),
        (GPTQ | {"dynamic": {"lm_head": {}, "model.layers": {}, "-:.*attn.*": {}}}, 6),
        (VARIANTS["w8a8"] | {"sparsity_config": {"format": "dense", "sparsity_structure": "2:4"}}, 14),
    ],
)
def test_spellings_of_published_configs(tmp_path, settings, layers):
    folder = write_llama(tmp_path, quantization_config=settings)
    assert len(plan_of(resolve_model(elm.load_config(str(folder))).abstract())) == layers


def test_codes_whose_scales_have_another_name_are_refused(one_device, llama, tmp_path):
    def rename(stored):
        for name in [name for name in stored if name.endswith("_scale_inv")]:
            stored[name.removesuffix("_inv")] = stored.pop(name)

    with pytest.raises(elm.CheckpointError, match="float8_e4m3fn, in a layout of fp8 that elm cannot read"):
        model_of(write_pair(llama, tmp_path, FP8, rename)[0])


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
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"rotation": "hadamard"}, "does not know the setting quantization_config.rotation"),
        (AWQ | {"version": "gemv"}, "gemv"),
        (FP8 | {"fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "gptq"}, "lacks quantization_config.bits"),
        (NF4 | {"bnb_4bit_quant_type": "fp4"}, "fp4"),
        (NF4 | {"load_in_8bit": True}, "load_in_8bit"),
        (compressed("nvfp4-pack-quantized"), "nvfp4"),
        (VARIANTS["w8a16"] | {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
        (VARIANTS["w8a16"] | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (GPTQ | {"dynamic": {"+:.*mlp.*": {"bits": 8}}}, "settings of its own"),
        (FP8 | {"weight_per_tensor": True}, "both weight_per_tensor"),
        ({"quant_method": "elm", "format_version": 99}, "newer elm"),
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
        ("qweight", np.float32, "as float32, but elm reads int32"),
        ("bias", np.ones_like, "up_proj.bias"),
    ],
)
def test_tensors_that_belie_the_config_are_refused(one_device, llama, tmp_path, ending, change, cause):
    name = f"model.layers.1.mlp.up_proj.{ending}"
    packed, _ = write_pair(llama, tmp_path, GPTQ, lambda stored: stored.update({name: change(stored[name])}))
    with pytest.raises(elm.CheckpointError, match=cause):
        model_of(packed)


@pytest.mark.parametrize(
    ("variant", "ending", "change", "cause"),
    [
        ("gptq-desc-act", "g_idx", np.zeros_like, "does not make groups of 32"),
        ("fp8-static", "weight_scale_inv", lambda scale: np.tile(scale, 2), "several scales"),
    ],
)
def test_groups_and_scales_that_do_not_fit_are_refused(one_device, llama, tmp_path, variant, ending, change, cause):
    name = f"model.layers.1.mlp.up_proj.{ending}"
    packed, _ = write_pair(llama, tmp_path, VARIANTS[variant], lambda held: held.update({name: change(held[name])}))
    with pytest.raises(elm.CheckpointError, match=cause):
        model_of(packed)


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}}),
        ("quantize_config.json", {"bits": 4}),
        ("quant_config.json", {"w_bit": 4}),
    ],
)
def test_packing_that_only_another_file_names_is_refused_when_planning(tmp_path, file, settings):
    (write_llama(tmp_path) / file).write_text(json.dumps(settings))
    with pytest.raises(elm.CheckpointError, match=f"as its {file} says"):
        resolve_model(elm.load_config(str(tmp_path))).abstract()


def test_experts_that_llm_compressor_stores_one_by_one_are_planned_as_packed(one_device, tmp_path):
    weights = {"num_bits": 8, "type": "float", "strategy": "channel"}
    settings = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    settings["config_groups"] = {"all": {"targets": ["Linear"], "weights": weights}}
    settings["ignore"] = ["language_model.lm_head", "re:language_model.*self_attn"]
    text = COMMON | (NEWER | EXPERTS)["llama4_text"] | {"model_type": "llama4_text"}
    config = {"model_type": "llama4", "text_config": text, "quantization_config": settings}
    (tmp_path / "config.json").write_text(json.dumps(config))
    packed = plan_of(resolve_model(elm.load_config(str(tmp_path))).abstract())
    assert any(path.endswith("experts.0.up_proj") for path in packed)
    assert all(".feed_forward." in path for path in packed)


def test_llama4_experts_in_fp8_load_as_they_are_planned(one_device, tmp_path):
    (folder := tmp_path / "original").mkdir()
    config = COMMON | (NEWER | EXPERTS)["llama4_text"] | {"model_type": "llama4_text"}
    (folder / "config.json").write_text(json.dumps(config))
    stored = dict(model_tensors(random_model(folder)))
    for name in [name for name in stored if name.endswith("_proj")]:
        path, _, fused = name.rpartition(".")
        parts = ("gate_proj", "up_proj") if fused == "gate_up_proj" else (fused,)
        for expert, matrix in enumerate(stored.pop(name)):
            pieces = zip(parts, np.split(matrix.T, len(parts)), strict=True)
            stored |= {f"{path}.{expert}.{part}.weight": piece for part, piece in pieces}
    save_file({name: np.ascontiguousarray(value) for name, value in stored.items()}, folder / "model.safetensors")
    packed, plain = write_pair(folder, tmp_path, VARIANTS["fp8-tensor"])
    model = model_of(packed)
    assert plan_of(model).keys() == plan_of(resolve_model(elm.load_config(str(packed))).abstract()).keys()
    np.testing.assert_allclose(model(IDS).logits, model_of(plain)(IDS).logits, atol=1e-3)
