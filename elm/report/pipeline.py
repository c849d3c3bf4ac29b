"""The report of a pipeline. It reads only small files and the start of large ones, since every rerun writes it."""

import json
import os
from itertools import islice
from pathlib import Path
from typing import Any

from elm.config.schema.eval import RECORD_KEYS
from elm.provenance import PIPELINE_FILE
from elm.report.charts import Chart, Series, chart
from elm.report.page import write_page
from elm.report.runs import read_curves, read_samples
from elm.report.samples import as_text, shortened

_ROWS_SHOWN = 3
_CURVES = ("loss", "reward", "accuracy")
_FIRST_COLUMNS = ("prompt", "completion", "chosen", "rejected", "reward")
_HIDDEN_COLUMNS = ("prompt_index", "completion_tokens", "completion_logprobs")
_COLUMNS_SHOWN = 8


def write_pipeline_report(folder: Path) -> Path:
    """Write `report.html` from the folder's `pipeline.json`, and from the files of the stages that it lists."""
    stages = [_read_stage(folder, entry) for entry in json.loads((folder / PIPELINE_FILE).read_bytes())]
    statuses = [stage["status"] for stage in stages]
    verdicts = [verdict["passed"] for stage in stages for verdict in stage["evaluation"].get("gate", ())]
    others = [f"{statuses.count(status)} {status}" for status in ("cached", "failed", "skipped") if status in statuses]
    finished = statuses.count("done") + statuses.count("cached")
    figures = [
        ("Stages finished", f"{finished} of {len(stages)}", ", ".join(others)),
        ("Time", _duration(sum(stage.get("seconds") or 0 for stage in stages)), "of all stages, when they ran"),
    ]
    if verdicts:
        note = f"{sum(verdicts)} of {len(verdicts)} conditions met"
        passed = "Passed" if all(stage["evaluation"] for stage in stages if stage["run"] == "eval") else "Passed so far"
        figures.append(("Gate", passed if all(verdicts) else "Failed", note))
    return write_page(
        folder / "report.html",
        "pipeline.html.jinja",
        title=folder.resolve().name,
        subtitle=" → ".join(stage["name"] for stage in stages),
        figures=figures,
        stages=stages,
        charts=[found for stage in stages for found in stage["charts"]],
        confusion=None,
        samples=None,
        config=None,
    )


def _read_stage(root: Path, entry: dict[str, Any]) -> dict[str, Any]:
    folder, kind = root / (entry.get("folder") or entry["name"]), entry.get("run")
    # A stage that did not run may have the files of an earlier config. One that failed its gate has its scores.
    is_current, is_whole = entry["status"] != "skipped", entry["status"] in ("done", "cached")
    output = entry.get("output")
    has_report = is_whole and kind == "train" and (folder / "report.html").is_file()
    evaluation = _evaluation(folder / "eval.json") if is_current and kind == "eval" else {}
    has_failed_gate = not all(verdict["passed"] for verdict in evaluation.get("gate", ()))
    return {"run": None, "metrics": None, "reason": None, "inputs": (), "error": None, **entry} | {
        "time": _duration(entry["seconds"]) if entry.get("seconds") else "",
        "output": output
        and (os.path.relpath(output, root) if Path(output).is_relative_to(root.absolute()) else output),
        "report": os.path.relpath(folder / "report.html", root) if has_report else None,
        "charts": _charts(entry["name"], folder) if is_current and kind == "train" else [],
        "samples": shortened(read_samples(folder)) if is_whole and kind == "train" else [],
        "rows": _first_rows(folder / "rows.jsonl") if is_whole and kind in ("generate", "filter") else [],
        "evaluation": evaluation if is_whole or has_failed_gate else {},
    }


def _charts(name: str, folder: Path) -> list[Chart]:
    curves = read_curves(folder)
    pairs = {
        metric: [Series("training", curves.get(metric, [])), Series("evaluation", curves.get(f"eval_{metric}", []), 1)]
        for metric in _CURVES
    }
    return list(filter(None, (chart(f"{name}: {metric}", pair) for metric, pair in pairs.items())))


def _first_rows(path: Path) -> list[dict[str, str]]:
    if not path.is_file():
        return []
    with path.open("rb") as file:
        rows = [json.loads(line) for line in islice(file, _ROWS_SHOWN)]
    shown = []
    for row in rows:
        names = (name for name in dict.fromkeys([*_FIRST_COLUMNS, *row]) if name in row and name not in _HIDDEN_COLUMNS)
        shown.append({name: shortened(as_text(row[name])) for name in islice(names, _COLUMNS_SHOWN)})
    return shown


def _evaluation(path: Path) -> dict[str, Any]:
    """Return `eval.json`, with a line for each metric and the names of its two models."""
    if not path.is_file():
        return {}
    record = json.loads(path.read_bytes())
    lines = []
    for task in (task for task in record if task not in RECORD_KEYS):
        for metric, value in record[task].items():
            key, other = f"{task}.{metric}", record.get("baseline", {}).get(task, {}).get(metric)
            difference = None if None in (value, other) else value - other
            line = {"metric": key, "value": value, "baseline": other, "difference": difference}
            lines.append(line | {"interval": record.get("intervals", {}).get(key)})
    baseline = record.get("settings", {}).get("eval", {}).get("baseline")
    name = baseline["name_or_path"] if isinstance(baseline, dict) else baseline
    return {"gate": (), "highlights": {}} | record | {"lines": lines, "baseline": name}


def _duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"
