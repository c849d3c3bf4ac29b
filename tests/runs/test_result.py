"""Which model a config means, after its run and before it."""

import json
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from huggingface_hub import ModelCard

import elm
from elm.cli import main
from elm.config import dump_config
from tests.checkpoints import write_llama
from tests.tokenizer import TEMPLATE
from tests.training_runs import IDS, assert_same_tensors, logged, model_of, run_config, tensors, train

pytestmark = pytest.mark.usefixtures("one_device", "no_read_back")
LORA = "trainer.lora.rank=2"


def written(config, folder):
    (folder / "sft.yaml").write_text(dump_config(config))
    return str(folder / "sft.yaml")


def export(out, *words):
    assert main(["export", *map(str, words), "--out", str(out)]) == 0
    return out


def perplexity(capsys, *words):
    capsys.readouterr()
    assert main(["eval", *map(str, words), "--json"]) == 0
    return json.loads(capsys.readouterr().out)["perplexity"]["perplexity"]


def test_a_finished_config_means_its_result_unless_a_model_is_named(llama, chats, tmp_path, capsys):
    file = written(run_config(llama, chats, run := tmp_path / "run", LORA, "data.eval=0.25"), tmp_path)
    assert_same_tensors(export(tmp_path / "before", file), llama)
    assert main(["train", file]) == 0
    for at, words in enumerate([[file], [run], [run / "config.yaml"], [run / "adapter", "loader.dtype=fp32"]]):
        assert_same_tensors(export(tmp_path / f"result-{at}", *words), run / "model")
    starts = [[file, "--base"], [file, f"model.name_or_path={llama}"], [run / "model", "--base", "loader.dtype=fp32"]]
    for at, words in enumerate(starts):
        assert_same_tensors(export(tmp_path / f"start-{at}", *words), llama)
    scores = [perplexity(capsys, file, "--base"), perplexity(capsys, file)]
    np.testing.assert_allclose(np.log(scores), logged(run, "eval_loss"), rtol=1e-5)
    np.testing.assert_array_equal(elm.build_model(file)(IDS).logits, model_of(run / "model")(IDS).logits)
    np.testing.assert_array_equal(elm.build_model(file, base=True)(IDS).logits, model_of(llama)(IDS).logits)


