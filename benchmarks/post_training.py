"""DPO and GRPO beside TRL, on the same rows with the same settings. The first step, which compiles, is left out."""

import json
import tempfile
import time
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness import MODEL, Case, Figures, shared_file, training_dtype

STEPS, PAIRS, ANSWERS = 3, 4, 8
DPO = {"beta": 0.1, "max_length": 256, "learning_rate": 1e-6}
GRPO = {"beta": 0.0, "num_generations": ANSWERS, "max_completion_length": 64, "learning_rate": 1e-6}
ROLES = {"system": "system", "human": "user", "gpt": "assistant"}


def preferences() -> list[dict[str, Any]]:
    """The first pairs whose prompts leave room for a reply, so that neither side drops a row."""
    rows = []
    for row in json.loads(shared_file("data/preferences.json").read_text()):
        sides = {"prompt": row["conversations"], "chosen": [row["chosen"]], "rejected": [row["rejected"]]}
        if sum(len(turn["value"]) for turn in sides["prompt"]) < 400:
            rows.append(
                {
                    name: [{"role": ROLES[t["from"]], "content": t["value"]} for t in turns]
                    for name, turns in sides.items()
                }
            )
    return rows[: STEPS * PAIRS]


def questions() -> list[dict[str, Any]]:
    lines = shared_file("data/gsm8k_train.jsonl").read_text().split("\n")[:STEPS]
    return [{"prompt": [{"role": "user", "content": json.loads(line)["question"]}]} for line in lines]


def variety(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [len(set(ids)) / len(ids) for ids in completion_ids]


def elm_run(kind: str) -> Figures:
    """Each step's end is stamped as the trainer logs it."""
    from unittest.mock import patch

    import elm

    if kind == "dpo":
        rows, trainer = preferences(), DPO | {"total_batch_size": PAIRS}
    else:
        rewards = [{"function": "benchmarks.post_training:variety"}]
        rows, trainer = questions(), GRPO | {"total_batch_size": ANSWERS, "max_length": 512, "rewards": rewards}
    marks: list[float] = []
    clock = patch("elm.train.monitor.Monitor.show", lambda *_: marks.append(time.perf_counter()))
    with tempfile.TemporaryDirectory() as folder, clock:
        trainer |= {"trainer_type": kind, "shuffle_train_dataset": False, "save_directory": folder}
        config = {"model": {"name_or_path": MODEL}, "loader": {"dtype": training_dtype()}, "trainer": trainer}
        elm.build_trainer(config, train_dataset=rows).train()
    return {"rate": 60 / float(np.diff(marks).mean())}


def trl_run(kind: str) -> Figures:
    import datasets
    import torch
    import transformers
    import trl

    marks = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            marks.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        # Neither side recomputes.
        shared = {"max_steps": STEPS, "use_cpu": True, "save_strategy": "no", "gradient_checkpointing": False}
        shared |= {"bf16": training_dtype() == "bf16"}
        if kind == "dpo":
            config = trl.DPOConfig(folder, per_device_train_batch_size=PAIRS, **DPO, **shared)
            rows, make = preferences(), partial(trl.DPOTrainer, args=config)
        else:
            config = trl.GRPOConfig(
                folder, per_device_train_batch_size=ANSWERS, shuffle_dataset=False, **GRPO, **shared
            )
            rows, make = questions(), partial(trl.GRPOTrainer, args=config, reward_funcs=variety)
        trainer = make(MODEL, train_dataset=datasets.Dataset.from_list(rows), callbacks=[Clock()])
        if kind == "dpo":
            trainer._get_train_sampler = torch.utils.data.SequentialSampler
        trainer.train()
    return {"rate": 60 / float(np.diff(marks).mean())}


def _compile(kind: str) -> None:
    """Fill the cache of compiled programs, since a later step may meet a new shape."""
    elm_run(kind)


CASES = {
    kind: Case("steps/min", partial(elm_run, kind), {"TRL": partial(trl_run, kind)}, partial(_compile, kind))
    for kind in ("dpo", "grpo")
}
