"""`elm plan` beside the peak memory of the run that it plans. A ratio of 1 is a perfect plan."""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial

from benchmarks.harness import MODEL, Case, Figures, shared_file


def command(name: str, folder: str, overrides: tuple[str, ...]) -> list[str]:
    data = f"data.train={shared_file('data/gsm8k_train.jsonl')}", "data.columns={prompt: question, completion: answer}"
    short = "trainer.max_training_steps=2", f"trainer.save_directory={folder}"
    return [sys.executable, "-m", "elm", name, MODEL, *data, *short, *overrides]


def planned(*overrides: str) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        plan = subprocess.run([*command("plan", folder, overrides), "--json"], stdout=subprocess.PIPE, check=True)
    return {"rate": json.loads(plan.stdout)["bytes_per_device"] / 1e9}


def measured(*overrides: str) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        _, status, usage = os.wait4(subprocess.Popen(command("train", folder, overrides)).pid, 0)
    if status:
        raise SystemExit("The run failed.")
    return {"rate": usage.ru_maxrss * 1024 / 1e9}


RUNS = {
    "full": ("trainer.total_batch_size=2",),
    "lora": ("trainer.total_batch_size=2", "trainer=lora"),
    "lion_fp32": ("trainer={total_batch_size: 2, max_length: 512, optimizer: lion}", "loader=fp32"),
}
CASES = {name: Case("GB", partial(planned, *run), {"measured": partial(measured, *run)}) for name, run in RUNS.items()}
