"""Self-contained HTML reports with SVG charts, made from `metrics.jsonl` and the other files of a run or a sweep."""

import json
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from typing import Any

import jinja2
import yaml

from elm.console import notice_once
from elm.files import write_text

Point = tuple[float, float]

WIDTH, HEIGHT = 520, 240
LEFT, RIGHT, TOP, BOTTOM = 58, 504, 10, 212
MAX_POINTS = 500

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
_GEOMETRY = {"WIDTH": WIDTH, "HEIGHT": HEIGHT, "LEFT": LEFT, "RIGHT": RIGHT, "BOTTOM": BOTTOM}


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


@dataclass(frozen=True)
class Series:
    label: str
    points: Sequence[Point]
    colour: int = 0


@dataclass(frozen=True)
class Chart:
    title: str
    lines: list[Series]
    """The lines in SVG coordinates."""
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def chart(title: str, series: Sequence[Series]) -> Chart | None:
    drawn = [Series(line.label, _thinned(line.points), line.colour) for line in series if line.points]
    if not drawn:
        return None
    steps, values = zip(*(point for line in drawn for point in line.points), strict=True)
    step_ticks = [tick for tick in ticks(0, max(steps)) if tick.is_integer() and tick <= max(steps)]
    value_ticks = ticks(min(values), max(values))
    x, y = _scale(0, max(*steps, 1), LEFT, RIGHT), _scale(value_ticks[0], value_ticks[-1], BOTTOM, TOP)
    return Chart(
        title,
        [Series(line.label, [(x(step), y(value)) for step, value in line.points], line.colour) for line in drawn],
        [(x(tick), f"{tick:,.0f}") for tick in step_ticks],
        [(y(tick), number(tick, digits=6)) for tick in value_ticks],
    )


def ticks(low: float, high: float) -> list[float]:
    """Return about five round values, of which the first and last enclose `low` and `high`."""
    if high - low <= abs(high) * 1e-4:
        margin = abs(high) * 0.1 or 1
        low, high = low - margin, high + margin
    rough = (high - low) / 5
    power = 10.0 ** math.floor(math.log10(rough))
    spacing = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * 0.999)
    return [spacing * index for index in range(math.floor(low / spacing), math.ceil(high / spacing) + 1)]


def number(value: float, digits: int = 4) -> str:
    if 10 ** (digits - 1) <= abs(value) < 1e7:
        return f"{value:,.0f}"
    if value and not 1e-3 <= abs(value) < 1e7:
        mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
        return f"{float(mantissa):g}e{int(exponent)}"
    return f"{value:,.{digits}g}"


def _scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    return lambda value: round(start + (value - low) / (high - low) * (end - start), 1)


def _thinned(points: Sequence[Point]) -> list[Point]:
    """Average neighbouring points, so that a long run's page stays small."""
    size = math.ceil(len(points) / MAX_POINTS)
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(group[-1][0], fmean(value for _, value in group)) for group in groups]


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
    best, model = directory / jobs[0]["folder"], jobs[0]["metric"] and jobs[0]["model"]
    if finished and jobs[0]["metric"]:
        figures.append((f"Best {jobs[0]['metric']}", number(jobs[0]["value"]), ""))
        for key, value in jobs[0]["settings"].items():
            figures.append((f"Best {key.rpartition('.')[2]}", _setting(value), ""))
    drawn = list(enumerate(finished[:_JOBS_DRAWN]))
    charts = [
        chart(title, [Series(f"#{rank + 1}", job["curves"].get(name, []), rank) for rank, job in drawn])
        for name, title in _TITLES.items()
        if name not in ("grad_norm", "tflops_per_device")
    ]
    # A single run may share the folder, and keeps its report.
    name = (
        "sweep.html" if any((directory / file).exists() for file in ("config.yaml", "pipeline.json")) else "report.html"
    )
    return _write(
        directory / name,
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


def _setting(text: str) -> str:
    """Shorten a swept value, since a search proposes floats with sixteen digits."""
    try:
        return number(float(text)) if len(text) > 10 and "." in text else text
    except ValueError:
        return text


def _samples(directory: Path) -> list[dict[str, Any]]:
    path = directory / "samples.json"
    return json.loads(path.read_bytes()) if path.exists() else []


def _write(path: Path, template: str, **values: object) -> Path:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["setting"] = _setting
    page = environment.get_template(template).render(geometry=_GEOMETRY, **values)
    # JSON can hold half a surrogate pair, which UTF-8 cannot.
    write_text(path, page.encode(errors="replace").decode())
    return path
