"""From a config to a `TrainPlan`, for `elm train` and `elm plan` alike. It reads no weights and runs no user code."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax

from elm.builders.auxiliary import AuxiliaryPlan, check_auxiliary, resolve_auxiliary, resolve_rollouts, resolve_samples
from elm.builders.checks import check_images, check_trainable, with_schedule_checked
from elm.builders.description import describe_model, require_whole_characters, with_labels
from elm.builders.export import resolve_portable
from elm.builders.mesh import Fit, announce_mesh, initial_layout, layout_of
from elm.builders.model import ModelPlan, resolve_on_layout
from elm.builders.trainer import TrainInputs, TrainPlan
from elm.config import RunConfig, TrainerConfig
from elm.console import notice, notice_once, warn
from elm.data import Datasets, load_datasets
from elm.data.cache import DEFAULT_WINDOW
from elm.data.chat.template import Chat
from elm.data.sources import Rows
from elm.data.sources.hub import hub_commits, with_commits
from elm.errors import ConfigError
from elm.formats.checkpoint import open_checkpoint
from elm.models.description import Description
from elm.runs.folder import RunDirectory
from elm.runs.identity import data_identity
from elm.runs.migration import (
    as_run_began,
    explaining_data_errors,
    is_old,
    stored_commits,
    with_choices,
    with_stored_router_weight,
)
from elm.runs.result import as_recorded
from elm.tasks import task_for_objective
from elm.tasks.base import Head
from elm.train.objectives.base import Loss, Objective

_PRETRAINING_RATE = 3e-4


_DUMMY_ITEMS = 5


class _Placed(NamedTuple):
    """A run's models on their mesh, with the config that says what was chosen for them."""

    config: RunConfig
    model: ModelPlan
    auxiliary: AuxiliaryPlan
    fit: Fit
    chose_mesh: bool


def resolve_training(
    config: RunConfig,
    train_rows: Rows | None = None,
    eval_rows: Rows | None = None,
    *,
    dry_run: bool = False,
    loss: Loss | None = None,
    rewards: Sequence[Callable[..., Any]] = (),
) -> TrainPlan:
    """Decide each `auto` and check the whole run. A `dry_run` need not fit in memory, and need not have data."""
    if config.pipeline is not None:
        raise ConfigError("make this a pipeline. Run it with `elm run`, or in Python with `elm.run`.", "stages")

    # The checkpoint.
    directory = RunDirectory(Path(config.trainer.save_directory))
    recorded = config if is_old(directory.path) else as_recorded(config)
    settled, description = describe_for_training(with_choices(recorded, directory.record.get("choices", {})))

    # The task.
    settled = with_stored_router_weight(_with_router_weight(settled, description), description, directory)
    settled = with_learning_rate(settled)
    objective = description.task.objective(settled, description)
    description = with_labels(settled.model, description, objective.labels(description))
    if loss is not None:
        _require_takes_loss(objective, loss)
    # Tokenizing is slow, so what cannot train at all, or not at the shortest length, is refused before it.
    shortest = min(max(DEFAULT_WINDOW, objective.encoder.reserved + 1), description.spec.max_positions)
    assumed = with_choices(settled, {"trainer.max_length": shortest})
    placed = _place(assumed, description, objective, dry_run, rewards)
    if dry_run and settled.data.train is None and train_rows is None:
        placed = _announced(placed)
        return TrainPlan(placed.config, directory, objective, placed.model, placed.auxiliary, placed.fit, None)

    # The data, which decide the sequence length and the head.
    chat = description.task.load_chat(settled.model, description, settled.trainer.conventions)
    check_auxiliary(placed.auxiliary, chat)
    if settled.trainer.conventions.strict_checks:
        require_whole_characters(settled.model, chat.tokenizer)
    from_config = [purpose for purpose, rows in {"train": train_rows, "eval": eval_rows}.items() if rows is None]
    commits = hub_commits(settled.data, from_config, stored_commits(directory))
    pinned = settled.replace(data=with_commits(settled.data, commits))
    sized, datasets = _load_data(pinned, objective, chat, train_rows, eval_rows)
    head = description.task.fit_head(sized, description, objective, chat, datasets)
    fitted, labelled = _with_head(sized, description, head)
    objective, loss_fingerprint = (head.objective, "") if loss is None else _with_loss(head.objective, loss, labelled)

    # The mesh.
    if (fitted, labelled) != (assumed, description):
        placed = _place(fitted, labelled, objective, dry_run, rewards)
    placed = _announced(placed)

    # The plan.
    config, model = with_schedule_checked(placed.config, objective, datasets), placed.model
    check_images(config.trainer, placed.auxiliary, datasets)
    inputs = TrainInputs(
        chat,
        datasets,
        resolve_rollouts(config, model, placed.fit) if "rollout" in objective.needs else None,
        resolve_samples(config, model, datasets.train),
        resolve_portable(config.model, labelled, chat, datasets.train.rewrites),
        data_identity(directory, datasets.train, commits) | {"objective.fingerprint": loss_fingerprint},
    )
    return TrainPlan(config, directory, objective, model, placed.auxiliary, placed.fit, inputs)


