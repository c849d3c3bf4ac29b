"""`metrics.jsonl` as one curve for each metric."""

import json
import math
from pathlib import Path

from elm.report.chart import Point


def read_curves(directory: Path) -> dict[str, list[Point]]:
    path = directory / "metrics.jsonl"
    curves: dict[str, list[Point]] = {}
    # What follows the last newline is empty, or a line that a killed run did not finish.
    for line in path.read_bytes().split(b"\n")[:-1] if path.exists() else []:
        row = json.loads(line)
        for name, value in row.items():
            if name != "step" and isinstance(value, int | float) and math.isfinite(value):
                curves.setdefault(name, []).append((row["step"], value))
    return curves
