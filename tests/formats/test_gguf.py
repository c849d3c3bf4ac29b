import json

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from elm.cli import main
from elm.formats.gguf.blocks import encoded
from tests.checkpoints import write_llama
from tests.tiny_configs import COMMON, DECODERS
from tests.tokenizer import TEMPLATE

pytestmark = pytest.mark.usefixtures("one_device")


@pytest.mark.parametrize(("kind", "error"), [("f16", 1e-3), ("bf16", 4e-3), ("q8_0", 0.01), ("q4_0", 0.1)])
def test_the_file_holds_the_weights_and_the_tokenizer(llama, tmp_path, kind, error):
    assert main(["export", str(llama), "--gguf-type", kind, "--out", str(tmp_path / "m.gguf")]) == 0
    assert [path.name for path in tmp_path.iterdir()] == ["m.gguf"]
    reader, weights = gguf.GGUFReader(tmp_path / "m.gguf"), load_file(llama / "model.safetensors")
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    assert len(tensors) == len(weights)

    neighbours = [head * 16 + half * 8 + pair for head in range(2) for pair in range(8) for half in range(2)]
    expected = weights["model.layers.1.self_attn.k_proj.weight"][neighbours]
    found = tensors["blk.1.attn_k.weight"]
    assert found.tensor_type.name == kind.upper()
    assert np.linalg.norm(gguf.dequantize(found.data, found.tensor_type) - expected) < error * np.linalg.norm(expected)
    assert reader.fields["tokenizer.chat_template"].contents() == TEMPLATE
    assert (
        reader.fields["tokenizer.ggml.tokens"].contents(reader.fields["tokenizer.ggml.eos_token_id"].contents())
        == "<|im_end|>"
    )


@pytest.mark.parametrize(("name", "error"), [("Q4_K", 0.08), ("Q6_K", 0.02)])
def test_the_library_decodes_k_quants_of_any_block(name, error):
    kind, values = gguf.GGMLQuantizationType[name], np.random.default_rng(0).normal(size=(6, 3, 512)).astype("f4")
    values[1], values[2], values[3], values[4] = 0, 0.3, -np.abs(values[3]), 1e-2 * values[4]
    values[5, :, :32] = 0
    for found, wanted in zip(gguf.dequantize(encoded(values, kind), kind), values, strict=True):
        assert np.linalg.norm(found - wanted) <= error * np.linalg.norm(wanted)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("gemma2", {}, "query_pre_attn_scalar is not 16"),
        ("gpt_neox", {"attention_bias": False}, "needs biases"),
        ("mistral", {}, "rope scaling, dynamic"),
        ("olmo2", {"tie_word_embeddings": True}, "tie_word_embeddings"),
        ("qwen3_5_text", {}, "keys and values differ"),
        ("qwen3_moe", {}, "layers have no experts"),
        ("smollm3", {"mlp_bias": False}, "not each fourth"),
        ("lfm2", {}, "it is a lfm2 model"),
    ],
)
def test_what_llama_cpp_would_compute_differently_is_refused(tmp_path, capsys, family, changes, cause):
    config = {"model_type": family} | COMMON | DECODERS[family] | changes
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert main(["export", str(tmp_path), "--out", str(tmp_path / "m.gguf")]) == 2
    assert cause in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(("norm_dtype", "loaded"), [(np.float16, "fp16"), (np.float32, "fp32")])
def test_weights_load_in_the_narrowest_exact_type(tmp_path, capsys, norm_dtype, loaded):
    file = write_llama(tmp_path / "model") / "model.safetensors"
    weights = {name: x.astype(norm_dtype if x.ndim == 1 else np.float16) for name, x in load_file(file).items()}
    save_file(weights | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, np.float32)}, file)
    assert main(["export", str(file.parent), "--out", str(tmp_path / "m.gguf")]) == 0
    assert f"loader.param_dtype={loaded}" in capsys.readouterr().err
    found = {tensor.name: tensor.data for tensor in gguf.GGUFReader(tmp_path / "m.gguf").tensors}
    np.testing.assert_array_equal(found["output_norm.weight"], weights["model.norm.weight"])
    np.testing.assert_array_equal(found["blk.1.ffn_up.weight"], weights["model.layers.1.mlp.up_proj.weight"])


def test_rows_that_do_not_fill_blocks_stay_in_f16(tmp_path):
    folder = write_llama(tmp_path / "model", intermediate_size=40)
    assert main(["export", str(folder), "--format", "gguf", "--gguf-type", "q4_0", "--out", str(tmp_path / "o")]) == 0
    types = {one.name: one.tensor_type.name for one in gguf.GGUFReader(tmp_path / "o" / "model-q4_0.gguf").tensors}
    assert [types[f"{name}.weight"] for name in ("blk.0.ffn_down", "blk.0.ffn_up", "output")] == ["F16", "Q4_0", "Q8_0"]


def test_a_tokenizer_that_llama_cpp_would_cut_differently_is_refused_before_loading(tmp_path, capsys):
    folder = write_llama(tmp_path / "model")
    (folder / "model.safetensors").unlink()
    content = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").write_text(json.dumps(content | {"pre_tokenizer": {"type": "Whitespace"}}))
    assert main(["export", str(folder), "--format", "gguf", "--out", str(tmp_path / "out")]) == 2
    assert "other token ids" in capsys.readouterr().err


@pytest.mark.parametrize("out", [".", "kept.gguf"])
def test_nothing_is_overwritten(tmp_path, capsys, out):
    (tmp_path / "kept.gguf").write_text("mine")
    assert main(["export", "no/model", "--out", str(tmp_path / out)]) == 2
    assert "already exists" in capsys.readouterr().err
    assert (tmp_path / "kept.gguf").read_text() == "mine"


def test_the_default_format_is_a_hugging_face_folder(llama, tmp_path):
    assert main(["export", str(llama), "loader.dtype=fp32", "--out", str(tmp_path / "out")]) == 0
    np.testing.assert_equal(load_file(tmp_path / "out/model.safetensors"), load_file(llama / "model.safetensors"))
    assert (tmp_path / "out/tokenizer.json").exists()
