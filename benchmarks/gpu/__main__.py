"""`python -m benchmarks.gpu [PART ...]` runs parts of under eight minutes, and saves each one's figures and logs.

A failure or a kernel's fallback makes the exit status 1, once the other parts have run.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks.gpu.cases import PARTS, TINY

PART_SECONDS = 470
XLA_FORMS = "XLA|blockwise|plain|tiled"
# At tiny sizes, these would only repeat other parts.
_REPEATS = "decode_1", "decode_256", "decode_32k", "decode_formats"
_SHOWN = "rate", "mfu", "bandwidth_share", "step_ms", "prefill_rate", "of_pytorch", "of_bf16", "peak_gb", "seconds"
Result = dict[str, Any]


def run_module(arguments: list[str], log: Path, deadline: float) -> Result:
    """Run a Python module on one card and offline. Show all that it printed, and return its `failures`."""
    variables = {"CUDA_VISIBLE_DEVICES": "0", **os.environ, "HF_HUB_OFFLINE": "1"}
    command, began = [sys.executable, "-u", "-m", *arguments], time.monotonic()
    with log.open("w") as file:
        try:
            status = subprocess.run(
                command, stdout=file, stderr=file, env=variables, timeout=deadline - began
            ).returncode
            failures = [f"It ended with status {status}."] if status else []
        except subprocess.TimeoutExpired:
            failures = [f"The part's {PART_SECONDS} seconds ran out."]
    print(printed := log.read_text(), end="", flush=True)
    failures += re.findall(".*failed its self-check.*", printed)
    return {"seconds": time.monotonic() - began, "failures": failures}


def fallbacks(kernels: list[str], wanted: tuple[str, ...]) -> list[str]:
    missing = [pattern for pattern in wanted if not any(re.search(pattern, name) for name in kernels)]
    slow = [name for name in kernels if re.search(XLA_FORMS, name)]
    return [f"No kernel for `{pattern}` ran." for pattern in missing] + [f"It fell back to {name}." for name in slow]


def compare(results: dict[str, Result]) -> None:
    """Add the ratios. The peer does the first case's work, so its shares of the peaks follow from the rates."""
    timed = {name: result for name, result in results.items() if "rate" in result}
    for name, result in timed.items():
        if name != "PyTorch" and "PyTorch" in timed:
            result["of_pytorch"] = result["rate"] / timed["PyTorch"]["rate"]
        if name != "bf16" and "bf16" in timed:
            result["of_bf16"] = result["rate"] / timed["bf16"]["rate"]
            for share in {"mfu", "bandwidth_share"} & timed["bf16"].keys() - result.keys():
                result[share] = result["of_bf16"] * timed["bf16"][share]


def run_part(name: str, options: argparse.Namespace) -> dict[str, Result]:
    deadline, results = time.monotonic() + PART_SECONDS, {}

    def save(case: str, result: Result) -> None:
        results[case] = result
        compare(results)
        (options.out / f"{name}.json").write_text(json.dumps(results, indent=2))

    if name == "checks":
        save("kernels", run_module(["benchmarks.gpu_checks"], options.out / "checks.log", deadline))
        return results
    part = PARTS[name]
    has_peer = not (part.peer_needs is None or options.no_peer or options.plan)
    if missing := has_peer and [module for module in part.peer_needs if not find_spec(module)]:
        print(f"{name} has no peer, since {missing[0]} is not installed.")
    for case in (*part.cases, *["PyTorch"] * (has_peer and not missing)):
        print(f"== {name}, {case}", flush=True)
        with tempfile.NamedTemporaryFile("r") as figures:
            arguments = ["benchmarks.gpu.contestant", name, case, figures.name, options.plan, *options.set]
            result = run_module(arguments, options.out / f"{name}.{case}.log", deadline)
            result |= json.loads(figures.read() or "{}")
        if result.get("has_kernels"):
            result["failures"] += fallbacks(result["kernels"], part.cases[case].kernels)
        save(case, result)
    return results


def summary(part: str, results: dict[str, Result]) -> str:
    lines = []
    for case, result in results.items():
        figures = (f"{key} {result[key]:,.{0 if result[key] >= 100 else 2}f}" for key in _SHOWN if key in result)
        lines += [f"{part:15} {case:8} {'  '.join(figures)}", *(f"  FAILED: {cause}" for cause in result["failures"])]
    return "\n".join(lines)


def main() -> None:
    names = ["checks", *PARTS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"by default all: {', '.join(names)}")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks-gpu"))
    parser.add_argument("--no-peer", action="store_true", help="leave PyTorch out")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="override elm's config")
    parser.add_argument("--plan", default="", metavar="CARD", help="only compile elm's cases, for a card such as H100")
    options = parser.parse_args()
    if options.plan:
        names.remove("checks")
    if unknown := [name for name in options.parts if name not in names]:
        parser.error(f"{unknown[0]} is not one of {', '.join(names)}.")
    options.out.mkdir(parents=True, exist_ok=True)
    done = {}
    for name in options.parts or [name for name in names if not (TINY and name in _REPEATS)]:
        done[name] = run_part(name, options)
        print(summary(name, done[name]), flush=True)
    if len(done) > 1:
        print("== All parts", *(summary(*item) for item in done.items()), sep="\n")
    sys.exit(any(result["failures"] for results in done.values() for result in results.values()))


if __name__ == "__main__":
    main()
