"""Checks that a run's settings suit its model and its data."""

from pathlib import Path
from typing import Any

from elm.builders.auxiliary import AuxiliaryPlan
from elm.config import LoraConfig, RunConfig, TrainerConfig
from elm.console import counted, notice, warn
from elm.data import Datasets
from elm.errors import ConfigError
from elm.layers.weights import Frozen
from elm.models.base import Model, trained_axes, weights_of
from elm.models.lora import adapted_parts, is_inside, saved_paths, target_paths
from elm.ops.matmul.stored import is_stored
from elm.runs.checkpoint import RunStep
from elm.train.objectives.base import Objective
from elm.train.schedule import Schedule

_FEW_STEPS = 5
_NEED_EVALUATION = ("evaluation_steps", "evaluations_per_epoch", "keep_best", "early_stopping_patience")


def with_schedule_checked(config: RunConfig, objective: Objective, datasets: Datasets) -> RunConfig:
    """Check the evaluation settings and the step count. Add evaluations if `keep_best` or early stopping needs them."""
    trainer = config.trainer
    for key in _NEED_EVALUATION:
        if getattr(trainer, key) and datasets.eval is None:
            raise ConfigError("is set, but there is no data.eval to evaluate on.", f"trainer.{key}")
    metrics = [f"eval_{name}" for name in ("loss", *objective.metrics)]
    if trainer.keep_best not in (None, *metrics):
        raise ConfigError(f"is {trainer.keep_best}. This run can use {' or '.join(metrics)}.", "trainer.keep_best")
    schedule = Schedule.of(trainer, datasets.train)
    steps = schedule.total_steps
    # Packing puts a small file into a step or two, and the run then seems to have done nothing.
    if steps < _FEW_STEPS and not trainer.max_training_steps:
        warn(
            f"This run has only {counted(steps, 'step')}, so the model will change little. "
            "Raise trainer.num_train_epochs, or lower total_batch_size or max_length."
        )
    if schedule.warmup_steps >= steps:
        key = "warmup_steps" if trainer.warmup_steps else "warmup_ratio"
        warn(f"trainer.{key} is {getattr(trainer, key)}, so this run ends before it reaches its rate.")
    compares = trainer.keep_best or trainer.early_stopping_patience
    if not compares or trainer.evaluation_steps or trainer.evaluations_per_epoch:
        return config
    notice("Chose trainer.evaluations_per_epoch=1, to have evaluations to compare.")
    return config.replace(trainer=trainer.replace(evaluations_per_epoch=1))


def check_trainable(config: RunConfig, model: Model) -> None:
    """Check that the abstract `model`, with the adapter that will train, has weights that can train."""
    lora, adapter = config.trainer.lora, model.description.adapter
    if config.model.checkpoint is not None:
        _check_starts_at(config, RunStep(config.model.checkpoint))
    if adapter is not None:
        _check_lora_matches(adapter.config, lora, model)
    if not trained_axes(model, config.trainer):
        raise ConfigError(f"{config.trainer.frozen!r} leaves no weight to train.", "trainer.frozen")
    if lora is None and any(map(is_stored, weights_of(model).values())):
        raise ConfigError(
            "packs the weights, and packed weights cannot train. Add trainer.lora for QLoRA, "
            "or set quantization.simulate for quantization-aware training.",
            "quantization",
        )


def _check_lora_matches(stored: dict[str, Any], lora: LoraConfig | None, model: Model) -> None:
    wanted = {"rank": stored["r"], "alpha": stored["lora_alpha"]}
    wanted |= {key: bool(stored.get(key)) for key in ("use_rslora", "use_dora")}
    has_same_settings = all(getattr(lora, key, None) == value for key, value in wanted.items())
    if lora is not None and has_same_settings and _targets_match(lora, model):
        return
    shown = [f"{key}={str(value).lower()}" for key, value in wanted.items() if value or getattr(lora, key, False)]
    raise ConfigError(
        f"does not match trainer.lora. To continue training this adapter, set trainer.lora.{' and '.join(shown)}, "
        "and leave target_modules and modules_to_save unset. For anything else, merge it first with `elm export`.",
        "model.adapter",
    )


def _targets_match(lora: LoraConfig, model: Model) -> bool:
    parts = list(model.parts())
    if lora.modules_to_save:
        named = saved_paths(model, lora)
        heads = [head.paths for head in model.head_parts()]
        body = (part for part in parts if part.paths not in heads)
        free = [part.paths[0] for part in body if not isinstance(part.module.weight, Frozen)]
        if any(is_inside(path, named) != is_inside(path, model.saved_modules) for path in free):
            return False
    if lora.target_modules is None:
        return True
    targets = target_paths(model, lora.replace(modules_to_save=model.saved_modules))
    adapted = (part for part in adapted_parts(model) if not isinstance(part.module.weight, Frozen))
    return targets == {path for part in adapted for path in part.paths}


def _check_starts_at(config: RunConfig, step: RunStep) -> None:
    """Check that a new run can start from another run's checkpoint."""
    if Path(config.trainer.save_directory).resolve() == step.run.path.resolve():
        raise ConfigError(
            f"holds {step.name}. `elm train {step.run.path / 'config.yaml'}` resumes that run. "
            "To start a new one from this step, choose another folder.",
            "trainer.save_directory",
        )
    for key in ("lora", "frozen"):
        if getattr(step.run_config.trainer, key) != getattr(config.trainer, key):
            message = f"differs from that of {step.name}. Give the same, or `elm export` that step and train on it."
            raise ConfigError(message, f"trainer.{key}")


def check_images(trainer: TrainerConfig, auxiliary: AuxiliaryPlan, datasets: Datasets) -> None:
    vision = auxiliary.policy.description.vision
    if trainer.train_vision and not datasets.train.has_media:
        raise ConfigError("is set, but data.train has no images.", "trainer.train_vision")
    if not (vision and datasets.train.has_media):
        return
    if trainer.sample_generations:
        raise ConfigError("answers only prompts of text. Use `elm generate --input`.", "trainer.sample_generations")
    for name, model in auxiliary.models.items():  # A reference or a teacher receives the policy's image tiles.
        if model.description.vision is None or model.description.vision.form != vision.form:
            raise ConfigError("does not read images as the model does, but the data has some.", name)
