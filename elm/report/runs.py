"""The reports of a run and of a sweep, made from `metrics.jsonl` and the other files in their folders."""

import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

import yaml

from elm.console import notice_once
from elm.report.charts import Chart, Point, Series, chart, number
from elm.report.page import setting, write_page

_TITLES = {
    "loss": "Loss",
    "eval_loss": "Evaluation loss",
    "tokens_per_second": "Tokens a second",
    "mfu": "Model FLOPs utilization",
    "tflops_per_device": "TFLOP/s on each device",
    "learning_rate": "Learning rate",
    "grad_norm": "Gradient norm",
}
# As many as the page has colours.
_JOBS_DRAWN = 8


def read_metrics(path: Path, last_step: float = math.inf) -> list[dict[str, Any]]:
    rows = []
    # What follows the last newline is empty, or a line that a killed run did not finish.
    for index, line in enumerate(path.read_bytes().split(b"\n")[:-1] if path.exists() else [], 1):
        try:
            if (row := json.loads(line))["step"] <= last_step:
                rows.append(row)
        except (ValueError, LookupError, TypeError):
            notice_once(f"Line {index} of {path} is damaged, and is left out.")
    return rows


def latest_metrics(lines: list[dict[str, Any]]) -> dict[str, Any]:
    """Return each metric's last value. Those of step 0 are from before training, and do not count."""
    return {name: value for line in lines if line["step"] for name, value in line.items()}


def read_curves(directory: Path) -> dict[str, list[Point]]:
    curves: dict[str, list[Point]] = {}
    for row in read_metrics(directory / "metrics.jsonl"):
        for name, value in row.items():
            if name != "step" and isinstance(value, int | float) and math.isfinite(value):
                curves.setdefault(name, []).append((row["step"], value))
    return curves


def write_run_report(
    directory: Path, kept_step: int | None = None, labels: Sequence[str] = (), confusion: list[list[int]] | None = None
) -> Path:
    """Write `report.html` from the folder's `config.yaml`, `metrics.jsonl` and, if it is there, `samples.json`."""
    config_text = (directory / "config.yaml").read_text(encoding="utf-8")
    config, curves = yaml.safe_load(config_text), read_curves(directory)
    if (directory / "sweep.json").exists():
        # The report of a sweep in the same folder moves to its other name.
        write_sweep_report(directory)
    trainer = config.get("trainer", {})
    method = [config["model"]["name_or_path"], trainer.get("trainer_type"), trainer.get("lora") and "LoRA"]
    return write_page(
        directory / "report.html",
        "run.html.jinja",
        title=directory.resolve().name,
        subtitle=" · ".join(filter(None, method)),
        figures=_run_figures(curves) + _best_figure(curves, trainer.get("keep_best"), kept_step),
        confusion=confusion and _confusion(labels, confusion),
        charts=_run_charts(curves),
        samples=read_samples(directory),
        config=config_text,
    )


