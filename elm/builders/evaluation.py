"""From a config to an evaluation. Every task is found and its data read before any weights load."""

import gc
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from elm.builders.baseline import Subject, blaming_baseline, require_fit, resolve_baseline, resolve_subject
from elm.builders.description import describe_model
from elm.builders.inference import require_trained_head
from elm.builders.mesh import start_backend
from elm.builders.model import ModelPlan
from elm.builders.scoring import (
    Scorer,
    Scoring,
    read_windows,
    resolve_answers,
    resolve_harness,
    resolve_likelihood,
    resolve_objective,
    resolve_task_metrics,
)
from elm.config import RunConfig
from elm.config.schema.eval import LANGUAGE_METRICS, METRICS, ROW_COUNTS, EvalConfig, choices, split_metric
from elm.console import notice, warn
from elm.errors import ConfigError, DataError, GateError
from elm.evaluate import Evaluation, Results, Scores, check_eval
from elm.evaluate.comparison import compared
from elm.models.base import Model
from elm.parallel.hosts import on_primary
from elm.runs.migration import OLD_EVAL_DEFAULTS
from elm.tasks import tasks as all_tasks
from elm.tasks.base import Task, unused_setting

HARNESS_KEYS = ("include_path", "num_fewshot", "limit", "apply_chat_template")
_RECORDED = {"model": True, "loader": True, "quantization": True, "data": {"eval", "columns"}, "eval": True}


@dataclass(frozen=True)
class EvalPlan:
    config: RunConfig
    scorings: tuple[Scoring, ...]
    scorers: tuple[list[Scorer], ...]
    """The model's scorer for each of `scorings`, and then the baseline's."""
    load_model: Callable[[], Model] | None = None

    def run(self, folder: Path | None = None) -> Evaluation:
        """Score the model and then its baseline, and write the files into `folder`. A failed gate does not raise."""
        outputs = [_run_scorers(self.scorers[0], self.load_model)]
        for scorers in self.scorers[1:]:
            notice("Scoring the baseline.")
            with blaming_baseline():
                outputs.append(_run_scorers(scorers, None))
        sides: list[dict[str, Scores]] = [{}, {}]
        for scoring, *given in zip(self.scorings, *outputs, strict=True):
            for side, scores in zip(sides, scoring.finish(given), strict=False):
                side |= scores
        gc.collect()
        settings = self.config.eval
        evaluation = compared(*({task: side[task] for task in settings.tasks if task in side} | side for side in sides))
        recorded = self.config.model_dump(mode="json", include=_RECORDED, exclude_none=True)  # type: ignore[arg-type]
        evaluation = replace(evaluation, settings=recorded).judged(settings.require)
        _warn_of_answers(evaluation)
        if folder is not None:
            on_primary(partial(evaluation.write, folder))
        return evaluation


def _run_scorers(scorers: Sequence[Scorer], load_model: Callable[[], Model] | None) -> list[Any]:
    loaded: list[Any] = []

    def load(plan: ModelPlan) -> Model:
        if not loaded or (loaded[0] is not plan and load_model is None):
            loaded.clear()
            gc.collect()  # Models and engines have reference cycles.
            if load_model is None:
                require_trained_head(plan)
            loaded.extend([plan, (load_model or plan.build)()])
        return loaded[1]

    outputs = []
    for score in scorers:
        outputs.append(score(load))
        gc.collect()
    loaded.clear()
    gc.collect()
    return outputs


def _warn_of_answers(evaluation: Evaluation) -> None:
    for owner, results in (("model", evaluation.results), ("baseline", evaluation.baseline)):
        if share := results.get("rewards", {}).get("truncated"):
            warn(f"{share:.1%} of the {owner}'s answers were cut off. eval.max_tokens gives them more room.")
    if share := evaluation.results.get("rewards", {}).get("unscored"):
        whose = " for the model or for its baseline" if evaluation.baseline else ""
        warn(f"{share:.1%} of the rows have no score{whose}, and do not count in rewards.reward.")


def evaluate(config: RunConfig, load_model: Callable[[], Model] | None = None) -> Results:
    """Score the model on `eval.tasks`, and raise if it fails the gate. `load_model` replaces loading its weights."""
    evaluation = resolve_evaluation(config, load_model).run()
    if evaluation.failures:
        raise GateError("\n".join(evaluation.failures))
    return evaluation.results


