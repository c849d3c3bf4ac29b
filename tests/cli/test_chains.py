"""Seeded chains of commands. Each must get the model that the one before it made, however the user names that."""

import json
import random
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import yaml
from scipy.special import log_softmax

import elm
from elm.cli import main
from tests.checkpoints import write_chats, write_llama
from tests.training_runs import IDS, model_of

pytestmark = pytest.mark.usefixtures("one_device")
LORA = {"trainer": {"lora": {"rank": 2}}}
KINDS = {
    "full": {},
    "lora": LORA,
    "qlora": LORA | {"quantization": {"dtype": "nf4"}},
    "from_scratch": {"model": {"from_scratch": True}},
}
# Relative distances between logits. The formats' are twice what they cost the untrained model.
EXACT, ERRORS = 1e-4, {"f16": 5e-3, "int8": 0.06, "q8_0": 0.06}
TEXT = "one two three four five six seven eight nine ten " * 2


def distance(model, meant):
    found, wanted = (np.asarray(each(IDS).logits) for each in (model, meant))
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


@dataclass
class Chain:
    root: Path
    draw: random.Random
    capsys: Any
    meant: Any = None
    """The model in the memory of the last trainer. No command's choice of a model affects it."""
    file: Path = None
    run: Path = None
    kind: str = ""

    def __post_init__(self):
        self.numbers, self.mine = count(), []

    def new(self, name):
        return self.root / f"{next(self.numbers)}-{name}"

    def named(self):
        return str(self.draw.choice([self.file, self.run, self.run / "model"]))

    def elm(self, *words):
        self.capsys.readouterr()
        status = main([*map(str, words)])
        out, error = self.capsys.readouterr()
        assert status == 0, error
        return out

    def train(self, kind, model):
        settings, self.run, self.file, self.kind = KINDS[kind], self.new(kind), self.new("conf.yaml"), kind
        trainer = {"max_length": 64, "total_batch_size": 2, "max_training_steps": 2, "learning_rate": 2e-3}
        config = settings | {
            "model": {"name_or_path": str(model)} | settings.get("model", {}),
            "loader": {"dtype": "fp32"},
            "data": {"train": str(self.root / "chats.jsonl")},
            "trainer": trainer | {"save_directory": str(self.run)} | settings.get("trainer", {}),
        }
        self.file.write_text(yaml.safe_dump(config))
        return elm.build_trainer(self.file)

    def finish(self, trainer):
        before = np.asarray(trainer.model(IDS).logits)
        trainer.train()
        self.meant = trainer.model
        # Otherwise the untrained model would pass for the trained one.
        assert np.linalg.norm(self.meant(IDS).logits - before) / np.linalg.norm(before) > 100 * EXACT
        self.mine.append(self.run / "model" / f"NOTES-{next(self.numbers)}")
        self.mine[-1].write_text("mine")

    def extend(self):
        config = yaml.safe_load(self.file.read_text())
        config["trainer"]["max_training_steps"] += 2
        self.file.write_text(yaml.safe_dump(config))
        self.finish(elm.build_trainer(self.draw.choice([self.file, elm.load_config(self.run, _steps(config))])))

    def train_on(self):
        is_packed = self.kind == "qlora"
        kind = "qlora" if is_packed and self.draw.random() < 0.7 else self.draw.choice(["full", "lora"])
        start = self.export_packed() if kind == "qlora" and self.draw.random() < 0.5 else None
        trainer = self.train(kind, start or self.draw.choice([self.run, self.run / "model"]))
        assert distance(trainer.model, self.meant) < EXACT
        self.finish(trainer)

    def export_plain(self):
        self.elm("export", self.named(), "quantization=none", "loader=fp32", "--out", out := self.new("plain"))
        assert distance(model_of(out), self.meant) < EXACT

    def export_packed(self):
        dtype = "nf4" if self.kind == "qlora" else "int8"
        self.elm("export", self.named(), f"quantization={dtype}", "loader=fp32", "--out", out := self.new(dtype))
        assert b"weight_codes" in (out / "model.safetensors").read_bytes()
        assert distance(model_of(out), self.meant) < ERRORS.get(dtype, EXACT)
        return out

    def export_gguf(self):
        kind = self.draw.choice(["f16", "q8_0"])
        self.elm("export", self.named(), "--gguf-type", kind, "loader=fp32", "--out", out := self.new("model.gguf"))
        assert distance(model_of(out), self.meant) < ERRORS[kind]

    def merge(self):
        own = self.draw.choice([self.run, self.run / "model"])
        weights = {own: 1, self.root / "base": 0}
        models = [{"model": str(path), "parameters": {"weight": weight}} for path, weight in weights.items()]
        (recipe := self.new("merge.yaml")).write_text(yaml.safe_dump({"merge_method": "linear", "models": models}))
        self.elm("merge", recipe, "--out", out := self.new("merged"))
        assert distance(model_of(out), self.meant) < EXACT

    def evaluate(self):
        ids = np.array([elm.build_tokenizer(self.file).encode(TEXT)[:48]])
        log_probs = log_softmax(np.asarray(self.meant(ids).logits, np.float64)[0, :-1], -1)
        settings = f"data.eval={self.root / 'text.txt'}", "eval.max_length=48", "loader=fp32"
        scores = json.loads(self.elm("eval", self.named(), *settings, "--json"))["perplexity"]
        assert scores["tokens"] == 47
        assert np.log(scores["perplexity"]) == pytest.approx(-log_probs[range(47), ids[0, 1:]].mean(), rel=EXACT)

    def generate(self):
        tokenizer = elm.build_tokenizer(self.file)
        ids = tokenizer.apply_chat_template([{"role": "user", "content": "Count"}], add_generation_prompt=True)
        ids, answer = list(ids["input_ids"]), []
        while len(answer) < 4 and answer[-1:] != [tokenizer.eos_token_id]:
            padded = np.pad(ids + answer, (0, 32 - len(ids + answer)))[None]
            answer.append(int(self.meant(padded).logits[0, len(ids + answer) - 1].argmax()))
        flags = "--prompt", "Count", "--temperature", 0, "--max-tokens", 4
        text = self.elm("generate", self.named(), "loader=fp32", *flags)
        assert text.strip("\n\ufffd") == tokenizer.decode(answer, skip_special_tokens=True).strip("\n\ufffd")


def _steps(config):
    return f"trainer.max_training_steps={config['trainer']['max_training_steps']}"


STEPS = [getattr(Chain, name) for name in ("extend", "train_on", "export_plain", "export_packed", "export_gguf")]
STEPS += [Chain.merge, Chain.evaluate, Chain.generate]


def cases():
    for seed in range(4):
        for kind in KINDS:
            tier = () if (kind, seed) == ("qlora", 0) else pytest.mark.slow if seed == 0 else pytest.mark.exhaustive
            yield pytest.param(kind, seed, marks=tier)


@pytest.mark.parametrize(("kind", "seed"), list(cases()))
def test_each_step_gets_the_model_that_the_user_meant(kind, seed, tmp_path, capsys):
    write_chats(tmp_path / "chats.jsonl")
    (tmp_path / "text.txt").write_text(TEXT)
    chain = Chain(tmp_path, random.Random(f"{kind} {seed}"), capsys)
    chain.finish(chain.train(kind, write_llama(tmp_path / "base")))
    for step in chain.draw.sample([*STEPS, Chain.train_on], len(STEPS) + 1):
        step(chain)
    assert [file.read_text() for file in chain.mine] == ["mine"] * len(chain.mine)
