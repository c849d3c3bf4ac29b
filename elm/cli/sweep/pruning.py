"""Stopping hopeless jobs. Each job writes its curve beside its record, and Optuna's pruners compare it with the others.

Curves are measured at the same fractions of each run, so jobs of different lengths compare, under any launcher.
"""

import json
import math
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

from elm.cli.sweep.job import Pruned
from elm.cli.sweep.scores import maximizes
from elm.config.schema.run import SweepConfig
from elm.files import write_text
from elm.runs.folder import SWEEP_RECORDS
from elm.train.best import is_higher_better

if TYPE_CHECKING:
    from elm.train.loop import Callback
    from elm.train.trainer import Trainer

PARTS = 8
# Early in a run, the order of jobs says more about their warm-up than about their end.
_FIRST_PART = 2
Curve = dict[int, float]
"""A cost for each of the `PARTS` that has passed. Lower is better."""


def pruning_callback(sweep: SweepConfig, trainer: "Trainer", job: Path, stage: str = "train") -> "Callback":
    from elm.parallel.hosts import is_primary, on_any_host

    name = sweep.metric.removeprefix(f"{stage}.")
    if name in trainer.metric_names:
        sign = -1 if maximizes(sweep, name) else 1
    else:  # It is `auto`, or a later stage's.
        name = trainer.metric_names[0]
        sign = -1 if is_higher_better(name) else 1
    folder = job.parent / SWEEP_RECORDS / "curves" / stage / name
    file, recent = folder / f"{job.name}.json", list[float]()
    curve = _read(file) if file.exists() else {}

    def watch(step: int, metrics: dict[str, float]) -> None:
        part, before = (PARTS * number // trainer.total_steps for number in (step, step - 1))
        if name in metrics and not name.startswith("eval_"):
            recent.append(metrics[name])
        if part == before or part < _FIRST_PART:
            return
        if part == PARTS:
            value = 0.0  # This only marks the curve as whole.
        else:
            value = fmean(recent) if recent else (metrics if name in metrics else trainer.evaluate())[name]
        recent.clear()
        for later in [later for later in curve if later >= part]:  # From before a resumption or a change.
            del curve[later]
        curve[part] = sign * value if math.isfinite(value) else math.inf
        if is_primary():
            write_text(file, json.dumps(curve))
        others = [_read(other) for other in sorted(folder.glob("[!.]*.json")) if other != file]
        if part < PARTS and on_any_host(is_primary() and should_prune(str(sweep.pruner), others, curve)):
            raise Pruned(f"It was pruned at step {step} of {trainer.total_steps}, where its {name} was {value:.4g}.")

    return watch


def _read(file: Path) -> Curve:
    return {int(part): cost for part, cost in json.loads(file.read_bytes()).items()}


def should_prune(kind: str, others: list[Curve], curve: Curve) -> bool:
    """Replay the curves in a study, and return the pruner's verdict on the last point of `curve`."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    halving = optuna.pruners.SuccessiveHalvingPruner(min_resource=_FIRST_PART, reduction_factor=2)
    study = optuna.create_study(pruner=halving if kind == "halving" else optuna.pruners.MedianPruner(1))
    is_pruned = False
    for points in (*others, curve):
        trial = study.ask()
        for part, cost in points.items():
            trial.report(cost, part)
            is_pruned = trial.should_prune()
        if PARTS in points:
            study.tell(trial, 0.0)
    return is_pruned
