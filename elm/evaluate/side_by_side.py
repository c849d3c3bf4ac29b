"""Runs, sweeps, evaluations and pipelines side by side, read from their files."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from elm.errors import DataError
from elm.evaluate.comparison import have_same_rows, paired_intervals, scores_by_task
from elm.evaluate.gate import Interval
from elm.evaluate.results import EVAL_FILE, Evaluation, Scores
from elm.provenance import PIPELINE_FILE, RUN_FILE
from elm.report import read_curves
from elm.runs.folder import SWEEP_FILE, sweep_jobs


@dataclass
class Entry:
    name: str
    kind: str
    settings: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, Any] = field(default_factory=dict)
    note: str | None = None
    evaluations: dict[str, Evaluation] = field(default_factory=dict)
    """By the prefix of their metrics, which in a pipeline is the stage's name and a dot."""


def read_entries(path: Path) -> list[Entry]:
    """Return what the path holds. A sweep gives its jobs, best first."""
    if not path.exists():
        raise DataError(f"{path} does not exist.")
    try:
        entries = [*filter(None, [_read_one(path)]), *_read_jobs(path)]
    except (OSError, ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError) as error:
        raise DataError(f"{path} has a file that cannot be read: {type(error).__name__}: {error}") from error
    if not entries:
        files = f"{RUN_FILE}, {SWEEP_FILE}, {EVAL_FILE} or {PIPELINE_FILE}"
        raise DataError(f"{path} holds no run, sweep, evaluation or pipeline: it has no {files}.")
    return entries


def _read_jobs(path: Path) -> Iterator[Entry]:
    for job in sweep_jobs(path):
        entry = _read_one(folder := path / job["folder"]) or Entry(str(folder), "job")
        entry.settings = job["settings"] | entry.settings
        entry.note = "pruned" if job.get("pruned") else entry.note or ("failed" if job["error"] else None)
        yield entry


def _read_one(path: Path) -> Entry | None:
    if path.is_file() or (path / EVAL_FILE).is_file():
        evaluation = Evaluation.read(path)
        return Entry(
            str(path), "evaluation", _flat(evaluation.settings), evaluation.metrics, evaluations={"": evaluation}
        )
    if (path / PIPELINE_FILE).is_file():
        return _read_pipeline(path)
    if not (path / RUN_FILE).is_file():
        return None
    # With `keep_best`, the result is that of an earlier step than the last.
    last = json.loads((path / RUN_FILE).read_bytes()).get("best_step") or math.inf
    curves = {name: [point for point in points if point[0] <= last] for name, points in read_curves(path).items()}
    finals = {name: points[-1] for name, points in curves.items() if points}
    metrics = {"step": max((step for step, _ in finals.values()), default=0)}
    metrics |= {name: value for name, (_, value) in finals.items()}
    return Entry(str(path), "run", _flat(yaml.safe_load((path / "config.yaml").read_bytes())), metrics)


def _read_pipeline(path: Path) -> Entry:
    # A stage's result is named by its path, which must not make two pipelines differ.
    text = (path / "pipeline.yaml").read_text(encoding="utf-8") if (path / "pipeline.yaml").is_file() else "{}"
    settings = _flat({"stages": yaml.safe_load(text)})
    for key, value in settings.items():
        settings[key] = value.removeprefix(f"{path.absolute()}/") if isinstance(value, str) else value
    entry = Entry(str(path), "pipeline", settings)
    for stage in json.loads((path / PIPELINE_FILE).read_bytes()):
        entry.metrics |= {f"{stage['name']}.{name}": value for name, value in (stage["metrics"] or {}).items()}
        entry.note = f"failed at {stage['name']}" if stage.get("status") == "failed" else entry.note
        folder = path / (stage.get("folder") or stage["name"])
        if stage["metrics"] and (folder / EVAL_FILE).is_file():
            entry.evaluations[f"{stage['name']}."] = Evaluation.read(folder)
    return entry


def _flat(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{name}.")
        elif value is not None and name != "save_directory":
            flat[f"{prefix}{name}"] = value
    return flat


def differing_settings(entries: Sequence[Entry]) -> dict[str, list[Any]]:
    """Return each entry's value of the keys that differ. A run is not said to lack an evaluation's keys."""
    found = {}
    for key in dict.fromkeys(key for entry in entries for key in entry.settings):
        kinds = {entry.kind for entry in entries if key in entry.settings}
        values = [entry.settings.get(key) for entry in entries if entry.kind in kinds and entry.settings]
        if any(value != values[0] for value in values):
            found[key] = [entry.settings.get(key) for entry in entries]
    return found


def paired_differences(entries: Sequence[Entry]) -> Iterator[tuple[str, int, int, Interval]]:
    """Yield a metric, the indices of two entries, and the interval of the first minus the second.

    Each entry is compared with the earliest one that has the same task on the same rows.
    """

    @cache
    def tasks_of(index: int) -> dict[str, Scores]:
        evaluations = entries[index].evaluations.items()
        return {prefix + task: scores for prefix, one in evaluations for task, scores in scores_by_task(one).items()}

    for index in range(1, len(entries)):
        for task, scores in tasks_of(index).items():
            earlier = (other for other in range(index) if task in tasks_of(other))
            if (other := next((at for at in earlier if have_same_rows(scores, tasks_of(at)[task])), None)) is not None:
                for metric, interval in paired_intervals(task, scores, tasks_of(other)[task]).items():
                    yield metric, index, other, interval
