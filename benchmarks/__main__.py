"""`python -m benchmarks [SUITE or SUITE.CASE ...]` prints a table and saves it as JSON."""

import argparse
import json
import os
import platform
import re
from pathlib import Path

from benchmarks.harness import MODEL, cases_of, measure

SUITES = (
    "training",
    "post_training",
    "generation",
    "adapters",
    "decoding",
    "speculation",
    "merging",
    "planning",
    "pipelines",
    "compiling",
    "hybrid",
    "mixture",
    "vision",
    "interfaces",
    "embedding",
    "transcription",
    "tokenizing",
    "release",
)
# The cases of the README's table.
QUICK = (
    "decoding.int4_large",
    "speculation.editing",
    "generation.first_token_int4",
    "generation.http_bf16",
    "training.dense_bf16",
    "training.lora_large",
    "embedding.minilm_corpus",
    "embedding.minilm_query",
    "transcription.small",
)


def processor() -> str:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} x {name[1] if name else platform.machine()}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--quick", action="store_true", help="the main cases, in one round")
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--peers", default="", help="a regular expression for the names of the peers to run")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks.json"))
    arguments = parser.parse_args()
    rounds = arguments.rounds or (1 if arguments.quick else 3)
    arguments.out.parent.mkdir(parents=True, exist_ok=True)

    results = {}
    for wanted in arguments.names or (QUICK if arguments.quick else SUITES):
        suite, _, only = wanted.partition(".")
        for name in [only] if only else cases_of(suite):
            medians = results[f"{suite}.{name}"] = measure(suite, name, rounds, arguments.peers)
            print(f"{suite}.{name} ({cases_of(suite)[name].unit})")
            for who, figures in medians.items():
                ratio = "" if who == "elm" else f"  elm is {medians['elm']['rate'] / figures['rate']:.2f}x"
                print(f"  {who:24}", *(f"{key} {value:.4g} " for key, value in figures.items()), ratio, flush=True)
            record = {"model": MODEL, "processor": processor(), "rounds": rounds, "results": results}
            arguments.out.write_text(json.dumps(record, indent=2))


main()
