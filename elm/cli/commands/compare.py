"""Show runs, sweeps, evaluations or pipelines side by side.

It prints the settings that differ, and the metrics. A sweep stands for its jobs. Where two evaluations hold the same
rows, each difference gets a paired 95% confidence interval.

examples:
  elm compare runs/sft runs/sft-rank-64
  elm compare before.json after.json --json
"""

import json
from argparse import ArgumentParser, Namespace
from typing import Any

from elm.console import columns
from elm.files import expand_home


def add_arguments(parser: ArgumentParser) -> None:
    meaning = "the folder of a run, a sweep, an evaluation or a pipeline, or a file of `elm eval --out`"
    parser.add_argument("paths", nargs="+", type=expand_home, metavar="PATH", help=meaning)
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: Namespace) -> None:
    from elm.evaluate.side_by_side import differing_settings, paired_differences, read_entries

    entries = [entry for path in arguments.paths for entry in read_entries(path)]
    names = dict.fromkeys(name for entry in entries for name in entry.metrics)
    metrics: dict[str, Any] = {name: [entry.metrics.get(name) for entry in entries] for name in names}
    differences = [
        {"metric": name, "entry": index, "against": other, "difference": metrics[name][index] - metrics[name][other]}
        | interval._asdict()
        for name, index, other, interval in paired_differences(entries)
        if entries[index].metrics.get(name) is not None and entries[other].metrics.get(name) is not None
    ]
    comparison = {
        "entries": [{"name": entry.name, "kind": entry.kind, "note": entry.note} for entry in entries],
        "settings": differing_settings(entries),
        "metrics": metrics,
        "differences": differences,
    }
    print(json.dumps(comparison, indent=2, default=str) if arguments.json else _as_tables(**comparison))


def _as_tables(entries: Any, settings: Any, metrics: Any, differences: Any) -> str:
    from elm.evaluate.tables import figure, one_line
    from elm.report.charts import number
    from elm.report.samples import as_text

    def cells(values: list[Any], *, rounds: bool) -> list[str]:
        shown = (number(value, 5) if rounds and isinstance(value, float) else value for value in values)
        return ["-" if value is None else one_line(as_text(value)) for value in shown]

    labels = [f"#{index + 1}" for index in range(len(entries))]
    rows = [[label, one["kind"], one["name"], one["note"] or ""] for label, one in zip(labels, entries, strict=True)]
    parts = [columns(rows)]
    if settings:
        rows = [[key, *cells(values, rounds=False)] for key, values in settings.items()]
        parts.append(columns([["setting", *labels], *rows]))
    rows = [[name, *cells(values, rounds=True)] for name, values in metrics.items()]
    parts.append(columns([["metric", *labels], *rows], 1))
    rows = []
    for one in differences:
        pair = f"{labels[one['entry']]} - {labels[one['against']]}"
        difference, low, high = (figure(one[key], "+") for key in ("difference", "low", "high"))
        remark = "includes 0" if one["low"] <= 0 <= one["high"] else ""
        rows.append([one["metric"], pair, difference, f"{low} to {high}", remark])
    if rows:
        parts.append(columns([["metric", "on the same rows", "difference", "95% interval", ""], *rows], 2))
    return "\n\n".join(parts)
