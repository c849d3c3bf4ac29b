"""The manual's `elm` commands and Python, each block in a folder of its own with the files that it names."""

import io
import json
import re
import shlex
import shutil
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import pytest
from starlette.testclient import TestClient

import elm
from elm.cli import main
from tests.checkpoints import write_chats, write_llama
from tests.examples.conftest import CHAT_MODEL, ROOT
from tests.families import write_config
from tests.speech import melody, write_speech_rows, write_wav, write_whisper

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# These need the hub's data sets, a gated model or a second host.
OUT_OF_REACH = re.compile(r"arc_easy|recipes/(llama|qwen3)_|sharding\.distributed")


def blocks(language):
    return {
        f"{page.stem}-{number}": block
        for page in PAGES
        for number, block in enumerate(re.findall(rf"```(?:{language})\n(.*?)```", page.read_text(), re.DOTALL))
    }


def commands(block):
    lines = [line for line in block.splitlines() if line.startswith("elm ") and not OUT_OF_REACH.search(line)]
    return [shlex.split(line, comments=True)[1:] for line in lines]


SHELL = {name: block for name, block in blocks("sh|bash").items() if commands(block)}
PYTHON = {name: block for name, block in blocks("python").items() if "elm" in block}


@pytest.fixture(scope="module")
def files(stand_ins, tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual") / "files"
    shutil.copytree(stand_ins, folder, ignore=shutil.ignore_patterns("runs"))
    with chdir(folder):
        Path("sft.yaml").write_text(blocks("yaml")["README-0"])
        Path("axolotl.yml").write_text(blocks("yaml")["migrating-0"])
        # A tiny model learns little from one step, and its blocks are small.
        support = blocks("yaml")["pipelines-0"].replace('"< baseline"', '"> 0"').replace("int8", "int8, block_size: 16")
        Path("support.yaml").write_text(support.replace("run: serve", "run: serve\n    serve: {port: 0}"))
        Path("pairs.jsonl").write_text('{"prompt": "Hi", "chosen": "Hello.", "rejected": "No."}\n' * 4)
        write_chats(Path("held_out.jsonl"), 4, seed=1)
        shutil.copytree(ROOT / "recipes", "recipes")
        shutil.copy("recipes/merge_slerp.yaml", "slerp.yaml")
        tuned = [{"model": name, "parameters": {"density": 0.5, "weight": 0.5}} for name in ("MODEL", "SMALLER")]
        Path("ties.yaml").write_text(json.dumps({"merge_method": "ties", "base_model": CHAT_MODEL, "models": tuned}))
        shutil.copy(write_chats(Path("chats.jsonl"), 4), "prompts.jsonl")
        Path("texts.jsonl").write_text('{"text": "A fine film."}\n')
        Path("book.txt").write_text("Once upon a time. " * 100)
        write_llama(
            Path("checkpoints/vicuna"),
            model_type="vicuna",
            hidden_act="silu",
            initializer_range=0.02,
            architectures=["VicunaForCausalLM"],
        )
        write_whisper(Path("openai/whisper-tiny"))
        write_wav(Path("talk.wav"), melody(1))
        for rows in ("recordings.jsonl", "runs/speech/train.jsonl", "runs/speech/test.jsonl"):
            write_speech_rows(Path(rows))
        add_attention_biases(Path("checkpoints/vicuna/model.safetensors"))
        for name, family, kind in [
            ("google/flan-t5-small", "t5", "T5ForConditionalGeneration"),
            ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "bert", "BertForSequenceClassification"),
        ]:
            shape = write_config(folder.parent / kind, family, architectures=[kind])
            assert main(["export", str(shape), "model.from_scratch=true", "--out", name]) == 0
            Path(name, "generation_config.json").write_text('{"max_new_tokens": 8}')
        assert main(["train", "sft.yaml"]) == 0
        assert main(["export", "sft.yaml", "--gguf-type", "q4_0", "--out", "model.gguf"]) == 0
    return folder


def add_attention_biases(path):
    from safetensors.numpy import load_file, save_file

    tensors = load_file(path)
    biases = {
        name.replace("weight", "bias"): rows[:, 0].copy()
        for name, rows in tensors.items()
        if re.search("[qkv]_proj", name)
    }
    save_file(tensors | biases, path)


@pytest.fixture
def enter(files, tmp_path, monkeypatch):
    def copy_for(block):
        untrained = shutil.ignore_patterns("runs") if "elm train sft.yaml" in block else None
        monkeypatch.chdir(shutil.copytree(files, tmp_path / "work", ignore=untrained))

    return copy_for


def answer_once(app, listener, *_, **__):
    with listener, TestClient(app, "http://127.0.0.1") as client:
        answer = client.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": "Hi"}]})
    print(answer.json()["choices"])


def run_job_here(_, message, record, __):
    task, overrides, root, _ = message
    replace(record, score=task.run(overrides, root / record.name), status=0).write(root)
    return 0


@pytest.mark.parametrize("name", SHELL)
def test_the_commands_succeed(name, enter, monkeypatch, capsys):
    # Other tests start real processes for servers and sweeps. Here each would only import JAX again.
    monkeypatch.setattr("elm.serve.server.serve", answer_once)
    monkeypatch.setattr("elm.infer.engine.Engine.warm_up", lambda _: None)
    monkeypatch.setattr("elm.cli.sweep.job.JobRunner._spawn", run_job_here)
    # Hydra closes the log handlers that it finds, and absl's would close pytest's stderr.
    monkeypatch.setattr("absl.logging.PythonHandler.close", lambda _: None)
    enter(SHELL[name])
    for words in commands(SHELL[name]):
        monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n"))
        status, printed = main([*words, *["--port", "0"] * (words[0] == "serve")]), capsys.readouterr()
        assert status == 0, (words, printed.err)
        assert Path(words[-1]).stat().st_size if "--output" in words else printed.out, words


@pytest.mark.parametrize("name", PYTHON)
def test_the_python_runs_and_gives_a_result(name, enter, capsys):
    enter(PYTHON[name])
    exec(PYTHON[name], names := {"elm": elm})
    assert capsys.readouterr().out or names.keys() & {"model", "folder"}
