"""The end of a sweep: its table on stdout, `sweep.json` and the report."""

import json
import math
from pathlib import Path
from typing import Any

from elm.cli.sweep.job import Record
from elm.console import notice
from elm.files import write_text


def publish(records: list[Record], root: Path) -> None:
    from elm.report import write_sweep_report

    ranked = sorted(records, key=lambda record: record.score.cost if record.score else math.inf)
    write_text(root / "sweep.json", json.dumps([_entry(record) for record in ranked], indent=2) + "\n")
    notice(f"The sweep's report is {write_sweep_report(root)}")
    for record in ranked:
        if record.error:
            notice(f"Job {record.name} failed: {record.error}")
    print(_table(ranked))
    if (best := ranked[0].score) and best.metric:
        print(f"\nBest model: {best.model}" if best.model else f"\nBest job: {root / ranked[0].name}")


def _entry(record: Record) -> dict[str, Any]:
    score = record.score
    return {
        "folder": record.name,
        "settings": _settings(record),
        "metric": score.metric if score and score.metric else None,
        "value": score.value if score and score.metric else None,
        "model": score and score.model,
        "error": record.error,
        "seconds": round(record.seconds, 1),
    }


def _settings(record: Record) -> dict[str, str]:
    return dict(line.lstrip("+").partition("=")[::2] for line in record.overrides)


def _table(ranked: list[Record]) -> str:
    """Plain columns that are never wrapped or cut, so that a folder's name can be copied."""
    keys = list(dict.fromkeys(key for record in ranked for key in _settings(record)))
    metrics = list(dict.fromkeys(record.score.metric for record in ranked if record.score and record.score.metric))
    rows = [["rank", *metrics, *keys, "folder"]]
    for rank, record in enumerate(ranked, 1):
        score = record.score
        values = [f"{score.value:.4f}" if score and score.metric == metric else "-" for metric in metrics]
        settings = [_settings(record).get(key, "-") for key in keys]
        rows.append([str(rank) if score else "failed", *values, *settings, record.name])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