def describe_for_training(config: RunConfig) -> tuple[RunConfig, Description]:
    """Settle the task and the objective, which imply one another, and give the settings the defaults that suit them."""
    config = as_run_began(config)
    checkpoint = open_checkpoint(config.model.name_or_path, config.model.revision)
    if config.model.task == "auto":
        config = config.replace_in("model", task=task_for_objective(checkpoint, config.trainer.trainer_type))
    description = describe_model(config.model, checkpoint)
    length, limit = config.trainer.max_length, description.spec.max_positions
    if description.spec.embedding.first_position is not None and length != "auto" and length > limit:
        notice(f"Chose trainer.max_length={limit}, as the model has learned only that many positions.")
        config = config.replace_in("trainer", max_length=limit)
    config = description.task.training_config(config, description)
    return config.replace_in("trainer", **config.trainer.objective_settings), description


def with_learning_rate(config: RunConfig) -> RunConfig:
    trainer = config.trainer
    if trainer.learning_rate != "auto":
        return config
    rate = trainer.objective_defaults.learning_rate
    if trainer.lora is not None:
        rate *= 10  # As TRL's manual advises.
    elif config.model.from_scratch:
        rate = _PRETRAINING_RATE
    if trainer.optimizer == "lion":  # Each of Lion's updates has the full size of the learning rate.
        rate /= 5
    rate = float(f"{rate:.3g}")
    notice(f"Chose trainer.learning_rate={rate:g}.")
    return config.replace(trainer=trainer.replace(learning_rate=rate))


def _with_router_weight(config: RunConfig, description: Description) -> RunConfig:
    """Use an overridden load-balancing weight. The checkpoint's own was for pretraining, and is ignored."""
    key, router, given = "router_aux_loss_coef", description.spec.router, config.trainer.router_aux_loss_coef
    is_default = given == TrainerConfig().router_aux_loss_coef
    if router is None or router.balance_weight is None:
        if given and not is_default:
            raise ConfigError("is set, but this model has no load-balancing loss. Remove it.", f"trainer.{key}")
        return config
    if key not in str(config.model.config_overrides) or given == router.balance_weight:
        return config
    if not is_default:
        raise ConfigError("differs from the one in model.config_overrides. Remove that one.", f"trainer.{key}")
    return config.replace_in("trainer", **{key: router.balance_weight})


def _load_data(
    config: RunConfig, objective: Objective, chat: Chat, train_rows: Rows | None, eval_rows: Rows | None
) -> tuple[RunConfig, Datasets]:
    """Return the datasets, and the config with the sequence length and the batch size that they got."""

    def load(trainer: TrainerConfig) -> Datasets:
        size = objective.examples_per_step(trainer.total_batch_size * trainer.gradient_accumulation_steps)
        with explaining_data_errors(RunDirectory(Path(trainer.save_directory))):
            return load_datasets(
                config.data, trainer, chat, objective.encoder, size=size, train_rows=train_rows, eval_rows=eval_rows
            )

    trainer, datasets = config.trainer, load(config.trainer)
    sized = config.replace_in("trainer", max_length=datasets.train.max_length)
    is_free = trainer.max_length == "auto" and "total_batch_size" not in trainer.model_fields_set
    # Packing fills every sequence, so one long row would make each step larger, and leave the run fewer updates.
    devices = initial_layout(config.sharding).mesh.size
    size = max(round(trainer.total_batch_size * DEFAULT_WINDOW / datasets.train.max_length), devices)
    if not (is_free and trainer.packing and objective.encoder.packs) or size >= trainer.total_batch_size:
        return sized, datasets
    notice(f"Chose trainer.total_batch_size={size}, so that a step has its usual count of tokens.")
    sized = sized.replace_in("trainer", total_batch_size=size)
    return sized, load(sized.trainer)


def _with_head(config: RunConfig, description: Description, head: Head) -> tuple[RunConfig, Description]:
    """Apply the head's labels. The problem type becomes an override, so it reaches `config.yaml` and every export."""
    if head.problem_type is not None:
        notice(f"Chose model.config_overrides.problem_type={head.problem_type}, from the labels.")
        overrides = config.model.config_overrides | {"problem_type": head.problem_type}
        config = config.replace_in("model", config_overrides=overrides)
        description = describe_model(config.model, description.checkpoint)
    return config, with_labels(config.model, description, head.labels)


