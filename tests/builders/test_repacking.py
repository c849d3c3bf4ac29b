"""Four bits after QLoRA. The adapter is too small to move a rounded weight, so merging and rounding would lose it."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import elm
from elm.cli import main
from elm.config import dump_config
from elm.formats.hf.export import export_model
from tests.checkpoints import write_llama
from tests.families import random_model, write_config
from tests.training_runs import IDS, model_of, run_config, train

pytestmark = pytest.mark.usefixtures("one_device")
QLORA = "trainer.lora.rank=2", "quantization=nf4", "trainer.learning_rate=1e-3"


def logits(model):
    return np.asarray(model(IDS).logits)


def export(out, *words):
    assert main(["export", *map(str, words), "--out", str(out)]) == 0
    return out


@pytest.fixture
def qlora(llama, chats, tmp_path):
    """Its config file, its folder, and its logits before and after training."""
    config = run_config(llama, chats, tmp_path / "run", *QLORA)
    (tmp_path / "sft.yaml").write_text(dump_config(config))
    trainer = elm.build_trainer(config)
    before = logits(trainer.model)
    return tmp_path / "sft.yaml", trainer.train().directory, before, logits(trainer.model)


def test_every_way_to_pack_it_gives_the_trained_logits(qlora, llama, tmp_path):
    file, run, before, after = qlora
    assert np.abs(after - before).max() > 0.1
    ways = [
        [file],
        [file, f"model.adapter={run / 'adapter'}"],
        [run / "model", "quantization=nf4", "loader=fp32"],
        [run / "checkpoints/4", "quantization=nf4"],
    ]
    codes = load_file(export(tmp_path / "base", llama, "quantization=nf4", "loader=fp32") / "model.safetensors")
    for at, words in enumerate(ways):
        out = export(tmp_path / f"out-{at}", *words)
        stored = load_file(out / "model.safetensors")
        assert all(np.array_equal(stored[name], value) for name, value in codes.items())
        np.testing.assert_allclose(logits(model_of(out)), after, atol=1e-4)
    assert "library_name: elm" in (out / "README.md").read_text()
    np.testing.assert_allclose(logits(model_of(run / "model", "quantization=nf4")), after, atol=1e-4)
    np.testing.assert_allclose(logits(model_of(llama, f"model.adapter={run / 'adapter'}")), after, atol=1e-4)


def test_a_run_on_a_fitted_export_keeps_its_codes(llama, chats, tmp_path):
    base = export(tmp_path / "base", llama, "quantization=int4", "loader=fp32")
    trainer = elm.build_trainer(run_config(base, chats, tmp_path / "run", QLORA[0], QLORA[2]))
    run = trainer.train().directory
    out = export(tmp_path / "out", run / "model", "quantization=int4", "loader=fp32")
    stored = load_file(out / "model.safetensors")
    assert all(np.array_equal(stored[name], value) for name, value in load_file(base / "model.safetensors").items())
    np.testing.assert_allclose(logits(model_of(out)), logits(trainer.model), atol=1e-4)


def test_its_adapter_trains_on_over_the_packed_base_and_a_part_of_it_is_not_merged(qlora, chats, tmp_path):
    _, run, _, after = qlora
    trainer = elm.build_trainer(run_config(run / "adapter", chats, tmp_path / "next", QLORA[0]))
    np.testing.assert_allclose(logits(trainer.model), after, atol=1e-4)
    for part in ("adapter", "checkpoints/4"):
        with pytest.raises(elm.CheckpointError, match="holds only a part of its model's weights"):
            elm.merge({"merge_method": "passthrough", "models": [{"model": str(run / part)}]}, tmp_path / "merged")


def test_the_base_gets_the_codes_that_it_trained_on_whatever_is_left_unset(llama, chats, tmp_path):
    settings = "quantization.block_size=32", "loader.param_dtype=bf16", "trainer.save_merged=false"
    trainer = elm.build_trainer(run_config(llama, chats, tmp_path / "run", *QLORA, *settings))
    adapter, after = trainer.train().model, logits(trainer.model)
    plain = export(tmp_path / "plain", tmp_path / "run", "quantization=none", "loader=fp32")
    for model in (model_of(adapter, "quantization=nf4"), model_of(plain)):
        # Only the weights that are not packed differ, by their rounding to bf16.
        assert np.linalg.norm(logits(model) - after) / np.linalg.norm(after) < 0.03


def test_an_export_that_nobody_asked_to_pack_is_plain_and_trained(qlora, llama, tmp_path):
    _, run, _, after = qlora
    out = export(tmp_path / "out", llama, f"model.adapter={run / 'adapter'}", "loader=fp32")
    assert "quantization_config" not in json.loads((out / "config.json").read_text())
    np.testing.assert_allclose(logits(model_of(out)), after, atol=1e-4)


def test_merged_weights_without_their_adapter_are_not_rounded_back(qlora, tmp_path, capsys):
    alone = shutil.copytree(qlora[1] / "model", tmp_path / "alone")
    for words in (["quantization=nf4"], ["quantization=int4"], ["--gguf-type", "q4_0"]):
        assert main(["export", str(alone), *words, "--out", str(tmp_path / "out")]) == 2
        assert "would round away much of what" in capsys.readouterr().err
    export(tmp_path / "out", alone, "quantization=int8")


def test_four_bits_for_llama_cpp_round_the_original_base_once(qlora, llama, tmp_path):
    file, run, *_ = qlora
    merged = export(tmp_path / "merged", llama, f"model.adapter={run / 'adapter'}", "quantization=none", "loader=fp32")
    wanted = logits(model_of(export(tmp_path / "wanted.gguf", merged, "--gguf-type", "q4_0")))
    for at, named in enumerate([file, run / "model"]):
        found = model_of(export(tmp_path / f"{at}.gguf", named, "--gguf-type", "q4_0"))
        np.testing.assert_allclose(logits(found), wanted, atol=1e-4)


@pytest.mark.slow
def test_after_two_stages_llama_cpp_gets_the_original_base_with_both_adapters(qlora, llama, chats, tmp_path):
    second = train(qlora[1], chats, tmp_path / "second", *QLORA)
    merged = llama
    for run in (qlora[1], second):
        settings = f"model.adapter={run / 'adapter'}", "quantization=none", "loader=fp32"
        merged = export(tmp_path / f"merged-{run.name}", merged, *settings)
    wanted, found = (export(tmp_path / f"{each.name}.gguf", each, "--gguf-type", "q4_0") for each in (merged, second))
    np.testing.assert_allclose(logits(model_of(found)), logits(model_of(wanted)), atol=1e-4)


@pytest.mark.slow
def test_calibration_rounds_the_base_and_keeps_the_adapter(qlora, chats, tmp_path):
    file, run, *_ = qlora
    settings = "quantization.dtype=int4", f"quantization.calibration={{data: '{chats}', samples: 2}}"
    stored = load_file(export(tmp_path / "out", file, *settings) / "model.safetensors")
    path, factors = "model.layers.1.mlp.up_proj", load_file(run / "adapter/adapter_model.safetensors")
    assert f"{path}.weight_zeros" in stored
    np.testing.assert_array_equal(stored[f"{path}.adapter_b"], 16 * factors[f"base_model.model.{path}.lora_B.weight"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("llama", "{rank: 2, use_dora: true, dropout: 0.1}"),
        ("llama", r"{rank: 2, target_modules: '.*\.1\..*_proj', modules_to_save: [norm]}"),
        ("llama", "{rank: 2, target_modules: [q_proj, embed_tokens, lm_head]}"),
        ("mixtral", "{rank: 2, target_modules: all-linear}"),
        pytest.param("deepseek_v3", "{rank: 2}", marks=pytest.mark.exhaustive),
    ],
)
def test_each_kind_of_adapter_stays_beside_packed_weights_through_two_stages(family, lora, chats, tmp_path):
    base = tmp_path / "base"
    if family == "llama":
        write_llama(base, tie_word_embeddings=True)
    else:
        folder = write_config(tmp_path / "config", family)
        export_model(random_model(folder), elm.build_tokenizer(str(folder)), base)
    after = None
    for stage in range(2):
        settings = f"trainer.lora={lora}", "quantization={dtype: nf4, block_size: 16}", "trainer.max_length=64"
        trainer = elm.build_trainer(run_config(base, chats, tmp_path / f"run-{stage}", *settings))
        if after is not None:
            np.testing.assert_allclose(logits(trainer.model), after, atol=2e-4)
        run, after = trainer.train().directory, logits(trainer.model)
        base = export(tmp_path / f"packed-{stage}", run)
        np.testing.assert_allclose(logits(model_of(base)), after, atol=2e-4)
        np.testing.assert_allclose(logits(model_of(run / "model")), after, atol=2e-4)
    prompt, params = [IDS[0, :8].tolist()], elm.SamplingParams(max_tokens=1, temperature=0)
    answer = elm.build_engine(elm.load_config(base, "loader=fp32")).generate(prompt, params)[0].outputs[0]
    assert answer.token_ids == [after[0, 7].argmax()]
