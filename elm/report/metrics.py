"""Reading `metrics.jsonl`, as rows or as one curve for each metric."""

import json
import math
from pathlib import Path
from typing import Any

from elm.console import notice_once

Point = tuple[float, float]


def read_metrics(path: Path, last_step: float = math.inf) -> list[dict[str, Any]]:
    rows = []
    # What follows the last newline is empty, or a line that a killed run did not finish.
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1] if path.exists() else [], 1):
        try:
            if (row := json.loads(line))["step"] <= last_step:
                rows.append(row)
        except (ValueError, LookupError, TypeError):
            notice_once(f"Line {number} of {path} is damaged, and is left out.")
    return rows


def read_curves(directory: Path) -> dict[str, list[Point]]:
    curves: dict[str, list[Point]] = {}
    for row in read_metrics(directory / "metrics.jsonl"):
        for name, value in row.items():
            if name != "step" and isinstance(value, int | float) and math.isfinite(value):
                curves.setdefault(name, []).append((row["step"], value))
    return curves