def write_sweep_report(directory: Path) -> Path:
    """Write the report from `sweep.json`, whose jobs are ranked, and from the jobs' folders."""
    jobs = json.loads((directory / "sweep.json").read_bytes())
    for job in jobs:
        job["curves"] = read_curves(_run_of_job(directory / job["folder"]))
        job["speed"] = _speed(job["curves"])
        job["has_report"] = (directory / job["folder"] / "report.html").exists()
    finished = [job for job in jobs if job["error"] is None]
    figures = [("Jobs finished", f"{len(finished)} of {len(jobs)}", "")]
    best, model = _run_of_job(directory / jobs[0]["folder"]), jobs[0]["metric"] and jobs[0]["model"]
    if finished and jobs[0]["metric"]:
        figures.append((f"Best {jobs[0]['metric']}", number(jobs[0]["value"]), ""))
        for key, value in jobs[0]["settings"].items():
            figures.append((f"Best {key.rpartition('.')[2]}", setting(value), ""))
    drawn = list(enumerate(finished[:_JOBS_DRAWN]))
    charts = [
        chart(title, [Series(f"#{rank + 1}", job["curves"].get(name, []), rank) for rank, job in drawn])
        for name, title in _TITLES.items()
        if name not in ("grad_norm", "tflops_per_device")
    ]
    # A single run or pipeline may share the folder, and keeps its report.
    is_shared = any((directory / file).exists() for file in ("config.yaml", "pipeline.json"))
    return write_page(
        directory / ("sweep.html" if is_shared else "report.html"),
        "sweep.html.jinja",
        title=directory.resolve().name,
        subtitle=f"Best model: {os.path.relpath(model, directory)}" if model else "Sweep",
        figures=figures,
        jobs=jobs,
        keys=list(dict.fromkeys(key for job in jobs for key in job["settings"])),
        metrics=list(dict.fromkeys(job["metric"] for job in finished if job["metric"])),
        drawn=_JOBS_DRAWN,
        charts=list(filter(None, charts)),
        confusion=None,
        samples=read_samples(best),
        config=(best / "config.yaml").read_text(encoding="utf-8") if (best / "config.yaml").exists() else None,
    )


def _run_of_job(folder: Path) -> Path:
    """Return the job's own folder, or for a pipeline that of the last stage that it has trained."""
    stages = json.loads((folder / "pipeline.json").read_bytes()) if (folder / "pipeline.json").is_file() else []
    trained = [stage["name"] for stage in stages if stage["run"] == "train" and stage["status"] != "skipped"]
    return folder / trained[-1] if trained else folder


def _run_figures(curves: dict[str, list[Point]]) -> list[tuple[str, str, str]]:
    figures = [("Steps", f"{max((points[-1][0] for points in curves.values()), default=0):,}", "")]
    for name in ("loss", "eval_loss"):
        if points := curves.get(name):
            start = f"from {number(points[0][1])} at step {points[0][0]:,}" if len(points) > 1 else ""
            figures.append((_TITLES[name], number(points[-1][1]), start))
    if speed := _speed(curves):
        figures.append((_TITLES["tokens_per_second"], speed, "median"))
    if points := curves.get("mfu"):
        figures.append(("MFU", f"{median(value for _, value in points):.1%}", "median"))
    return figures


def _best_figure(curves: dict[str, list[Point]], metric: str | None, step: int | None) -> list[tuple[str, str, str]]:
    points = curves.get(metric or "", [])
    return [(f"Best {metric}", number(value), f"at step {x:,}, which is kept") for x, value in points if x == step]


def _confusion(labels: Sequence[str], counts: list[list[int]]) -> list[tuple[str, list[tuple[int, int]]]]:
    """Pair each count with its percentage of its actual label's row. One logit stands for two classes."""
    names = labels if len(labels) == len(counts) else ("false", "true")
    return [
        (name, [(count, round(100 * count / max(sum(row), 1))) for count in row])
        for name, row in zip(names, counts, strict=True)
    ]


def _run_charts(curves: dict[str, list[Point]]) -> list[Chart]:
    """Return a chart for each metric that the objective logs, shared with its `eval_` counterpart."""
    charts = []
    for name in dict.fromkeys(name.removeprefix("eval_") for name in [*_TITLES, *curves]):
        pair = [Series("training", curves.get(name, [])), Series("evaluation", curves.get(f"eval_{name}", []), 1)]
        charts.append(chart(_TITLES.get(name, name.replace("_", " ").capitalize()), pair))
    return list(filter(None, charts))


def _speed(curves: dict[str, list[Point]]) -> str:
    points = curves.get("tokens_per_second")
    return number(median(value for _, value in points), digits=3) if points else ""


def read_samples(directory: Path) -> list[dict[str, Any]]:
    path = directory / "samples.json"
    return json.loads(path.read_bytes()) if path.exists() else []
