"""`elm merge` beside mergekit on SmolLM2-135M and its Instruct version, as whole processes."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.harness import Case, Figures

MERGEKIT = Path(os.environ.get("MERGEKIT", ".venv-mergekit"), "bin", "mergekit-yaml")
RECIPES = {
    "linear": """
models:
  - {{model: {base}, parameters: {{weight: 0.4}}}}
  - {{model: {tuned}, parameters: {{weight: 0.6}}}}
""",
    "ties": """
base_model: {base}
models:
  - {{model: {tuned}, parameters: {{weight: 0.8, density: 0.5}}}}
""",
    "della_linear": """
base_model: {base}
models:
  - {{model: {tuned}, parameters: {{weight: 0.8, density: 0.5, epsilon: 0.1}}}}
""",
}


def with_elm(method: str) -> Figures:
    return _measure(method, [sys.executable, "-m", "elm", "merge", "merge.yaml", "--out", "out"])


def with_mergekit(method: str) -> Figures:
    if not MERGEKIT.exists():
        raise SystemExit(f"{MERGEKIT} is missing. Run `make .venv-mergekit/.installed`.")
    return _measure(method, [str(MERGEKIT.absolute()), "merge.yaml", "out", "--no-write-model-card"])


def _measure(method: str, command: list[str]) -> Figures:
    from huggingface_hub import snapshot_download

    # Folders, so that neither side waits for the hub.
    base, tuned = (
        snapshot_download(f"HuggingFaceTB/SmolLM2-135M{suffix}", allow_patterns=["*.json", "model.safetensors"])
        for suffix in ("", "-Instruct")
    )
    with tempfile.TemporaryDirectory() as folder:
        recipe = f"merge_method: {method}\ndtype: bfloat16{RECIPES[method].format(base=base, tuned=tuned)}"
        Path(folder, "merge.yaml").write_text(recipe)
        started = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command, cwd=folder).pid, 0)
        seconds = time.perf_counter() - started
    if status:
        raise SystemExit(f"{command[0]} failed.")
    return {
        "rate": 60 / seconds,
        "seconds": seconds,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak_gb": usage.ru_maxrss * 1024 / 1e9,
    }


CASES = {
    method: Case("merges a minute", partial(with_elm, method), {"mergekit": partial(with_mergekit, method)})
    for method in RECIPES
}
