"""Weights that are NaN or infinite are refused wherever they are read or written."""

import gguf
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import elm
from elm.cli import main
from elm.formats.quantized import CODES, SCALES
from elm.formats.source import require_finite
from elm.formats.tensors import layer_tensors, model_tensors
from tests.checkpoints import write_llama
from tests.training_runs import model_of

pytestmark = pytest.mark.usefixtures("one_device")
TENSOR = "model.layers.1.mlp.up_proj.weight"


def llama_with(folder, value):
    tensors = load_file(write_llama(folder) / "model.safetensors")
    tensors[TENSOR][5, 7] = value
    save_file(tensors, folder / "model.safetensors")
    return folder


def is_refused(values):
    try:
        require_finite(values, "w", "model")
    except elm.CheckpointError:
        return True
    return False


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_the_check_of_the_bits_agrees_with_numpy(dtype):
    size = np.dtype(dtype).itemsize
    patterns = np.arange(2**8) if size == 1 else np.arange(0, 2**16, 16, np.uint64) << np.uint64(8 * size - 16)
    values = np.concatenate([patterns, patterns - 1]).astype(f"u{size}").view(dtype)
    with np.errstate(invalid="ignore"):
        finite = np.isfinite(values)
    assert not is_refused(values[finite])
    assert all(is_refused(np.array([1, value, -1], dtype)) for value in values[~finite])


@pytest.mark.parametrize(
    "words",
    [
        ["generate", "--prompt", "Hi"],
        ["generate", "--prompt", "Hi", "quantization=nf4"],
        ["export", "--out", "out", "quantization.dtype=int8"],
        ["export", "--out", "out.gguf", "--format", "gguf"],
    ],
)
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_commands_name_the_tensor_and_write_nothing(tmp_path, monkeypatch, capsys, words, value):
    monkeypatch.chdir(tmp_path)
    assert main([words[0], str(llama_with(tmp_path / "model", value)), *words[1:]]) == 2
    assert f"{TENSOR} that are not finite" in capsys.readouterr().err
    assert not list(tmp_path.glob("out*"))


def test_a_weight_that_overflows_fp16_is_refused(tmp_path, capsys):
    folder = llama_with(tmp_path / "model", 1e5)
    with pytest.raises(elm.CheckpointError, match=f"{TENSOR} .* overflow fp16"):
        elm.build_model(elm.load_config(str(folder), "loader.dtype=fp16"))
    out = str(tmp_path / "out.gguf")
    assert main(["export", str(folder), "--out", out, "--format", "gguf", "--gguf-type", "f16"]) == 2
    assert "blk.1.ffn_up.weight has values above 65504" in capsys.readouterr().err


def test_a_model_in_memory_is_checked_as_it_is_written(llama):
    model = model_of(llama)
    model.norm.weight.set_value(model.norm.weight.get_value().at[3].set(np.nan))
    for tensors in model_tensors, layer_tensors:
        with pytest.raises(elm.CheckpointError, match=r"model\.norm\.weight that are not finite"):
            list(tensors(model))


def test_a_scale_in_a_gguf_file_is_checked(llama, tmp_path):
    path = tmp_path / "model.gguf"
    assert not main(["export", str(llama), "--out", str(path), "--format", "gguf", "--gguf-type", "q8_0"])
    stored = next(each for each in gguf.GGUFReader(path, "r+").tensors if each.name == "blk.1.ffn_up.weight")
    stored.data[3, :2] = np.array([np.nan], np.float16).view(np.uint8)
    with pytest.raises(elm.CheckpointError, match=f"{TENSOR}.* not finite"):
        elm.build_model(str(path))


@pytest.mark.parametrize(("dtype", "ending", "byte"), [("mxfp4", SCALES, 0xFF), ("fp8", CODES, 0x7F)])
def test_floats_that_are_stored_as_bytes_are_checked(llama, tmp_path, no_read_back, dtype, ending, byte):
    out = tmp_path / "out"
    assert not main(["export", str(llama), "--out", str(out), f"quantization.dtype={dtype}"])
    tensors = load_file(out / "model.safetensors")
    tensors[TENSOR + ending][1, 1] = byte
    save_file(tensors, out / "model.safetensors")
    with pytest.raises(elm.CheckpointError, match=f"{TENSOR}{ending} that are not finite"):
        elm.build_model(str(out))
