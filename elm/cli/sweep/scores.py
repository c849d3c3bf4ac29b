"""The score of a job, by `sweep.metric` and `sweep.direction`."""

import math
from collections.abc import Mapping
from pathlib import Path

from elm.cli.sweep.job import JobScore
from elm.config.schema.eval import EvalConfig
from elm.config.schema.run import SweepConfig
from elm.config.validation import suggestion
from elm.errors import ConfigError
from elm.train.best import is_higher_better


def chosen_score(
    sweep: SweepConfig, metrics: Mapping[str, float | None], default: str, model: Path | None = None
) -> JobScore:
    """`default` is what `auto` means. Without one, the score has no name, and jobs are not ranked."""
    name = default if sweep.metric == "auto" else sweep.metric
    if name:
        require_metric(name, list(metrics))
    value = metrics.get(name, 0.0)
    return JobScore(name, math.nan if value is None else value, maximizes(sweep, name), str(model) if model else None)


def require_metric(name: str, known: list[str]) -> None:
    if name not in known:
        hint = suggestion(name, known) or f" It has {', '.join(known)}."
        raise ConfigError(f"is {name}, which this job does not report.{hint}", "sweep.metric")


def require_eval_metric(name: str, settings: EvalConfig) -> None:
    try:
        settings.check_metric(name)
    except ValueError as error:
        raise ConfigError(str(error), "sweep.metric") from None


def maximizes(sweep: SweepConfig, metric: str) -> bool:
    return is_higher_better(metric.rpartition(".")[2]) if sweep.direction == "auto" else sweep.direction == "max"
