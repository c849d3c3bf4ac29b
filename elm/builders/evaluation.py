"""From a config to the scores of its tasks. Every task is found and its data read before the weights load."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

from elm.builders.auxiliary import AuxiliaryLoader, resolve_auxiliary, resolve_rollouts
from elm.builders.description import describe_model
from elm.builders.inference import require_trained_head, resolve_engine, resolve_generation
from elm.builders.mesh import start_backend
from elm.builders.model import ModelPlan, resolve_model, resolve_on_layout, rounds_activations
from elm.builders.training import describe_for_training
from elm.config import AuxiliaryModelConfig, RunConfig, TrainerConfig
from elm.config.schema.eval import EvalConfig
from elm.data import load_datasets, perplexity_windows
from elm.data.chat.template import Chat
from elm.data.loading import evaluation_batches
from elm.errors import CheckpointError, ConfigError, DataError
from elm.evaluate import Metrics, Results, with_row_counts
from elm.evaluate.likelihood import against, perplexity
from elm.infer.capacity import longest_request
from elm.models.base import Model
from elm.models.description import Description
from elm.models.transformer import CausalLM
from elm.ops.runtime import not_finite
from elm.provenance import RUN_FILE
from elm.runs.config import config_of
from elm.runs.folder import RunDirectory, run_of_model
from elm.runs.migration import OLD_EVAL_DEFAULTS, as_run_began
from elm.tasks import tasks as all_tasks
from elm.tasks.base import Task, unused_setting
from elm.train.evaluation import Evaluator
from elm.train.objectives.base import StepContext

HARNESS_KEYS = ("include_path", "num_fewshot", "limit", "apply_chat_template")


_ON_WINDOWS = ("perplexity", "kl")


def evaluate(config: RunConfig, load_model: Callable[[], Model] | None = None) -> Results:
    """Score the model on `eval.tasks`. `load_model` replaces loading the configured weights."""
    description, kind, tasks = describe_model(config.model), config.trainer.trainer_type, config.eval.tasks
    _require_held_out(config)
    if config.trainer.objective_defaults.metric == "loss" or not (kind in tasks or tasks == ("perplexity",)):
        return _evaluate_tasks(config, description, load_model)
    start_backend(config.sharding)
    others = tuple(task for task in tasks if task != kind and kind in tasks)
    # `perplexity` is the default, which a run's config.yaml writes out. So the rows decide between the two.
    if kind not in tasks and "tasks" in config.eval.model_fields_set:
        with suppress(DataError):
            return _evaluate_tasks(config, description, load_model)
    try:
        score = resolve_objective_scores(config, description, load_model)
    except DataError:
        if kind not in tasks:
            with suppress(DataError):
                return _evaluate_tasks(config, description, load_model)
        raise
    config = config.replace_in("eval", tasks=others)
    results = _evaluate_tasks(config, description, load_model) if others else {}
    results[kind] = score()
    return {task: results[task] for task in tasks if task in results} | results


def _require_held_out(config: RunConfig) -> None:
    data = config.data
    run = run_of_model(config.model) if isinstance(data.eval, float) else None
    if run and (trained := config_of(run).data).train == data.train and trained.eval != data.eval:
        held = f"held out {trained.eval:g} of" if isinstance(trained.eval, float) else "trained on all of"
        message = f"is {data.eval:g}, but the run in {run} {held} data.train. Score rows that it did not train on."
        raise ConfigError(message, "data.eval")


def _evaluate_tasks(config: RunConfig, description: Description, load_model: Callable[[], Model] | None) -> Results:
    if name := description.task.metrics_name:
        return {name: _task_metrics(config, description, load_model)}
    tasks = list(dict.fromkeys(config.eval.tasks))
    others = [task for task in tasks if task not in _ON_WINDOWS]
    if others and find_spec("lm_eval") is None:
        remedy = "Tasks other than perplexity and kl need lm-eval: install elm with its `eval` extra."
        raise ConfigError(f"has {others[0]}. {remedy}", "eval.tasks")
    if not others and (idle := [key for key in HARNESS_KEYS if getattr(config.eval, key)]):
        raise ConfigError(f"applies only to the tasks of lm-eval, and not to {tasks[0]}.", f"eval.{idle[0]}")
    if not description.is_decoder:
        names = [task.name for task in all_tasks().values() if task.metrics_name or task.continues_prompt]
        raise ConfigError(f"is {description.task.name}, but `elm eval` scores {', '.join(names)}.", "model.task")
    chat, spec = description.task.load_chat(config.model, description), description.spec
    start_backend(config.sharding)
    plan = resolve_model(config, description)
    model: Callable[[], Any] = cache(load_model or plan.build)

    original = _resolve_original(config, plan) if "kl" in tasks else None
    windows: Any = None
    if len(others) < len(tasks):
        length = None if config.eval.max_length == "auto" else config.eval.max_length
        if length is not None and length > spec.max_positions:
            raise ConfigError(f"is {length}, but the model has {spec.max_positions} positions.", "eval.max_length")
        # A fraction is cut as training cuts it, which is at the last position that the model has learned.
        size = 2 * plan.layout.ways("batch")
        windows = perplexity_windows(config.data, chat, length, size=size, trainer=_holding_out(config))
    results: Results = {}
    if original is not None:
        score = against(cast(CausalLM, original.build()), windows)
        results["kl"] = with_row_counts(score(model()), windows)
    if others:
        results |= _run_harness(config, others, chat, longest_request(config.inference, spec), model)
    if "perplexity" in tasks:
        results["perplexity"] = with_row_counts(perplexity(model(), windows), windows)
    if any(math.isnan(value) for task in _ON_WINDOWS for value in results.get(task, {}).values()):
        raise not_finite("logits", model().runtime.dtype)
    return {task: results[task] for task in tasks if task in results} | results


def _resolve_original(config: RunConfig, plan: ModelPlan) -> ModelPlan:
    if config.quantization is None or config.quantization.dtype == "none":
        raise ConfigError(
            "has kl, which compares a quantized model with its original. "
            "Name the unquantized checkpoint, and set a format, such as quantization=nf4.",
            "eval.tasks",
        )
    return resolve_on_layout(config.replace(quantization=None), plan.description, plan.layout)


def _run_harness(config: RunConfig, tasks: Sequence[str], chat: Chat, length: int, model: Callable[[], Any]) -> Results:
    from elm.evaluate.harness import HarnessModel, run_tasks

    if config.eval.apply_chat_template and not chat.tokenizer.chat_template:
        raise ConfigError("is set, but the tokenizer has none. Set model.chat_template.", "eval.apply_chat_template")
    engine = cache(lambda: resolve_generation(config, model()).build(model()))
    return run_tasks(HarnessModel(chat, config.model.chat_template_kwargs, length, model, engine), tasks, config.eval)


def _holding_out(config: RunConfig) -> TrainerConfig | None:
    """Return the settings with which training would hold out `data.eval`, if that is a fraction."""
    return describe_for_training(config)[0].trainer if isinstance(config.data.eval, float) else None


def _task_metrics(config: RunConfig, description: Description, load_model: Callable[[], Model] | None) -> Metrics:
    task = description.task
    check_task_settings(config.eval, task)
    start_backend(config.sharding)
    plan = resolve_model(config, description)
    engine = resolve_engine(config, plan.abstract())
    chat, max_length = task.load_chat(config.model, description), longest_request(config.inference, description.spec)
    encoder = task.eval_encoder(config, description)
    batches = evaluation_batches(config.data, chat, encoder, max_length, _holding_out(config))
    score = task.scorer(description, chat, batches)
    if load_model is None:
        require_trained_head(plan)
    return with_row_counts(score(engine.build((load_model or plan.build)())), batches)


def check_task_settings(config: EvalConfig, task: Task) -> None:
    # `perplexity` is the default, which a run's config.yaml writes out.
    if others := [name for name in config.tasks if name not in ("perplexity", task.metrics_name)]:
        raise ConfigError(
            f"has {others[0]}, but a model for {task} is scored only by `{task.metrics_name}`.", "eval.tasks"
        )
    for key in (*HARNESS_KEYS, "max_length"):
        if getattr(config, key) not in (EvalConfig.model_fields[key].default, OLD_EVAL_DEFAULTS.get(key)):
            raise unused_setting(task.name, f"eval.{key}")


def resolve_objective_scores(
    config: RunConfig, description: Description, load_model: Callable[[], Model] | None
) -> Callable[[], Metrics]:
    """Read the rows of an objective such as DPO, and return the function that computes the metrics that it logs."""
    if config.data.eval is None:
        raise ConfigError("is not set. Name a file, a glob or a hub dataset.", "data.eval")
    given, config = config.trainer, describe_for_training(config)[0]
    trainer, data = config.trainer, config.data
    if not isinstance(data.eval, float):  # A length that was chosen for other rows must not cut these.
        trainer = trainer.replace(max_length=given.max_length)
        data = data.replace(train=data.eval)
    objective = description.task.objective(config, description)
    size = objective.examples_per_step(trainer.total_batch_size * trainer.gradient_accumulation_steps)
    chat = description.task.load_chat(config.model, description)
    batches = load_datasets(data, trainer, chat, objective.encoder, size=size).eval
    assert batches is not None
    trainer = trainer.replace(max_length=batches.max_length, gradient_checkpointing=False)
    reference, recorded = _reference(config) if "reference" in objective.needs else (None, None)
    config = config.replace(trainer=trainer, reference_model=reference)
    policy = replace(resolve_model(config, description), int8_activations=rounds_activations(config, training=True))
    rollouts = resolve_rollouts(config, policy) if "rollout" in objective.needs else None
    plan = resolve_auxiliary(config, objective, policy)
    if reference and recorded and plan.models["reference_model"].fingerprint() != recorded:
        raise CheckpointError(
            f"{reference.name_or_path} has changed since it was the run's reference, so the scores would not be the "
            "run's. Name a reference_model to compare with."
        )
    auxiliary = AuxiliaryLoader(plan, config, rollouts)

    def score() -> Metrics:
        model = (load_model or policy.build)()
        logged = Evaluator(objective, StepContext(model, auxiliary.load(model), trainer))(batches).metrics
        metrics = {name.removeprefix("eval_"): float(value) for name, value in logged.items()}
        first = trainer.objective_defaults.metric
        return with_row_counts({first: metrics[first]} | metrics, batches)

    return score


def _reference(config: RunConfig) -> tuple[AuxiliaryModelConfig, str | None]:
    """Return the reference model of the config's run or of the run that made the model, and its stored fingerprint.

    Without such a run, the model is its own reference.
    """
    if config.reference_model is not None:
        return config.reference_model, None
    model = config.model
    runs = Path(config.trainer.save_directory), run_of_model(model)
    stored = (as_run_began(config_of(run)) for run in runs if run and (run / RUN_FILE).is_file())
    began = next((other for other in stored if other.trainer.trainer_type == config.trainer.trainer_type), config)
    identity = {} if began is config else RunDirectory(Path(began.trainer.save_directory)).identity
    if began.reference_model is not None:
        return began.reference_model, identity.get("reference_model.fingerprint")
    start, recorded = began.model, identity.get("model.fingerprint")
    if start.adapter is not None and not began.trainer.conventions.reference_has_adapter:
        start, recorded = start.replace(adapter=None), None
    return AuxiliaryModelConfig(**dict(start), quantization=began.quantization), recorded
