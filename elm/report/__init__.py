"""Self-contained HTML reports, made from the files that a run or a sweep leaves."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

import jinja2
import yaml

from elm.files import write_text
from elm.report import chart as geometry
from elm.report.chart import Chart, Point, Series, chart, number
from elm.report.metrics import read_curves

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
    return _write(
        directory / "report.html",
        "run.html.jinja",
        title=directory.resolve().name,
        subtitle=" · ".join(filter(None, method)),
        figures=_run_figures(curves) + _best_figure(curves, trainer.get("keep_best"), kept_step),
        confusion=confusion and _confusion(labels, confusion),
        charts=_run_charts(curves),
        samples=_samples(directory),
        config=config_text,
    )


def write_sweep_report(directory: Path) -> Path:
    """Write the report from `sweep.json`, whose jobs are ranked, and from the jobs' folders."""
    jobs = json.loads((directory / "sweep.json").read_bytes())
    for job in jobs:
        job["curves"] = read_curves(directory / job["folder"])
        job["speed"] = _speed(job["curves"])
        job["has_report"] = (directory / job["folder"] / "report.html").exists()
    finished = [job for job in jobs if job["error"] is None]
    figures = [("Jobs finished", f"{len(finished)} of {len(jobs)}", "")]
    best = directory / jobs[0]["folder"]
    if finished and jobs[0]["metric"]:
        figures.append((f"Best {jobs[0]['metric']}", number(jobs[0]["value"]), ""))
        figures += [
            (f"Best {key.rpartition('.')[2]}", _setting(value), "") for key, value in jobs[0]["settings"].items()
        ]
    charts = [
        chart(
            title,
            [Series(f"#{at + 1}", job["curves"].get(name, []), at) for at, job in enumerate(finished[:_JOBS_DRAWN])],
        )
        for name, title in _TITLES.items()
        if name not in ("grad_norm", "tflops_per_device")
    ]
    # A single run may share the folder, and keeps its report.
    name = "sweep.html" if (directory / "config.yaml").exists() else "report.html"
    return _write(
        directory / name,
        "sweep.html.jinja",
        title=directory.resolve().name,
        subtitle=f"Best model: {os.path.relpath(jobs[0]['model'], directory)}"
        if jobs[0]["model"] and jobs[0]["metric"]
        else "Sweep",
        figures=figures,
        jobs=jobs,
        keys=list(dict.fromkeys(key for job in jobs for key in job["settings"])),
        metrics=list(dict.fromkeys(job["metric"] for job in finished if job["metric"])),
        drawn=_JOBS_DRAWN,
        charts=list(filter(None, charts)),
        confusion=None,
        samples=_samples(best),
        config=(best / "config.yaml").read_text(encoding="utf-8") if (best / "config.yaml").exists() else None,
    )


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
    return [(f"Best {metric}", number(value), f"at step {at:,}, which is kept") for at, value in points if at == step]


def _confusion(labels: Sequence[str], counts: list[list[int]]) -> list[tuple[str, list[tuple[int, int]]]]:
    """For each actual label, each count with its percentage of the row. One logit stands for two classes."""
    names = labels if len(labels) == len(counts) else ("false", "true")
    return [
        (name, [(count, round(100 * count / max(sum(row), 1))) for count in row])
        for name, row in zip(names, counts, strict=True)
    ]


def _run_charts(curves: dict[str, list[Point]]) -> list[Chart]:
    """A chart for each metric, whatever the objective logs. Its `eval_` twin shares it."""
    charts = []
    for name in dict.fromkeys(name.removeprefix("eval_") for name in [*_TITLES, *curves]):
        pair = [Series("training", curves.get(name, [])), Series("evaluation", curves.get(f"eval_{name}", []), 1)]
        charts.append(chart(_TITLES.get(name, name.replace("_", " ").capitalize()), pair))
    return list(filter(None, charts))


def _speed(curves: dict[str, list[Point]]) -> str:
    points = curves.get("tokens_per_second")
    return number(median(value for _, value in points), digits=3) if points else ""


def _setting(text: str) -> str:
    """A search proposes values with sixteen digits."""
    try:
        return number(float(text)) if len(text) > 10 and "." in text else text
    except ValueError:
        return text


def _samples(directory: Path) -> list[dict[str, Any]]:
    path = directory / "samples.json"
    return json.loads(path.read_bytes()) if path.exists() else []


def _write(path: Path, template: str, **values: Any) -> Path:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["setting"] = _setting
    page = environment.get_template(template).render(geometry=geometry, **values)
    # JSON can hold half a surrogate pair, which UTF-8 cannot.
    write_text(path, page.encode(errors="replace").decode())
    return path


__all__ = ["write_run_report", "write_sweep_report"]
