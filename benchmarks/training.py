"""Training beside TRL and a plain transformers loop. Steps that compile or warm up are left out."""

import json
import tempfile
import time
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness import LARGE, MODEL, Case, Figures, shared_file, training_dtype

ROWS, LENGTH, DENSE_STEPS = 4, 256, 5
LORA = {"rank": 16, "alpha": 32}


def elm_run(data: dict[str, Any], dtype: str, **trainer: Any) -> Figures:
    """Through the real trainer, with the rates that it logs. Peak memory includes the checkpoint and the export."""
    import elm

    with tempfile.TemporaryDirectory() as folder:
        trainer |= {"log_steps": 1, "save_directory": folder}
        config = {"model": {"name_or_path": MODEL}, "loader": {"dtype": dtype}, "data": data, "trainer": trainer}
        lines = (elm.build_trainer(config).train().directory / "metrics.jsonl").read_text().splitlines()
    return {"rate": float(np.median([json.loads(line)["tokens_per_second"] for line in lines[1:]]))}


def elm_gsm8k(lora: bool) -> Figures:
    data = {
        "train": str(shared_file("data/gsm8k_train.jsonl")),
        "columns": {"prompt": "question", "completion": "answer"},
    }
    return elm_run(data, training_dtype(), max_training_steps=3, lora=LORA if lora else None)


def peft_lora() -> Any:
    import peft

    return peft.LoraConfig(r=LORA["rank"], lora_alpha=LORA["alpha"], target_modules="all-linear")


def trl_gsm8k(lora: bool, steps: int = 5, **options: Any) -> Figures:
    import datasets
    import transformers
    import trl

    rows = [json.loads(line) for line in shared_file("data/gsm8k_train.jsonl").read_text().split("\n") if line]
    chats = [
        {
            "prompt": [{"role": "user", "content": row["question"]}],
            "completion": [{"role": "assistant", "content": row["answer"]}],
        }
        for row in rows
    ]
    marks = []

    class Clock(transformers.TrainerCallback):
        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if "loss" in logs:
                marks.append((logs["num_tokens"], time.perf_counter()))

    adapter = peft_lora() if lora else None
    options |= {"bf16": training_dtype() == "bf16"}
    with tempfile.TemporaryDirectory() as folder:
        config = trl.SFTConfig(folder, max_steps=steps, use_cpu=True, logging_steps=1, save_strategy="no", **options)
        data = datasets.Dataset.from_list(chats)
        trl.SFTTrainer(MODEL, config, train_dataset=data, peft_config=adapter, callbacks=[Clock()]).train()
    tokens, seconds = np.diff(marks, axis=0).T
    return {"rate": float(np.median(tokens / seconds))}


def elm_text(dtype: str, steps: int, rows: int, **trainer: Any) -> Figures:
    data = {"train": str(shared_file("data/wikitext2_test.txt"))}
    return elm_run(data, dtype, max_training_steps=steps, total_batch_size=rows, max_length=LENGTH, **trainer)


def elm_dense(dtype: str, steps: int = DENSE_STEPS) -> Figures:
    import jax

    from elm.builders.model import resolve_model
    from elm.load import load_config

    figures = elm_text(dtype, steps, ROWS)
    weights = jax.tree.leaves(resolve_model(load_config(MODEL)).abstract())
    return figures | {"work": 6 * sum(weight.size for weight in weights)}


def torch_dense(dtype: str, steps: int = DENSE_STEPS, rows: int = ROWS, lora: bool = False) -> Figures:
    import torch
    import transformers

    # A frozen base is held in the type that it computes in, which spares autocast a copy in each step.
    stored = torch.bfloat16 if lora and dtype == "bf16" else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=stored).train()
    if lora:
        import peft

        model = peft.get_peft_model(model, peft_lora())
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, weight_decay=0, fused=True)
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(
        shared_file("data/wikitext2_test.txt").read_text()
    ).input_ids
    marks = []
    for batch in torch.tensor(ids[: steps * rows * LENGTH]).view(steps, rows, LENGTH):
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == "bf16"):
            loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        marks.append(time.perf_counter())
    return {"rate": float(rows * LENGTH / np.median(np.diff(marks)))}


UNIT = "real tokens/s"
CASES = {
    "sft": Case(UNIT, partial(elm_gsm8k, False), {"TRL": partial(trl_gsm8k, False)}),
    "sft_packed": Case(
        UNIT, partial(elm_gsm8k, False), {"TRL, packing": partial(trl_gsm8k, False, steps=2, packing=True)}
    ),
    "lora": Case(UNIT, partial(elm_gsm8k, True), {"TRL": partial(trl_gsm8k, True)}),
    "dense_fp32": Case(
        UNIT, partial(elm_dense, "fp32"), {"transformers": partial(torch_dense, "fp32")}, ceiling="fp32"
    ),
    "dense_bf16": Case(
        UNIT, partial(elm_dense, "bf16"), {"transformers": partial(torch_dense, "bf16")}, ceiling="bf16"
    ),
    "lora_large": Case(
        UNIT,
        partial(elm_text, training_dtype(), 4, 2, lora=LORA),
        {"PEFT": partial(torch_dense, training_dtype(), 4, 2, lora=True)},
        model=LARGE,
    ),
}
