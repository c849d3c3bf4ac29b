"""Run contestants in turn, each in a fresh process, and report the medians of what they measure.

A suite is a module with `CASES`, a mapping from a name to a `Case`. A contestant is a function of that module, or a
`functools.partial` of one, that does the work and returns its figures. `rate`, the one that ratios are taken of, is
better when higher. Contestants import their libraries themselves, so that no process holds the other side's.
"""

import importlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from benchmarks.ceilings import measure_ceilings

Figures = dict[str, float]
MODEL = os.environ.get("ELM_BENCH_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


@dataclass(frozen=True)
class Case:
    unit: str
    elm: Callable[[], Figures]
    peers: Mapping[str, Callable[[], Figures]]
    prepare: Callable[[], object] | None = None
    """Makes files that the contestants need, in a process of its own that is not measured."""
    ceiling: str | None = None
    """What bounds it: `fp32`, `bf16` or `memory`. elm then reports its `work` for each unit of the rate."""
    model: str = MODEL


def training_dtype() -> str:
    """TRL trains in bf16 by default. Without bf16 units PyTorch only emulates it, which would be no fair peer."""
    has_units = "avx512_bf16" in Path("/proc/cpuinfo").read_text() and os.environ.get("ELM_KERNELS") != "avx2"
    return "bf16" if has_units else "fp32"


def shared_file(name: str) -> Path:
    path = Path(os.environ.get("ELM_SHARED", "../shared"), name)
    if not path.exists():
        raise SystemExit(f"{path} is missing. Set ELM_SHARED to the folder of shared data.")
    return path


def measure(suite: str, name: str, rounds: int, only_peers: str = "") -> dict[str, Figures]:
    """Medians for each contestant. They alternate, so that a drift in the machine's speed touches all alike."""
    case = cases_of(suite)[name]
    runs: dict[str, list[Figures]] = {"elm": []} | {who: [] for who in case.peers if re.search(only_peers, who)}
    if case.prepare:
        _run_apart(suite, name, "prepare")
    for _ in range(rounds):
        for who, results in runs.items():
            results.append(_run_apart(suite, name, who))
        if case.ceiling:
            last = runs["elm"][-1]
            last["share_of_ceiling"] = (
                last["rate"] * last.pop("work") / _run_apart(suite, name, "ceilings")[case.ceiling]
            )
    return {
        who: {figure: statistics.median(result[figure] for result in results) for figure in results[0]}
        for who, results in runs.items()
    }


def cases_of(suite: str) -> Mapping[str, Case]:
    return importlib.import_module(f"benchmarks.{suite}").CASES


def _run_apart(suite: str, name: str, who: str) -> Figures:
    with tempfile.NamedTemporaryFile("r") as result, tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, "-m", "benchmarks.harness", suite, name, who, result.name]
        model = MODEL if who == "prepare" else cases_of(suite)[name].model
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | {"ELM_BENCH_MODEL": model})
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            raise SystemExit(f"{who} failed in {suite}.{name}:\n{log.read()[-3000:]}")
        return {"peak_gb": usage.ru_maxrss * 1024 / 1e9, **json.load(result)}


def stand_for_elm() -> None:
    """Make this process like one of elm's commands."""
    # elm's users have no PyTorch, and transformers would import the peers'.
    sys.modules["torch"] = None  # type: ignore[assignment]
    from elm.process import own_process

    own_process()


def _contest(suite: str, name: str, who: str, result: str) -> None:
    case = cases_of(suite)[name]
    if who.startswith("elm"):
        stand_for_elm()
    contestant = {"elm": case.elm, "prepare": case.prepare, "ceilings": measure_ceilings, **case.peers}[who]
    figures = contestant()
    Path(result).write_text(json.dumps({} if who == "prepare" else figures))


if __name__ == "__main__":
    _contest(*sys.argv[1:])
