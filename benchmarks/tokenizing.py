"""Tokenizing chats into an empty cache, on all cores beside one. The time includes starting the workers."""

import json
import os
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.harness import MODEL, Case, Figures, shared_file

COPIES = 50


def tokenize(threads: str = "") -> Figures:
    from elm.config import DataConfig, ModelConfig, TrainerConfig
    from elm.data import Chat, load_datasets
    from elm.formats.tokenizer import load_tokenizer

    lines = shared_file("data/gsm8k_train.jsonl").read_text().splitlines()[:1000] * COPIES
    chat = Chat(load_tokenizer(ModelConfig(name_or_path=MODEL)))
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(ELM_CACHE=folder, ELM_THREADS=threads)
        rows = ({"prompt": row["question"], "completion": row["answer"]} for row in map(json.loads, lines))
        Path(folder, "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        started = time.perf_counter()
        load_datasets(DataConfig(train=f"{folder}/rows.jsonl"), TrainerConfig(packing=False), chat)
        return {"rate": len(lines) / (time.perf_counter() - started)}


CASES = {"chats": Case("rows/s", tokenize, {"one core": partial(tokenize, "1")})}
