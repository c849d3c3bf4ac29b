import json
import shutil

import gguf
import jax
import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer

import elm
from elm.builders.calibration import input_powers
from elm.builders.export import export_gguf, export_hf
from elm.builders.inference import resolve_inference
from elm.builders.model import resolve_model
from elm.formats.hf.export import export_model
from tests.checkpoints import write_llama
from tests.families import random_model, write_config
from tests.tokenizer import write_tokenizer
from tests.training_runs import IDS, assert_same_tensors, model_of, run_config, tensors

WORDS = ["the", "cat", "sat", "on", "a", "mat", "and", "then", "it", "ran", "to", "see", "who", "was", "there"]
INT4 = "quantization=int4", "quantization.block_size=32"
NEAREST = (*INT4, "quantization.rounding=nearest")


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("calibration") / "private.txt"
    path.write_text(" ".join(np.random.default_rng(0).choice(WORDS, 1500)))
    return path


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("elm.builders.calibration_cache.cache_directory", lambda name: tmp_path / name)
    return tmp_path / "calibration"


def settings(text):
    return *INT4, f"quantization.calibration={{data: {text}, max_length: 64}}"


def assert_same_weights(first, second):
    jax.tree.map(np.testing.assert_array_equal, jax.tree.leaves(first), jax.tree.leaves(second))


def errors(folder, *models):
    """Of the logits on other text than the calibration's."""
    sentence = " ".join(np.random.default_rng(1).choice(WORDS, 200))
    ids = np.reshape(Tokenizer.from_file(str(folder / "tokenizer.json")).encode(sentence).ids[:128], (2, 64))
    exact = np.asarray(model_of(folder)(ids).logits)
    return [np.square(np.asarray(model(ids).logits) - exact).mean() for model in models]


@pytest.fixture(params=["llama", "mixtral", "gpt_oss", "deepseek_v3", "qwen3_5_text", "gemma4_text"])
def folder(request, llama, tmp_path):
    if request.param == "llama":
        return llama
    export_model(random_model(write_config(tmp_path / "config", request.param)), None, tmp_path / "model")
    write_tokenizer(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.slow
@pytest.mark.exhaustive_except("llama")
def test_calibration_brings_the_logits_nearer_to_the_originals(one_device, folder, text):
    calibrated, nearest = errors(folder, model_of(folder, *settings(text)), model_of(folder, *NEAREST))
    assert calibrated < 0.7 * nearest


@pytest.mark.slow
@pytest.mark.exhaustive_except("llama")
def test_fitting_brings_the_logits_nearer_to_the_originals(one_device, folder):
    """The text of the other tests has so few words that a model's error on it is largely chance."""
    ids = np.random.default_rng(1).integers(100, size=(32, 32))
    exact, fitted, nearest = (np.asarray(model_of(folder, *words)(ids).logits) for words in ((), INT4, NEAREST))
    assert np.square(fitted - exact).mean() < np.square(nearest - exact).mean()


@pytest.mark.slow
def test_calibration_works_on_a_mesh(llama, text):
    mesh = "sharding.axis_dims=[1,4,1,2,1]"
    calibrated, fitted, plain = (model_of(llama, *words, mesh) for words in (settings(text), INT4, NEAREST))
    with_data, without, nearest = errors(llama, calibrated, fitted, plain)
    assert with_data < 0.7 * nearest and without < nearest
    codes = calibrated.layers.runs[0].mlp.down_proj.weight.get_value().codes
    assert codes.sharding == plain.layers.runs[0].mlp.down_proj.weight.get_value().codes.sharding


def test_an_export_repeats_and_names_no_folder(one_device, llama, text, tmp_path, capsys, cache):
    config = elm.load_config(str(llama), "loader.dtype=fp32", *settings(text), "quantization.calibration.samples=3")
    for name in ("first", "second"):
        export_hf(config, tmp_path / name)
        shutil.rmtree(cache)
    assert "on 192 tokens" in capsys.readouterr().err
    assert_same_tensors(tmp_path / "first", tmp_path / "second")
    card = (tmp_path / "first/README.md").read_text()
    assert "private.txt" in card and str(text.parent) not in card
    stored = tensors(tmp_path / "first")
    assert stored["model.layers.1.mlp.up_proj.weight_zeros"].dtype == np.uint8
    assert json.loads((tmp_path / "first/config.json").read_text())["quantization_config"]["format_version"] == 3
    assert_same_weights(model_of(tmp_path / "first", *INT4), model_of(tmp_path / "first"))
    with pytest.raises(elm.ConfigError, match="packed already"):
        model_of(tmp_path / "first", *settings(text))


def test_the_matrix_that_loses_most_keeps_eight_bits(one_device, text, tmp_path, capsys):
    weights = tensors(folder := write_llama(tmp_path / "model", num_hidden_layers=3))
    # Huge weights on dead inputs change no output, but leave few levels for the rest of their blocks.
    weights["model.layers.2.input_layernorm.weight"][::32] = 0
    weights["model.layers.2.self_attn.v_proj.weight"][:, ::32] *= 100
    save_file(weights, folder / "model.safetensors")
    words = *settings(text), "quantization.calibration.samples=2"
    export_hf(elm.load_config(str(folder), "loader.dtype=fp32", *words), tmp_path / "out")
    groups = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]["groups"]
    (wide,) = (group["modules"] for group in groups if group["dtype"] == "int8")
    assert "model.layers.2.self_attn.v_proj" in wide and "model.layers.2.self_attn.k_proj" not in wide
    resumed, stored = model_of(folder, *words), model_of(tmp_path / "out", *INT4)
    assert "Took 4 of 4" in capsys.readouterr().err
    np.testing.assert_array_equal(resumed(IDS).logits, stored(IDS).logits)


