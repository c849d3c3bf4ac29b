"""From a config to a `TrainPlan`, for `elm train` and `elm plan` alike. It reads no weights and runs no user code."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from elm.builders.companions import CompanionsPlan, check_companions, check_same_images, resolve_companions
from elm.builders.custom_loss import with_loss
from elm.builders.description import CLASSIFICATION, describe_model
from elm.builders.fit import Fit
from elm.builders.head import choose_head, choose_tags, with_problem_type
from elm.builders.identity import with_choices
from elm.builders.mesh import announce_mesh, initial_layout, layout_of
from elm.builders.migration import (
    COMMIT_PREFIX,
    VERSION,
    stored_commits,
    version_of,
    with_stored_router_weight,
)
from elm.builders.model import ModelPlan, resolve_on_layout
from elm.builders.new_tokens import require_whole_characters
from elm.builders.objective import (
    build_objective,
    for_checkpoint,
    with_learning_rate,
    with_objective_settled,
    with_router_weight,
)
from elm.builders.reading import explaining_refusals, reading_identity
from elm.builders.result import as_recorded
from elm.builders.rollouts import resolve_rollouts
from elm.builders.samples import resolve_samples
from elm.builders.schedule import with_schedule_checked
from elm.builders.speech import SPEECH, speech_objective
from elm.builders.tokenizer import load_chat, resolve_portable
from elm.builders.trainable import check_trainable
from elm.builders.trainer import TrainInputs, TrainPlan
from elm.builders.vision import check_images, with_trained_vision
from elm.config import RunConfig, TrainerConfig
from elm.console import notice, warn
from elm.data import Chat, Datasets, load_datasets
from elm.data.cache import DEFAULT_WINDOW
from elm.data.sources.revisions import hub_commits, with_commits
from elm.errors import ConfigError
from elm.infer.pair_template import require_plain_pairs
from elm.train.objectives.base import Loss, Objective
from elm.train.objectives.classification import Classification
from elm.train.run_directory import RunDirectory
from elm.train.schedule import total_steps


def resolve_training(
    config: RunConfig, train_rows: Any = None, eval_rows: Any = None, *, dry_run: bool = False, loss: Loss | None = None
) -> TrainPlan:
    """Decide each `auto` and check the whole run. A `dry_run` need not fit in memory, and need not have data."""
    directory = RunDirectory(Path(config.trainer.save_directory))
    version = version_of(directory)
    if version == VERSION:
        config = as_recorded(config)
    config = with_objective_settled(with_choices(config, directory.record.get("choices", {})))
    description = with_trained_vision(describe_model(config.model), config.trainer)
    config = with_stored_router_weight(with_router_weight(config, description), description, directory)
    if description.task == SPEECH:
        objective: Objective = speech_objective(config, description)
    else:
        objective = for_checkpoint(build_objective(config.trainer, description.task), description)
    config = with_learning_rate(config)
    has_only_classes = version == 1
    if isinstance(objective, Classification) and len(description.labels) == 1 and not has_only_classes:
        objective = replace(objective, one_logit=True)
    layout = initial_layout(config.sharding)
    from_config = [purpose for purpose, rows in {"train": train_rows, "eval": eval_rows}.items() if rows is None]
    commits = hub_commits(config.data, from_config, stored_commits(directory))
    config = config.model_copy(update={"data": with_commits(config.data, commits)})
    load_data = partial(_load_datasets, config, directory, objective, train_rows, eval_rows)
    open_chat = partial(load_chat, conventions=config.trainer.conventions)

    # Data are read last, as that is slow, unless they decide the size of the model's head or of a sequence.
    chat, datasets = None, None
    has_data = not dry_run or config.data.train is not None or train_rows is not None
    if isinstance(objective, Classification):
        chat = open_chat(config.model, description)
        datasets = load_data(chat)
        problem, objective, labels = choose_head(config, description, objective, datasets, has_only_classes)
        config = with_problem_type(config, description, problem)
        description = describe_model(config.model, labels)
        if version == VERSION:
            require_plain_pairs(chat, description)
    elif description.task == CLASSIFICATION:  # A reward model.
        description = describe_model(config.model, description.labels if len(description.labels) == 1 else ("reward",))
    elif description.task == "token-classification" and has_data:
        datasets = load_data(chat := open_chat(config.model, description))
        description = describe_model(config.model, choose_tags(description, datasets))

    loss_fingerprint = ""
    if loss is not None:
        objective, loss_fingerprint = with_loss(objective, loss, description)
    model = resolve_on_layout(config, description, layout, training=True)
    model = _with_offload(config.trainer, model)
    sharding = config.sharding.model_copy(update={"distributed": None})
    config = config.model_copy(update={"loader": model.loader, "sharding": sharding})
    companions = resolve_companions(config, objective, model)
    check_trainable(config, model)
    length = min(max(DEFAULT_WINDOW, objective.encoder.reserved + 1), description.spec.max_positions)
    if has_data and config.trainer.max_length == "auto":
        if not dry_run:  # What does not fit at the shortest length is refused before the data are read.
            shortest = with_choices(config, {"trainer.max_length": length})
            shortest, placed, beside = _on_best_mesh(shortest, objective, model, companions)
            _fit_of(shortest, objective, placed, beside).require()
        chat = chat or open_chat(config.model, description)
        check_companions(companions, model, chat)
        datasets = datasets or load_data(chat)
        length = datasets.train.max_length
        if (smaller := _with_usual_step(config, objective, length, layout.mesh.size)) is not config:
            config, datasets = smaller, _load_datasets(smaller, directory, objective, train_rows, eval_rows, chat)
    config = with_choices(config, {"trainer.max_length": length})
    config, model, companions = _on_best_mesh(config, objective, model, companions)
    if sharding.axis_dims == "auto":
        announce_mesh(config.sharding)
    _check_model(config, model)

    fit = _fit_of(config, objective, model, companions)
    config = _with_gradient_checkpointing(config, fit)
    fit = replace(fit, config=config)
    if not dry_run:
        fit.require()

    inputs = None
    if has_data:
        if datasets is None or chat is None:
            chat = open_chat(config.model, description)
            check_companions(companions, model, chat)
        if version == VERSION:
            require_whole_characters(config.model, chat.tokenizer)
        rollout_engine = resolve_rollouts(config, model) if "rollout" in objective.needs else None
        datasets = datasets or load_data(chat)
        config = with_schedule_checked(config, objective, datasets)
        check_images(config.trainer, description, datasets)
        if datasets.train.has_media:
            check_same_images(companions, model)
        reading = reading_identity(directory, datasets.train, total_steps(config.trainer, datasets.train))
        portable = resolve_portable(config.model, description, chat, datasets.train.rewrites)
        samples = resolve_samples(config, model, datasets.train)
        identity = reading | {"objective.fingerprint": loss_fingerprint}
        identity |= {COMMIT_PREFIX + name: commit for name, commit in commits.items()}
        inputs = TrainInputs(chat, datasets, rollout_engine, samples, portable, identity)
    return TrainPlan(config, directory, objective, model, companions, fit, inputs)


def _load_datasets(
    config: RunConfig, directory: RunDirectory, objective: Objective, train_rows: Any, eval_rows: Any, chat: Chat
) -> Datasets:
    trainer = config.trainer
    size = objective.examples_per_step(trainer.total_batch_size * trainer.gradient_accumulation_steps)
    with explaining_refusals(directory):
        return load_datasets(
            config.data, trainer, chat, objective.encoder, size=size, train_rows=train_rows, eval_rows=eval_rows
        )


def _with_usual_step(config: RunConfig, objective: Objective, length: int, devices: int) -> RunConfig:
    """Packing fills every sequence, so one long row would make each step larger, and leave the run fewer updates."""
    trainer = config.trainer
    if not (trainer.packing and objective.encoder.packs) or "total_batch_size" in trainer.model_fields_set:
        return config
    size = max(round(trainer.total_batch_size * DEFAULT_WINDOW / length), devices)
    if size >= trainer.total_batch_size:
        return config
    notice(f"Chose trainer.total_batch_size={size}, so that a step has its usual count of tokens.")
    trainer = trainer.model_copy(update={"total_batch_size": size, "max_length": length})
    return config.model_copy(update={"trainer": trainer})


def _with_offload(trainer: TrainerConfig, model: ModelPlan) -> ModelPlan:
    if trainer.offload and model.layout.platform == "cpu":
        notice("trainer.offload has no effect on a CPU, where everything is in host memory.")
        return model
    if "optimizer" in trainer.offload and model.loader.dtype == "fp16":
        raise ConfigError("cannot hold the optimizer in fp16, which undoes some steps. Use bf16.", "trainer.offload")
    return replace(model, offload_activations="activations" in trainer.offload)


def _fit_of(config: RunConfig, objective: Objective, model: ModelPlan, companions: CompanionsPlan) -> Fit:
    frozen = {name: plan.abstract() for name, plan in companions.models.items()}
    policy = model.abstract(config.trainer.lora)
    beside = (each for name, each in frozen.items() if name not in companions.own_mesh)
    return Fit(
        config,
        policy,
        on_same_mesh=(*beside, *companions.originals(policy)),
        on_own_mesh=tuple(each for name, each in frozen.items() if name in companions.own_mesh),
        rows_per_example=objective.rows_per_example,
    )


def _on_best_mesh(
    config: RunConfig, objective: Objective, model: ModelPlan, companions: CompanionsPlan
) -> tuple[RunConfig, ModelPlan, CompanionsPlan]:
    if config.sharding.axis_dims != "auto":
        return config, model, companions
    remat = config.trainer.gradient_checkpointing is not False
    sharding = _fit_of(config, objective, model, companions).best_mesh(remat=remat)
    layout = layout_of(sharding)
    return config.model_copy(update={"sharding": sharding}), replace(model, layout=layout), companions.on_layout(layout)


def _with_gradient_checkpointing(config: RunConfig, fit: Fit) -> RunConfig:
    if config.trainer.gradient_checkpointing != "auto":
        return config
    remat = fit.needs_recomputation()
    notice(f"Chose trainer.gradient_checkpointing={str(remat).lower()}.")
    return with_choices(config, {"trainer.gradient_checkpointing": remat})


def _check_model(config: RunConfig, model: ModelPlan) -> None:
    trainer = config.trainer
    positions = model.description.spec.max_positions
    if trainer.sequence_length > positions:
        warn(f"trainer.max_length is {trainer.max_length}, and the model was made for {positions} positions.")
    batch_shards = model.layout.ways("batch")
    if trainer.total_batch_size % batch_shards:
        notice(
            f"trainer.total_batch_size {trainer.total_batch_size} does not divide over "
            f"{batch_shards} devices, so batches are padded with rows of no weight."
        )
