import re

import numpy as np
import pytest
from tokenizers import Tokenizer

import elm
from elm.builders.export import export_hf
from elm.formats.hf.export import export_model
from tests.families import random_model, write_config
from tests.tokenizer import write_tokenizer
from tests.training_runs import assert_same_tensors, model_of, run_config

WORDS = ["the", "cat", "sat", "on", "a", "mat", "and", "then", "it", "ran", "to", "see", "who", "was", "there"]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("calibration") / "private.txt"
    path.write_text(" ".join(np.random.default_rng(0).choice(WORDS, 1500)))
    return path


def settings(text):
    return (
        "quantization=int4",
        "quantization.block_size=32",
        f"quantization.calibration={{data: {text}, max_length: 64}}",
    )


def errors(folder, *models):
    """Of the logits on other text than the calibration's."""
    sentence = " ".join(np.random.default_rng(1).choice(WORDS, 200))
    ids = np.reshape(Tokenizer.from_file(str(folder / "tokenizer.json")).encode(sentence).ids[:128], (2, 64))
    exact = np.asarray(model_of(folder)(ids).logits)
    return [np.square(np.asarray(model(ids).logits) - exact).mean() for model in models]


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt_oss", "deepseek_v3", "qwen3_5_text", "gemma4_text"])
@pytest.mark.slow
@pytest.mark.exhaustive_except("llama")
def test_calibration_brings_the_logits_nearer_to_the_originals(one_device, llama, text, tmp_path, capsys, family):
    folder = llama
    if family != "llama":
        export_model(random_model(write_config(tmp_path / "config", family)), None, folder := tmp_path / "model")
        write_tokenizer(folder)
    calibrated, plain = model_of(folder, *settings(text)), model_of(folder, *settings(text)[:2])
    done, packed = map(int, re.search(r"Calibrated (\d+) of (\d+)", capsys.readouterr().err).groups())
    assert done >= packed - 2  # A tied table stays as it is, as does Gemma 4's projection for all layers.
    ours, theirs = errors(folder, calibrated, plain)
    assert ours < 0.7 * theirs


@pytest.mark.slow
def test_calibration_works_on_a_mesh(llama, text):
    mesh = "sharding.axis_dims=[1,4,1,2,1]"
    calibrated, plain = model_of(llama, *settings(text), mesh), model_of(llama, *settings(text)[:2], mesh)
    ours, theirs = errors(llama, calibrated, plain)
    assert ours < 0.7 * theirs
    codes = calibrated.layers.runs[0].mlp.down_proj.weight.get_value().codes
    assert codes.sharding == plain.layers.runs[0].mlp.down_proj.weight.get_value().codes.sharding


def test_an_export_repeats_and_names_no_folder(one_device, llama, text, tmp_path, capsys):
    config = elm.load_config(str(llama), "loader.dtype=fp32", *settings(text), "quantization.calibration.samples=3")
    for name in ("first", "second"):
        export_hf(config, tmp_path / name)
    assert "on 192 tokens" in capsys.readouterr().err
    assert_same_tensors(tmp_path / "first", tmp_path / "second")
    card = (tmp_path / "first/README.md").read_text()
    assert "private.txt" in card and str(text.parent) not in card
    with pytest.raises(elm.ConfigError, match="packed already"):
        model_of(tmp_path / "first", *settings(text))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("quantization.simulate=true", "needs weights to pack"),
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