def resolve_evaluation(config: RunConfig, load_model: Callable[[], Model] | None = None) -> EvalPlan:
    """Read the rows, and make every check that needs no weights, for the model and its baseline."""
    check_eval(config)
    description = describe_model(config.model)
    if not (description.task.metrics_name or description.is_decoder):
        names = [task.name for task in all_tasks().values() if task.metrics_name or task.continues_prompt]
        raise ConfigError(f"is {description.task.name}, but `elm eval` scores {', '.join(names)}.", "model.task")
    start_backend(config.sharding)
    subjects = [model := resolve_subject(config, description)]
    if load_model is None:
        require_fit(model.plan)
    if config.eval.baseline is not None:
        with blaming_baseline():
            subjects.append(resolve_baseline(model))
    scorings = _resolve_scorings(model, 2 * math.lcm(*(subject.plan.layout.ways("batch") for subject in subjects)))
    _check_required(config.eval, scorings)
    scorers = [[scoring.scorer(model) for scoring in scorings]]
    with blaming_baseline():
        scorers += [[scoring.scorer(baseline) for scoring in scorings] for baseline in subjects[1:]]
    return EvalPlan(config, tuple(scorings), tuple(scorers), load_model)


def _resolve_scorings(model: Subject, batch_size: int) -> list[Scoring]:
    settings, trainer = model.config.eval, model.config.trainer
    kind, tasks = trainer.trainer_type, list(dict.fromkeys(settings.tasks))
    resolve = partial(_resolve_tasks, model, batch_size)
    if trainer.objective_defaults.metric == "loss" or not (kind in tasks or tasks == ["perplexity"]):
        return resolve(tasks)
    if kind in tasks:
        others = [task for task in tasks if task != kind]
        return [*(resolve(others) if others else ()), resolve_objective(model)]
    # `perplexity` is the default, which a run's config.yaml writes out. So the gate or the rows decide between the two.
    required = {split_metric(key)[0] for key in settings.require}
    if required:
        return [
            *(resolve(tasks) if required - {kind} else ()),
            *([resolve_objective(model)] if kind in required else ()),
        ]
    if "tasks" in settings.model_fields_set:
        with suppress(DataError):
            return resolve(tasks)
    try:
        return [resolve_objective(model)]
    except DataError:
        with suppress(DataError):
            return resolve(tasks)
        raise


def _resolve_tasks(model: Subject, batch_size: int, tasks: Sequence[str]) -> list[Scoring]:
    settings, task = model.config.eval.replace(tasks=tuple(tasks)), model.plan.description.task
    if task.metrics_name:
        check_task_settings(settings, task)
        return [resolve_task_metrics(model)]
    if foreign := [name for name in tasks if name in METRICS and name not in LANGUAGE_METRICS]:
        kind = model.config.trainer.trainer_type
        raise ConfigError(f"has {foreign[0]}, but this is a model for {task}, with trainer_type {kind}.", "eval.tasks")
    others = [name for name in tasks if name not in LANGUAGE_METRICS]
    for key in () if others else HARNESS_KEYS:
        if getattr(settings, key) and not (key == "limit" and "rewards" in tasks):
            raise ConfigError(f"applies only to the tasks of lm-eval, and not to {tasks[0]}.", f"eval.{key}")
    # `kl` is first, so that the original has left memory when the model loads.
    on_windows = [name for name in ("kl", "perplexity") if name in tasks]
    windows: Any = read_windows(model, batch_size) if on_windows else None
    scorings = [resolve_likelihood(name, model, windows) for name in on_windows]
    scorings += [resolve_answers(model)] if "rewards" in tasks else []
    return scorings + ([resolve_harness(model, others)] if others else [])


def check_task_settings(config: EvalConfig, task: Task) -> None:
    # `perplexity` is the default, which a run's config.yaml writes out.
    if others := [name for name in config.tasks if name not in ("perplexity", task.metrics_name)]:
        raise ConfigError(
            f"has {others[0]}, but a model for {task} is scored only by `{task.metrics_name}`.", "eval.tasks"
        )
    for key in (*HARNESS_KEYS, "max_length"):
        if getattr(config, key) not in (EvalConfig.model_fields[key].default, OLD_EVAL_DEFAULTS.get(key)):
            raise unused_setting(task.name, f"eval.{key}")


def _check_required(config: EvalConfig, scorings: Sequence[Scoring]) -> None:
    given = {task: names for scoring in scorings for task, names in scoring.metric_names.items()}
    for key in config.require:
        task, metric = split_metric(key)
        if task not in given:
            raise ConfigError(
                f"has {key}, but there will be no scores of {task}. {choices(task, given)}", "eval.require"
            )
        if (names := given[task]) is not None and metric not in (*names, *(ROW_COUNTS if task in METRICS else ())):
            raise ConfigError(f"has {key}, but {task} will give no {metric}. {choices(metric, names)}", "eval.require")
