"""The models of an evaluation: the configured one, and `eval.baseline`, which must be comparable with it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from elm.builders.description import describe_model
from elm.builders.model import ModelPlan, resolve_model
from elm.config import AuxiliaryModelConfig, ModelConfig, RunConfig
from elm.console import notice_once
from elm.data import Batches, Chat
from elm.errors import ConfigError, ElmError
from elm.models.base import weight_bytes
from elm.models.description import Description
from elm.parallel.hardware import device_memory
from elm.runs.config import config_of, with_runs_opened
from elm.runs.folder import run_in, run_of_model
from elm.runs.result import as_recorded, with_result
from elm.tasks.base import sequences_of

_KEY = "eval.baseline"


class Subject(NamedTuple):
    """A model to score. `config` is the evaluation's, with this model's own sections."""

    config: RunConfig
    plan: ModelPlan
    chat: Chat


def resolve_subject(config: RunConfig, description: Description) -> Subject:
    _require_held_out(config)
    plan = resolve_model(config, description)
    return Subject(config, plan, plan.load_chat())


def require_fit(plan: ModelPlan) -> None:
    needed, available = weight_bytes(plan.abstract(), plan.layout), device_memory(plan.layout.mesh.devices.flat[0])
    if needed > available:
        raise ConfigError(
            f"needs {needed / 1e9:,.1f} GB on each device for its weights, but each has {available / 1e9:,.1f} GB. "
            "Quantize it, or use more devices.",
            "model",
        )


def _require_held_out(config: RunConfig) -> None:
    data = config.data
    run = run_of_model(config.model) if isinstance(data.eval, float) else None
    if run and (trained := config_of(run).data).train == data.train and trained.eval != data.eval:
        held = f"held out {trained.eval:g} of" if isinstance(trained.eval, float) else "trained on all of"
        message = f"is {data.eval:g}, but the run in {run} {held} data.train. Score rows that it did not train on."
        raise ConfigError(message, "data.eval")


@contextmanager
def blaming_baseline() -> Iterator[None]:
    """The builders name the keys of the configured model, which would mislead here."""
    try:
        yield
    except ElmError as error:
        if getattr(error, "key", None) == _KEY:
            raise
        raise ConfigError(f"cannot be scored. {str(error).replace('model.chat_t', f'{_KEY}.chat_t')}", _KEY) from error


def resolve_baseline(model: Subject) -> Subject:
    config = _baseline_config(model.config)
    description, task = describe_model(config.model), model.plan.description.task
    if description.task is not task and not (description.task.continues_prompt and task.continues_prompt):
        raise ConfigError(f"is a model for {description.task}, which does not compare with one for {task}.", _KEY)
    baseline = resolve_subject(config, description)
    require_fit(baseline.plan)
    # A base model that was trained with a template is compared on that template, as `--base` would be.
    run = run_of_model(model.config.model)
    template = model.config.model.chat_template or (run and config_of(run).model.chat_template)
    if template and not baseline.chat.has_template:
        notice_once(f"{_KEY} has no chat template, so it gets the model's.")
        return resolve_subject(config.replace_in("model", chat_template=template), description)
    return baseline


def _baseline_config(config: RunConfig) -> RunConfig:
    """Replace the model and all that belongs to it: its adapters, revision, quantization and draft model."""
    section = config.eval.baseline
    if not isinstance(section, AuxiliaryModelConfig):
        section = AuxiliaryModelConfig(name_or_path=section)
    if section.sharding is not None and section.sharding.distributed is not None:
        raise ConfigError("has sharding.distributed, which belongs to the whole command. Move it to sharding.", _KEY)
    model = ModelConfig(**section.model_dump(include={*ModelConfig.model_fields}, exclude_unset=True))
    other = config.replace(
        model=model,
        quantization=section.quantization,
        loader=section.loader or config.loader,
        sharding=section.sharding or config.sharding,
        inference=config.inference.replace(adapters={}, speculation=None),
    )
    run = None if model.adapter or model.checkpoint else run_in(model.name_or_path)
    other = as_recorded(with_result(other, run) if run else with_runs_opened(other))
    variables = other.model.chat_template_kwargs or config.model.chat_template_kwargs
    return other.replace_in("model", chat_template_kwargs=variables)


def require_same_tokens(task: str, model: Subject, baseline: Subject, batches: Batches) -> None:
    """The baseline reads the very token ids that the model does, so they must mean the same to it."""
    ours, theirs = model.chat.tokenizer, baseline.chat.tokenizer
    spec, tokens = baseline.plan.description.spec, {number: token for token, number in theirs.get_vocab().items()}
    text = ours.decode(next(sequences_of(batches))[0], skip_special_tokens=True)
    if (
        max(stats.largest_id for stats in batches.source_stats) >= min(len(theirs), spec.vocab_size)
        or any(tokens.get(number, token) != token for token, number in ours.get_vocab().items())
        or len({tuple(side.encode(text, add_special_tokens=False, verbose=False)) for side in (ours, theirs)}) > 1
    ):
        remedy = "Compare them by rewards, or by a task of lm-eval."
        raise ConfigError(f"has another tokenizer than the model, and {task} compares only with one. {remedy}", _KEY)
    if batches.max_length > spec.max_positions:
        raise ConfigError(f"has {spec.max_positions} positions, but {task} reads {batches.max_length} tokens.", _KEY)
    forms = [vision and vision.form for vision in (side.plan.description.vision for side in (model, baseline))]
    if batches.has_media and forms[0] != forms[1]:
        raise ConfigError(f"does not read images as the model does, so {task} does not compare.", _KEY)
    if ours.chat_template != theirs.chat_template and not all(stats.has_windows for stats in batches.source_stats):
        notice_once(f"For {task}, {_KEY} reads the rows in the model's chat template, so both score the same tokens.")
