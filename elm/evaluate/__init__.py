"""Scoring a model: perplexity, each task's own metrics, and the tasks of lm-evaluation-harness."""

import json
from pathlib import Path

from elm.errors import ConfigError
from elm.files import write_text

Metrics = dict[str, float]
Results = dict[str, Metrics]
"""Each task's metrics. The first of them is the one that sweeps rank by."""


def require_new_file(path: Path) -> None:
    if path.exists() or not path.parent.is_dir():
        raise ConfigError(f"{path} must be a new file in a folder that exists.")


def save_results(results: Results, path: Path) -> None:
    write_text(path, json.dumps(results, indent=2) + "\n")
