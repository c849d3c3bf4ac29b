"""From a config to the scores of its tasks. Every task is found and its data read before the weights load."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from typing import Any

from elm.builders import build_engine
from elm.builders.backend import start_backend
from elm.builders.description import describe_model
from elm.builders.eval_settings import HARNESS_KEYS, check_own_metrics
from elm.builders.inference import require_trained_head, resolve_engine_for
from elm.builders.model import ModelPlan, resolve_model, resolve_on_layout
from elm.builders.objective import with_objective_settled
from elm.builders.objective_scores import OBJECTIVES, resolve_objective_scores
from elm.builders.speech import SPEECH, evaluate_speech
from elm.builders.tokenizer import load_chat
from elm.config import RunConfig
from elm.config.runs import config_of, run_of_model
from elm.data import Chat, perplexity_windows
from elm.data.loading import evaluation_batches
from elm.errors import ConfigError, DataError
from elm.evaluate import Metrics, Results, with_row_counts
from elm.evaluate.divergence import against
from elm.evaluate.perplexity import perplexity
from elm.evaluate.tasks import SCORINGS
from elm.infer.capacity import longest_request
from elm.infer.pair_template import require_plain_pairs
from elm.models.description import Description
from elm.ops.finite import not_finite

_ON_WINDOWS = ("perplexity", "kl")


def evaluate(config: RunConfig, load_model: Callable[[], Any] | None = None) -> Results:
    description, kind, tasks = describe_model(config.model), config.trainer.trainer_type, config.eval.tasks
    _require_held_out(config)
    if kind not in OBJECTIVES or not (kind in tasks or tasks == ("perplexity",)):
        return _evaluate_tasks(config, description, load_model)
    start_backend(config.sharding)
    others = tuple(task for task in tasks if task != kind and kind in tasks)
    # `perplexity` is the default, which a run's config.yaml spells out. So the rows decide between the two.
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
    config = config.model_copy(update={"eval": config.eval.model_copy(update={"tasks": others})})
    results = _evaluate_tasks(config, description, load_model) if others else {}
    results[kind] = score()
    return {task: results[task] for task in tasks if task in results} | results


def _require_held_out(config: RunConfig) -> None:
    data = config.data
    run = run_of_model(config.model) if isinstance(data.eval, float) else None
    if run and (own := config_of(run).data).train == data.train and own.eval != data.eval:
        held = f"held out {own.eval:g} of" if isinstance(own.eval, float) else "trained on all of"
        message = f"is {data.eval:g}, but the run in {run} {held} data.train. Score rows that it did not train on."
        raise ConfigError(message, "data.eval")


def _evaluate_tasks(config: RunConfig, description: Description, load_model: Callable[[], Any] | None) -> Results:
    if description.task in SCORINGS:
        return {description.task: _own_metrics(config, description, load_model)}
    if description.task == SPEECH:
        return evaluate_speech(with_objective_settled(config), description, load_model)
    tasks = list(dict.fromkeys(config.eval.tasks))
    others = [task for task in tasks if task not in _ON_WINDOWS]
    if others and find_spec("lm_eval") is None:
        message = (
            f"has {others[0]}. Tasks other than perplexity and kl need lm-eval: install elm with its `eval` extra."
        )
        raise ConfigError(message, "eval.tasks")
    if not others and (idle := [key for key in HARNESS_KEYS if getattr(config.eval, key)]):
        raise ConfigError(f"applies only to the tasks of lm-eval, and not to {tasks[0]}.", f"eval.{idle[0]}")
    if not description.is_decoder:
        scored = ", ".join(["causal-lm", SPEECH, *SCORINGS])
        raise ConfigError(f"is {description.task}, and `elm eval` scores {scored}.", "model.task")
    chat, spec = load_chat(config.model, description), description.spec
    start_backend(config.sharding)
    plan = resolve_model(config, description)
    model: Callable[[], Any] = cache(load_model or plan.build)

    original = _resolve_original(config, plan) if "kl" in tasks else None
    windows: Any = None
    if len(others) < len(tasks):
        length = None if config.eval.max_length == "auto" else config.eval.max_length
        if length is not None and length > spec.max_positions:
            raise ConfigError(f"is {length}, and the model has {spec.max_positions} positions.", "eval.max_length")
        # A fraction is cut as training cuts it, which is at the last position that the model has learned.
        trainer = with_objective_settled(config).trainer if isinstance(config.data.eval, float) else None
        size = 2 * plan.layout.ways("batch")
        windows = perplexity_windows(config.data, chat, length, size=size, trainer=trainer)
    results: Results = {}
    if original is not None:
        unquantized: Any = original.build()
        score = against(unquantized, windows)
        del unquantized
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
    return resolve_on_layout(config.model_copy(update={"quantization": None}), plan.description, plan.layout)


def _own_metrics(config: RunConfig, description: Description, load_model: Callable[[], Any] | None) -> Metrics:
    task, scoring = description.task, SCORINGS[description.task]
    check_own_metrics(config.eval, task, task)
    start_backend(config.sharding)
    plan = resolve_model(config, description)
    engine = resolve_engine_for(config, plan.abstract())
    trainer = with_objective_settled(config).trainer if isinstance(config.data.eval, float) else None
    chat, max_length = load_chat(config.model, description), longest_request(config.inference, description.spec)
    require_plain_pairs(chat, description)
    batches = evaluation_batches(config.data, chat, scoring.encoder(description), max_length, trainer)
    score = scoring.prepare(description, batches)
    if load_model is None:
        require_trained_head(plan)
    return with_row_counts(score(engine.build((load_model or plan.build)())), batches)


def _run_harness(config: RunConfig, tasks: Sequence[str], chat: Chat, length: int, model: Callable[[], Any]) -> Results:
    from elm.evaluate.harness import run_tasks
    from elm.evaluate.harness_model import HarnessModel

    if config.eval.apply_chat_template and not chat.tokenizer.chat_template:
        raise ConfigError("is set, and the tokenizer has none. Set model.chat_template.", "eval.apply_chat_template")
    engine = cache(lambda: build_engine(config, model()))
    return run_tasks(HarnessModel(chat, config.model.chat_template_kwargs, length, model, engine), tasks, config.eval)
