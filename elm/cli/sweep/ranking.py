"""The end of a sweep: its table on stdout, `sweep.json` and the report."""

import json
from pathlib import Path
from typing import Any

from elm.cli.sweep.job import Record
from elm.config.runs import SWEEP_FILE
from elm.console import notice
from elm.files import write_text


def publish(records: list[Record], root: Path) -> None:
    from elm.report import write_sweep_report

    ranked = _ranked(records)
    write_text(root / SWEEP_FILE, json.dumps([_entry(record) for record in ranked], indent=2) + "\n")
    notice(f"The sweep's report is {write_sweep_report(root)}")
    for record in ranked:
        if record.error:
            notice(f"Job {record.name} failed: {record.error}")
    print(_table(ranked))
    if (best := winner(records)) and best.score:
        print(f"\nBest model: {best.score.model}" if best.score.model else f"\nBest job: {root / best.name}")
    elif len(metrics := _metrics(records)) > 1:
        notice(
            f"No job is the best, since {' and '.join(metrics)} do not compare. trainer.keep_best names one for all."
        )


def winner(records: list[Record]) -> Record | None:
    """None unless the jobs that finished were all scored by one metric."""
    return _ranked(records)[0] if len(_metrics(records)) == 1 else None


def _metrics(records: list[Record]) -> list[str]:
    return sorted({record.score.metric for record in records if record.score and record.score.metric})


def _ranked(records: list[Record]) -> list[Record]:
    """Best first, metric by metric, and then those that failed."""

    def place(record: Record) -> tuple[Any, ...]:
        return (0, score.metric, score.cost, -score.tiebreak) if (score := record.score) else (1,)

    return sorted(records, key=place)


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
    metrics = _metrics(ranked)
    rows = [["rank", *metrics, *keys, "folder"]]
    for rank, record in enumerate(ranked, 1):
        score = record.score
        values = [f"{score.value:.4f}" if score and score.metric == metric else "-" for metric in metrics]
        settings = [_settings(record).get(key, "-") for key in keys]
        rows.append([str(rank) if score else "failed", *values, *settings, record.name])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