def test_a_model_that_is_named_alone_is_itself_after_a_run_in_its_default_folder(llama, chats, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = model_of(llama)(IDS).logits
    train(llama, chats, tmp_path / "runs" / llama.name)
    np.testing.assert_array_equal(model_of(llama)(IDS).logits, before)
    assert_same_tensors(export(tmp_path / "out", llama, "loader.dtype=fp32"), llama)


@pytest.mark.parametrize(
    "command", [["export", "--out", "out"], ["eval"], ["generate", "--prompt", "a"], ["chat"], ["serve"]]
)
def test_an_unfinished_run_is_refused_with_both_choices(llama, chats, tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    config = run_config(llama, chats, tmp_path / "run")
    with suppress(KeyboardInterrupt):
        elm.build_trainer(config, callbacks=[lambda *_: signal.raise_signal(signal.SIGINT)]).train()
    assert main([command[0], written(config, tmp_path), *command[1:]]) == 2
    error = capsys.readouterr().err
    assert f"name {tmp_path / 'run/checkpoints/1'}" in error and "--base" in error


def test_a_run_is_unfinished_from_the_start_of_an_extension_until_that_ends_or_is_given_up(llama, chats, tmp_path):
    run = train(llama, chats, tmp_path / "run", "trainer.max_training_steps=1")
    with pytest.raises(ZeroDivisionError):
        elm.build_trainer(run_config(llama, chats, run), callbacks=[lambda *_: 1 / 0]).train()
    with pytest.raises(elm.ConfigError, match="has not finished"):
        elm.build_model(run)
    train(llama, chats, run, "trainer.max_training_steps=1")
    assert_same_tensors(export(tmp_path / "out", run), run / "model")


def test_a_config_whose_run_began_with_another_model_is_refused(llama, chats, tmp_path, capsys):
    train(write_llama(tmp_path / "other", seed=1), chats, run := tmp_path / "run")
    assert main(["export", written(run_config(llama, chats, run), tmp_path), "--out", str(tmp_path / "out")]) == 2
    assert f"Name {run} for that run's result" in capsys.readouterr().err
    with pytest.raises(elm.ConfigError, match="for that run's result"):
        elm.build_model(tmp_path / "sft.yaml")


def test_an_adapter_keeps_the_template_that_it_trained_with(llama, chats, tmp_path):
    (template := tmp_path / "chat.jinja").write_text(text := "Chat:" + TEMPLATE)
    config = run_config(llama, chats, run := tmp_path / "run", LORA)
    assert main(["train", written(config, tmp_path), f"model.chat_template={template}"]) == 0
    template.unlink()
    sources = [run / "adapter", elm.load_config(str(llama), f"model.adapter={run / 'adapter'}"), config]
    assert [elm.build_tokenizer(source).chat_template for source in sources] == [text] * 3


@pytest.mark.parametrize(("trained_in", "used_in"), [("project", "."), (".", "project")])
def test_a_run_is_found_from_another_working_directory(llama, chats, tmp_path, monkeypatch, trained_in, used_in):
    (file := tmp_path / "project/sft.yaml").parent.mkdir()
    file.write_text(f"{{model: {{name_or_path: {llama}}}, data: {{train: {chats}}}, loader: {{dtype: fp32}}}}")
    monkeypatch.chdir(tmp_path / trained_in)
    assert main(["train", str(file), "trainer.max_training_steps=1", "trainer.max_length=64"]) == 0
    monkeypatch.chdir(tmp_path / used_in)
    assert_same_tensors(export(tmp_path / "out", file), tmp_path / trained_in / "runs/sft/model")


@pytest.mark.parametrize("relocate", [shutil.move, shutil.copytree])
def test_a_project_that_is_moved_keeps_its_result(llama, chats, tmp_path, monkeypatch, relocate):
    shutil.copytree(llama, tmp_path / "old/base")
    monkeypatch.chdir(tmp_path / "old")
    Path("sft.yaml").write_text(f"{{model: {{name_or_path: base}}, data: {{train: {chats}}}, loader: {{dtype: fp32}}}}")
    assert main(["train", "sft.yaml", LORA, "trainer.max_training_steps=1", "trainer.max_length=64"]) == 0
    monkeypatch.chdir(relocate(tmp_path / "old", tmp_path / "new"))
    for at, words in enumerate([["sft.yaml"], ["runs/sft/adapter", "loader.dtype=fp32"]]):
        assert_same_tensors(export(Path(f"out-{at}"), *words), Path("runs/sft/model"))


def test_the_result_of_a_run_from_scratch_is_not_drawn_again(llama, chats, tmp_path, capsys):
    config = run_config(llama, chats, run := tmp_path / "run", "model.from_scratch=true", "data.eval=0.25")
    file = written(config, tmp_path)
    assert main(["train", file]) == 0
    named, final = f"model.name_or_path={run / 'model'}", logged(run, "eval_loss")[-1]
    assert np.log(perplexity(capsys, file, named)) == pytest.approx(final, rel=1e-5)
    assert main(["train", file, named, f"trainer.save_directory={tmp_path / 'next'}"]) == 0
    assert logged(tmp_path / "next", "eval_loss")[0] == pytest.approx(final, rel=1e-5)
    gguf = export(tmp_path / "trained.gguf", file)
    for other in (run / "checkpoints/4", gguf):
        assert np.log(perplexity(capsys, file, f"model.name_or_path={other}")) == pytest.approx(final, rel=1e-3)
    anew = perplexity(capsys, file, named, "model.from_scratch=true")
    assert np.log(anew) == pytest.approx(logged(run, "eval_loss")[0], rel=1e-5)


def test_an_adapter_is_refused_on_a_base_that_has_changed_or_has_it_already(llama, chats, tmp_path):
    run = train(base := shutil.copytree(llama, tmp_path / "base"), chats, tmp_path / "run", LORA)
    adapter = f"model.adapter={run / 'adapter'}"
    for merged in (run / "model", export(tmp_path / "merged", base, adapter)):
        with pytest.raises(elm.CheckpointError, match="in its weights already"):
            model_of(merged, adapter)
    write_llama(base, seed=1)
    with pytest.raises(elm.CheckpointError, match="has changed since"):
        model_of(base, adapter)


def test_a_quantization_aware_result_gives_the_logits_that_it_trained_to(llama, chats, tmp_path):
    trainer = elm.build_trainer(
        run_config(llama, chats, tmp_path / "run", "quantization={dtype: int4, simulate: true}")
    )
    folder = trainer.train().model
    np.testing.assert_allclose(model_of(folder)(IDS).logits, trainer.model(IDS).logits, atol=1e-4)


def test_without_save_merged_the_adapter_is_the_result(llama, chats, tmp_path):
    run = train(llama, chats, tmp_path / "run", LORA, "trainer.save_merged=false")
    assert not (run / "model").exists()
    merged = export(tmp_path / "merged", run)
    assert_same_tensors(merged, train(llama, chats, run, LORA) / "model")


def test_extending_a_run_keeps_what_the_user_wrote(llama, chats, tmp_path):
    run = train(llama, chats, tmp_path / "run", LORA, "trainer.max_training_steps=2", "trainer.save_total_limit=1")
    names = ["model/README.md", "model/LICENSE", "model/.git/HEAD", "adapter/README.md", "checkpoints/2/notes.txt"]
    for name in names:
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_text("mine")
    commented = "# Mine.\n" + (run / "config.yaml").read_text()
    (run / "config.yaml").write_text(commented)
    train(llama, chats, run, LORA, "trainer.save_total_limit=1")
    assert [(run / name).read_text() for name in names] == ["mine"] * len(names)
    assert (run / "config.edited.yaml").read_text() == commented
    assert "Trained for 4 steps" in (run / "model/README.elm.md").read_text()
    assert_same_tensors(run / "model", export(tmp_path / "step", run / "checkpoints/4"))


def test_a_card_does_not_name_a_file_that_rows_from_python_replaced(llama, chats, tmp_path):
    rows = [{"prompt": "Hi", "completion": "Hello"}] * 4
    card = ModelCard.load(
        elm.build_trainer(run_config(llama, chats, tmp_path / "run"), rows).train().model / "README.md"
    )
    assert "rows given from Python" in card.text and chats.name not in card.text


def test_a_merge_into_bf16_keeps_an_adapter_that_is_smaller_than_its_steps(llama, chats, tmp_path):
    base = export(tmp_path / "bf16", llama, "loader.param_dtype=bf16")
    run = train(base, chats, tmp_path / "run", LORA, "trainer.learning_rate=2e-6", "loader.param_dtype=bf16")
    exact = export(tmp_path / "exact", run / "adapter", "loader.dtype=fp32")
    start, wanted, found = (
        np.concatenate([value.ravel() for _, value in sorted(tensors(folder).items())], dtype=np.float64)
        for folder in (base, exact, run / "model")
    )
    change, nearest = wanted - start, wanted.astype(ml_dtypes.bfloat16).astype(np.float64)
    assert (nearest - start) @ change / (change @ change) < 0.5
    assert (found - start) @ change / (change @ change) == pytest.approx(1, abs=0.1)