def test_a_calibration_resumes_at_a_missing_or_damaged_layer(one_device, llama, text, capsys, cache):
    words = *settings(text), "quantization.calibration.samples=3"
    whole, (folder,) = model_of(llama, *words), cache.iterdir()
    for harm, kept in ((lambda: None, 3), ((folder / "2").unlink, 2), (lambda: (folder / "1").write_text("cut"), 1)):
        harm()
        assert_same_weights(model_of(llama, *words), whole)
        assert f"Took {kept} of 3 calibrated layers" in capsys.readouterr().err
    model_of(llama, *words, "quantization.calibration.samples=4")
    assert "Took" not in capsys.readouterr().err


def test_int4_is_fitted_unless_it_is_told_to_round_to_nearest(one_device, llama):
    fitted, nearest = model_of(llama, *INT4), model_of(llama, *NEAREST)
    quantizer = elm.Quantizer(elm.QuantizationConfig(dtype="int4", block_size=32))
    assert_same_weights(nearest, quantizer.quantize_linears(model_of(llama)))
    assert_same_weights(fitted, model_of(llama, *INT4))
    assert np.less(*errors(llama, fitted, nearest))


@pytest.mark.parametrize(
    "change", ["trainer.lora.rank=4", "quantization.simulate=true", "model.task=embedding", "quantization.dtype=nf4"]
)
def test_training_other_tasks_and_other_formats_round_to_nearest(llama, change):
    assert not resolve_model(elm.load_config(str(llama), *INT4, change)).fitted


def test_only_fitting_changes_the_identity_of_a_job(llama):
    fitted, nearest = (resolve_inference(elm.load_config(str(llama), *words)).identity() for words in (INT4, NEAREST))
    assert fitted != nearest and "rounding" not in str(nearest)


def test_the_importance_of_an_input_is_its_power(one_device, llama, text):
    samples = resolve_model(
        elm.load_config(str(llama), *settings(text), "quantization.calibration.samples=2")
    ).calibration
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("elm.builders.calibration._random_batch", lambda *_, **__: samples[0])
        found = input_powers(model_of(llama), samples)["layers.{layer}.attention.q_proj.weight", 0]
    weights = tensors(llama)
    x = weights["model.embed_tokens.weight"][samples[0]["input_ids"][samples[0]["segment_ids"] != 0]]
    x = x / np.sqrt(np.square(x).mean(-1, keepdims=True)) * weights["model.layers.0.input_layernorm.weight"]
    np.testing.assert_allclose(found, 2 * np.square(x).sum(0), rtol=0.01)


@pytest.mark.slow
def test_a_gguf_export_spares_the_strong_inputs(one_device, text, tmp_path, no_read_back):
    weights = tensors(folder := write_llama(tmp_path / "model", hidden_size=256))
    weights["model.layers.1.post_attention_layernorm.weight"][::16] *= 10
    save_file(weights, folder / "model.safetensors")
    found = []
    for name, words in (("plain", ()), ("calibrated", settings(text)[2:])):
        file = export_gguf(elm.load_config(str(folder), *words), tmp_path / f"{name}.gguf", "q4_k_m")
        tensor = next(one for one in gguf.GGUFReader(file).tensors if one.name == "blk.1.ffn_up.weight")
        error = gguf.dequantize(tensor.data, tensor.tensor_type) - weights["model.layers.1.mlp.up_proj.weight"]
        found.append(np.square(error[:, ::16]).mean())
    assert found[1] < 0.5 * found[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("quantization.simulate=true", "needs weights to pack"),
        ("quantization.rounding=nearest", "decides the rounding"),
        ("model.from_scratch=true", "Hugging Face folder"),
        ("model.task=embedding", "is for decoders"),
        ("quantization.calibration.data=./missing.txt", r"missing\.txt .* quantization\.calibration\.data"),
    ],
)
def test_what_cannot_be_calibrated_is_refused(llama, text, change, message):
    with pytest.raises(elm.ElmError, match=message):
        model_of(llama, *settings(text), change)


def test_training_and_a_bare_quantizer_say_what_to_do(llama, chats, text, tmp_path):
    config = run_config(llama, chats, tmp_path, *settings(text), "trainer.lora.rank=4")
    with pytest.raises(elm.ConfigError, match="`elm export` the calibrated model"):
        elm.build_trainer(config)
    with pytest.raises(elm.ConfigError, match=r"elm\.build_model"):
        elm.Quantizer(config.quantization)