def _require_takes_loss(objective: Objective, loss: Loss) -> None:
    if not callable(loss):
        raise ConfigError(f"objective must be a function, but is {loss!r:.100}.")
    if not hasattr(objective, "loss"):
        raise ConfigError("objective replaces the loss of sft on text, of classification or of dpo, and of no other.")


def _with_loss(objective: Objective, loss: Loss, description: Description) -> tuple[Objective, str]:
    """Try a user's loss on dummy values. Return the objective with it, and a fingerprint of what it computes."""
    arguments = objective.loss_arguments(description, _DUMMY_ITEMS)
    try:
        values = jax.jit(loss)(*arguments)
    except (TypeError, ValueError, IndexError) as error:
        shapes = " and ".join(str(argument.shape) for argument in arguments)
        raise ConfigError(f"objective failed under jax.jit on arrays of the shapes {shapes}: {error}") from error
    if (shape := getattr(values, "shape", type(values).__name__)) != (_DUMMY_ITEMS,):
        raise ConfigError(f"objective must return a loss for each of its {_DUMMY_ITEMS} items, but gave {shape}.")
    # It keeps few digits, as processors round differently.
    return replace(objective, loss=loss), f"{float(values.sum()):.4g}"  # type: ignore[type-var]


def _place(
    config: RunConfig,
    description: Description,
    objective: Objective,
    dry_run: bool,
    rewards: Sequence[Callable[..., Any]],
) -> _Placed:
    """Plan the run's models, choose their mesh, and check that they can train and fit."""
    trainer = config.trainer
    if trainer.train_vision and not (description.vision and description.is_decoder):
        raise ConfigError(f"is for image-text-to-text, but the task is {description.task}.", "trainer.train_vision")
    model = resolve_on_layout(config, description, initial_layout(config.sharding), training=True)
    model = _with_offload(trainer, model)
    config = config.replace(loader=model.loader).replace_in("sharding", distributed=None)
    auxiliary = resolve_auxiliary(config, objective, model, rewards)
    fit = _fit_of(config, objective, model, auxiliary)
    check_trainable(config, fit.model)
    if is_auto := config.sharding.axis_dims == "auto":
        mesh = fit.best_mesh(remat=trainer.gradient_checkpointing is not False)
        config, layout = config.replace(sharding=mesh), layout_of(mesh)
        model, auxiliary = replace(model, layout=layout), auxiliary.on_layout(layout)
        fit = _fit_of(config, objective, model, auxiliary)
    if not dry_run:
        fit.require()
    return _Placed(config, model, auxiliary, fit, is_auto)


def _announced(placed: _Placed) -> _Placed:
    """Decide on gradient checkpointing, and tell the user what was chosen for the final length and mesh."""
    config, trainer, layout = placed.config, placed.config.trainer, placed.model.layout
    if placed.chose_mesh:
        announce_mesh(config.sharding)
    if trainer.sequence_length > (positions := placed.model.description.spec.max_positions):
        warn(f"trainer.max_length is {trainer.max_length}, but the model was made for {positions} positions.")
    if trainer.total_batch_size % layout.ways("batch"):
        notice(
            f"trainer.total_batch_size {trainer.total_batch_size} does not divide over "
            f"{layout.ways('batch')} devices, so batches are padded with rows of no weight."
        )
    if trainer.gradient_checkpointing == "auto":
        remat = placed.fit.needs_recomputation()
        notice(f"Chose trainer.gradient_checkpointing={str(remat).lower()}.")
        config = config.replace_in("trainer", gradient_checkpointing=remat)
    return placed._replace(config=config, fit=replace(placed.fit, config=config))


def _with_offload(trainer: TrainerConfig, model: ModelPlan) -> ModelPlan:
    if trainer.offload and model.layout.platform == "cpu":
        notice_once("trainer.offload has no effect on a CPU, where everything is in host memory.")
        return model
    if "optimizer" in trainer.offload and model.loader.dtype == "fp16":
        raise ConfigError("cannot hold the optimizer in fp16, which undoes some steps. Use bf16.", "trainer.offload")
    return replace(model, offload_activations="activations" in trainer.offload)


def _fit_of(config: RunConfig, objective: Objective, model: ModelPlan, auxiliary: AuxiliaryPlan) -> Fit:
    frozen = {name: plan.abstract() for name, plan in auxiliary.models.items()}
    policy = model.abstract(config.trainer.lora)
    beside = (other for name, other in frozen.items() if name not in auxiliary.own_mesh)
    return Fit(
        config,
        policy,
        on_same_mesh=(*beside, *auxiliary.originals(policy)),
        on_own_mesh=tuple(other for name, other in frozen.items() if name in auxiliary.own_mesh),
        rows_per_example=objective.rows_per_example,
    )
