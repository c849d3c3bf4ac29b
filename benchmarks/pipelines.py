"""Whole commands, from start to exit: answering a file beside transformers, and a pipeline beside its own steps."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from benchmarks.harness import MODEL, Case, Figures, shared_file, training_dtype

QUESTIONS, MAX_TOKENS, PEER_BATCH = 256, 128, 64
DATA = Path(__file__).parents[1] / "recipes/data"


def seconds_of(folder: str, *arguments: str, status: int = 0) -> float:
    start = time.perf_counter()
    if subprocess.run([sys.executable, "-m", "elm", *arguments], cwd=folder, check=False).returncode != status:
        raise SystemExit(f"elm {arguments[0]} did not exit with {status}.")
    return time.perf_counter() - start


def elm_answers() -> Figures:
    rows = str(shared_file("data/gsm8k_train.jsonl").absolute())
    generate = {"input": rows, "limit": QUESTIONS, "max_tokens": MAX_TOKENS, "temperature": 0}
    stage = {"run": "generate", "generate": generate, "data": {"columns": {"prompt": "question"}}}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "p.yaml").write_text(yaml.safe_dump({"model": {"name_or_path": MODEL}, "stages": {"a": stage}}))
        took = seconds_of(folder, "run", "p.yaml")
        tokens = json.loads(Path(folder, "runs/p/pipeline.json").read_text())[0]["metrics"]["tokens"]
    return {"rate": tokens / took, "seconds": took}


def torch_answers() -> Figures:
    """The questions are sorted by length, so that batches need little padding."""
    start = time.perf_counter()
    import torch
    import transformers

    lines = shared_file("data/gsm8k_train.jsonl").read_text().splitlines()[:QUESTIONS]
    questions = sorted((json.loads(line)["question"] for line in lines), key=len)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16}[training_dtype()]
    model, tokens = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype), 0
    for first in range(0, QUESTIONS, PEER_BATCH):
        chats = [[{"role": "user", "content": text}] for text in questions[first : first + PEER_BATCH]]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        answers = model.generate(**inputs, do_sample=False, max_new_tokens=MAX_TOKENS)[:, inputs.input_ids.shape[1] :]
        tokens += int(((answers != tokenizer.eos_token_id).cumprod(1).sum(1) + 1).clamp(max=MAX_TOKENS).sum())
    return {"rate": tokens / (took := time.perf_counter() - start), "seconds": took}


TRAINING = {
    "data": {"train": str(DATA / "events.jsonl")},
    "trainer": {"lora": {"rank": 16}, "total_batch_size": 1, "max_length": 256, "max_training_steps": 16},
}
GATE = {
    "data": {"eval": str(DATA / "events_held_out.jsonl")},
    "eval": {"baseline": MODEL, "require": {"perplexity.perplexity": "< baseline"}},
}


def as_pipeline() -> Figures:
    stages = {
        "sft": {"run": "train", **TRAINING},
        "small": {"run": "export", "model": {"name_or_path": "${stage:sft}"}, "quantization": "int8"},
        "gate": {"run": "eval", "model": {"name_or_path": "${stage:small}"}, **GATE},
    }
    with tempfile.TemporaryDirectory() as folder:
        text = yaml.safe_dump({"model": {"name_or_path": MODEL}, "stages": stages}, sort_keys=False)
        Path(folder, "p.yaml").write_text(text)
        typo = seconds_of(folder, "run", "p.yaml", "stages.gate.eval.limt=8", status=2)
        checks = seconds_of(folder, "plan", "p.yaml")
        took, rerun = (seconds_of(folder, "run", "p.yaml") for _ in range(2))
    return {"rate": 1 / took, "seconds": took, "typo_s": typo, "plan_s": checks, "rerun_s": rerun}


def by_hand() -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sft.yaml").write_text(yaml.safe_dump({"model": {"name_or_path": MODEL}, **TRAINING}))
        Path(folder, "gate.yaml").write_text(yaml.safe_dump({"model": {"name_or_path": "small"}, **GATE}))
        commands = "train sft.yaml", "export sft.yaml quantization=int8 --out small", "eval gate.yaml"
        took = sum(seconds_of(folder, *command.split()) for command in commands)
    return {"rate": 1 / took, "seconds": took}


CASES = {
    "answers": Case("output tokens/s", elm_answers, {"transformers": torch_answers}),
    "stages": Case("pipelines/s", as_pipeline, {"elm, by hand": by_hand}),
}
