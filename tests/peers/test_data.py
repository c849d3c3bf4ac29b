"""Real tokenizers, templates and data files, beside transformers and TRL."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from elm.config.schema.data import DataConfig
from elm.config.schema.model import ModelConfig
from elm.config.schema.trainer import TrainerConfig
from elm.data import SFT, Chat, load_datasets, perplexity_windows
from elm.data.preferences import PAIRS
from elm.formats.tokenizer import load_tokenizer
from elm.hub import Repository

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(autouse=True)
def fresh_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ELM_CACHE", str(tmp_path))


@pytest.fixture(scope="module")
def chat():
    return Chat(load_tokenizer(ModelConfig(name_or_path=MODEL)))


@pytest.fixture
def folder():
    if not (folder := Path(os.environ.get("ELM_SHARED", ""), "data")).is_dir():
        pytest.skip("ELM_SHARED does not name a folder with data/ in it")
    return folder


def trained_text(chat, path):
    trainer = TrainerConfig(max_length=4096, packing=False, shuffle_train_dataset=False)
    batches = load_datasets(DataConfig(train=str(path)), trainer, chat).train
    rows = [pair for batch in batches for pair in zip(batch["input_ids"], batch["trained"], strict=True)]
    return [chat.tokenizer.decode(ids[trained]) for ids, trained in rows if trained.any()]


def test_gsm8k_has_transformers_ids_and_packs_tightly(chat, folder):
    path = folder / "gsm8k_train.jsonl"
    data = DataConfig(train=str(path), columns={"prompt": "question", "completion": "answer"})
    batches = load_datasets(data, TrainerConfig(), chat).train
    found = [
        (ids[segments == segment].tolist(), np.flatnonzero(trained[segments == segment]).tolist())
        for batch in batches
        for ids, segments, trained in zip(batch["input_ids"], batch["segment_ids"], batch["trained"], strict=True)
        for segment in range(1, segments.max() + 1)
    ]
    expected = []
    for row in map(json.loads, path.read_text().splitlines()):
        turns = [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]
        ids = chat.tokenizer.apply_chat_template(turns, return_dict=False)
        prompt = chat.tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True, return_dict=False)
        expected.append((ids, list(range(len(prompt), len(ids) - 1))))
    assert sorted(found) == sorted(expected)
    assert batches.summary.tokens / batches.summary.sequences / 1024 > 0.98


@pytest.mark.parametrize("name", ["alpaca_en.json", "alpaca_zh.json"])
def test_alpaca(chat, folder, name):
    rows = json.loads((folder / name).read_text())
    assert trained_text(chat, folder / name) == [row["output"] + "<|im_end|>" for row in rows]


def test_tool_calls(chat, folder):
    def reply(turn):
        if turn["from"] == "function_call":
            return f"<tool_call>{json.dumps(json.loads(turn['value']), ensure_ascii=False)}</tool_call><|im_end|>"
        return turn["value"] + "<|im_end|>" if turn["from"] == "gpt" else ""

    rows = json.loads((path := folder / "tool_calls.json").read_text())
    assert trained_text(chat, path) == ["".join(map(reply, row["conversations"])) for row in rows]


def test_perplexity_windows_of_a_text_that_is_read_in_pieces(chat, folder, tmp_path):
    (path := tmp_path / "long.txt").write_text(text := (folder / "wikitext2_test.txt").read_text() * 5)
    ids = chat.tokenizer.encode(text, add_special_tokens=False)
    batches = perplexity_windows(DataConfig(eval=str(path)), chat, 512, size=1)
    assert np.concatenate([batch["input_ids"][0] for batch in batches]).tolist() == ids[: len(ids) // 512 * 512]


@pytest.mark.parametrize("family", ["gemma3", "llama3", "llama3_2", "phi4", "qwen2_5"])
def test_masks_agree_with_trls_annotated_templates(family):
    templates = Path(pytest.importorskip("trl").__file__).parent / "chat_templates"
    tokenizer = load_tokenizer(ModelConfig(name_or_path=MODEL, chat_template=str(templates / f"{family}.jinja")))
    tokenizer.add_tokens(re.findall(r"<\|\w+\|>|<\w+_of_turn>", tokenizer.chat_template), special_tokens=True)
    contents = ["Say yes", "yes", "Again: yes", "yes, 雪"]
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]
    annotated = (templates / f"{family}_training.jinja").read_text()
    theirs = tokenizer.apply_chat_template(turns, chat_template=annotated, return_assistant_tokens_mask=True)
    ids, trained = Chat(tokenizer).encode(turns)
    assert ids.tolist() == theirs["input_ids"]
    # TRL also trains the line break after an end-of-turn token, which no model generates.
    expected = np.array(theirs["assistant_masks"], bool) & (ids != tokenizer.encode("\n")[0])
    assert trained.tolist() == expected.tolist()


def test_a_command_can_leave_pytorch_unimported():
    code = (
        "import sys, elm.data, elm.formats.tokenizer as t; from elm.config.schema.model import ModelConfig;"
        "elm.data.import_transformers(without_torch=True);"
        f"elm.data.Chat(t.load_tokenizer(ModelConfig(name_or_path={MODEL!r})))"
        ".prompt_ids([{'role': 'user', 'content': 'hi'}]); print('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"


def test_smollm2_has_the_ids_of_its_own_file(chat):
    own = tokenizers.Tokenizer.from_file(str(Repository(MODEL).path("tokenizer.json")))
    assert chat.tokenizer.encode("Steps:\n\n1. Mix") == own.encode("Steps:\n\n1. Mix").ids


@pytest.mark.parametrize(("name", "encoder"), [("tool_calls", SFT), ("preferences", PAIRS)])
def test_no_row_is_cut_or_dropped_by_default(chat, folder, name, encoder):
    data = DataConfig(train=str(folder / f"{name}.json"))
    whole, short = (
        load_datasets(data, trainer, chat, encoder).train.summary
        for trainer in (TrainerConfig(), TrainerConfig(max_length=1024))
    )
    assert (whole.examples, whole.cut, whole.dropped) == (whole.rows, 0, 0)
    assert short.cut + short.dropped > 0
