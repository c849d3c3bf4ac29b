"""Scoring a model: perplexity, each task's own metrics, and the tasks of lm-evaluation-harness."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from elm.outputs import file_output

if TYPE_CHECKING:
    from elm.data import Batches

Metrics = dict[str, float]
Results = dict[str, Metrics]
"""Each task's metrics. The first of them is the one that sweeps rank by."""


def with_row_counts(metrics: Metrics, batches: "Batches") -> Metrics:
    """Add the numbers of rows that were cut or dropped, if there are any."""
    counts = {"cut": batches.summary.cut, "dropped": batches.summary.dropped}
    return metrics | {name: count for name, count in counts.items() if count}


def save_results(results: Results, path: Path) -> None:
    with file_output(path) as draft:
        draft.write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
