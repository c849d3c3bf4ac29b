"""A tiny pipeline, in a project folder of its own."""

import json
import shutil
from pathlib import Path

import yaml

from tests.checkpoints import write_chats

REWARD = """from scoring import vowels


def reward(completions, **_):
    return [vowels(str(completion)) for completion in completions]
"""
SCORING = "def vowels(text):\n    return sum(map(ord, text)) % 97 / 97\n"
TRAINER = {"max_length": 128, "total_batch_size": 2, "max_training_steps": 3, "learning_rate": 3e-3, "save_steps": 1}
REWARDS = [{"function": "reward.py:reward"}]
SAMPLING = {"temperature": 1.0, "n": 3, "max_tokens": 6}
FILTER = {"rewards": REWARDS, "keep_truncated": True}


def model_of(stage):
    return {"name_or_path": f"${{stage:{stage}}}"}


STAGES = {
    "drafts": {"run": "generate", "generate": {"input": "questions.jsonl", **SAMPLING}},
    "kept": {"run": "filter", "filter": {"input": "${stage:drafts}", "keep": "pairs", **FILTER}},
    "sft": {"run": "train", "data": {"train": "chats.jsonl"}, "trainer": {"lora": {"rank": 4}}},
    "dpo": {
        "run": "train",
        "model": model_of("sft"),
        "data": {"train": "${stage:kept}"},
        "trainer": {"trainer_type": "dpo", "learning_rate": 1e-4},
    },
    "soup": {
        "run": "merge",
        "merge": {
            "merge_method": "linear",
            "models": [{"model": f"${{stage:{name}}}", "parameters": {"weight": 1}} for name in ("sft", "dpo")],
        },
    },
    "small": {"run": "export", "model": model_of("soup"), "quantization": {"dtype": "int8", "block_size": 16}},
    "gate": {
        "run": "eval",
        "model": model_of("small"),
        "data": {"eval": "chats.jsonl"},
        "eval": {"baseline": "${model.name_or_path}", "require": {"perplexity.perplexity": "< baseline"}},
    },
}


def write_project(folder, llama, stages=STAGES):
    folder.mkdir(exist_ok=True)
    shutil.copytree(llama, folder / "base")
    write_chats(folder / "chats.jsonl")
    rows = [{"prompt": f"Say {word}."} for word in ("one", "two", "three", "four", "five", "six")]
    (folder / "questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "reward.py").write_text(REWARD)
    (folder / "scoring.py").write_text(SCORING)
    write_pipeline(folder / "p.yaml", stages)
    return folder


def write_pipeline(file, stages, **sections):
    top = {"model": {"name_or_path": "base"}, "loader": {"dtype": "fp32"}, "trainer": TRAINER}
    Path(file).write_text(yaml.safe_dump(top | sections | {"stages": stages}, sort_keys=False))


def only(*names):
    return {name: STAGES[name] for name in names}


def statuses(entries=None):
    entries = entries or json.loads(Path("runs/p/pipeline.json").read_text())
    return {entry["name"]: entry["status"] for entry in entries}


def results_in(folder):
    """The bytes of the rows and the weights of each stage."""
    files = [*folder.glob("*/rows.jsonl"), *folder.glob("*/*.safetensors"), *folder.glob("*/model/*.safetensors")]
    return {
        file.relative_to(folder).as_posix(): file.read_bytes() for file in [*files, *folder.glob("*/samples.jsonl")]
    }
