"""Resume a stored run as it began, whatever the defaults are now.

Behaviour that has no config key is a field of `Conventions`. Two lower modules also know the files of elm 0.1:
`elm.provenance` reads results without `elm.json`, and `elm.runs.steps` reads checkpoints without checksums.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, replace
from itertools import islice
from pathlib import Path
from typing import Any

from elm.config import RunConfig, TrainerConfig
from elm.config.conventions import Conventions
from elm.data.sources.hub import with_commits
from elm.errors import ConfigError, DataError
from elm.models.description import Description
from elm.runs.folder import RunDirectory, run_of

VERSION_KEY, VERSION = "data.reading", 3
"""The identity's entry for the defaults that a run began with. Versions 1 and 2 are both of elm 0.1."""
COMMIT_PREFIX = "data.commit."
_ROUTER_WEIGHT = "trainer.router_aux_loss_coef"
# They had fixed defaults before version 3, so the identity holds them and the record's `choices` do not.
_AUTO_KEYS = ("trainer.max_length", "trainer.learning_rate")
_BEFORE_VERSION_3 = Conventions(**{field.name: False for field in fields(Conventions)})

OLD_EVAL_DEFAULTS = {"max_length": 512}
"""What the `config.yaml` of a run of elm 0.1 holds although its user did not set it."""


def version_of(directory: RunDirectory) -> int:
    """Return the current version if the folder holds no run. Version 1 did not record itself."""
    return directory.identity.get(VERSION_KEY, 1) if directory.identity else VERSION


def is_old(run: Path) -> bool:
    """Whether elm 0.1 began the run."""
    return version_of(RunDirectory(run)) < VERSION


def uses_old_run(config: RunConfig, *, training: bool) -> bool:
    """Whether the config resumes a run of elm 0.1, or uses the checkpoint or the adapter of one."""
    resumed = Path(config.trainer.save_directory) if training else None
    return any(map(is_old, filter(None, (resumed, run_of(config.model.checkpoint), run_of(config.model.adapter)))))


def old_tokenizer(run: Path) -> str | None:
    """Return the folder whose tokenizer splits text as elm 0.1 did for this run, if that version began it."""
    return str(run / "model") if is_old(run) and (run / "model" / "tokenizer.json").is_file() else None


def with_old_names(settings: dict[str, Any]) -> dict[str, Any]:
    """`dapo` was GRPO's only loss in elm 0.1, whose runs record no `loss_type`, so an identity never names it."""
    return settings | {"trainer.loss_type": None} if settings["trainer.loss_type"] == "dapo" else settings


def version_1_layers(sizes: Mapping[str, int], layers: Iterable[int]) -> dict[str, list[int]]:
    """Deal `layers` out to stored stacks of these sizes. The first checkpoint format stacked them in order."""
    remaining = iter(sorted(layers))
    return {name: list(islice(remaining, size)) for name, size in sizes.items()}


def with_choices(config: RunConfig, choices: Mapping[str, Any]) -> RunConfig:
    """Put `choices` wherever the config says `auto`."""
    for key, value in choices.items():
        name, field = key.split(".")
        if getattr(getattr(config, name), field) == "auto":
            config = config.replace_in(name, **{field: value})
    return config


def stored_commits(directory: RunDirectory) -> dict[str, str]:
    identity = directory.identity
    return {key.removeprefix(COMMIT_PREFIX): value for key, value in identity.items() if key.startswith(COMMIT_PREFIX)}


def as_run_began(config: RunConfig, directory: RunDirectory | None = None) -> RunConfig:
    """Fill in what the stored run chose or assumed, wherever the config does not say."""
    directory = directory or RunDirectory(Path(config.trainer.save_directory))
    identity = directory.identity
    config = with_choices(config, {key: identity[key] for key in _AUTO_KEYS if key in identity})
    trainer, data = config.trainer, with_commits(config.data, stored_commits(directory))
    if "total_batch_size" not in trainer.model_fields_set and (size := identity.get("trainer.total_batch_size")):
        trainer = trainer.replace(total_batch_size=size)
    if (version := version_of(directory)) < 3:
        trainer = trainer.with_conventions(replace(_BEFORE_VERSION_3, detects_problem_type=version > 1))
        if data.on_false_label == "refuse":
            data = data.replace(on_false_label="train")
    return config.replace(trainer=trainer, data=data)


def with_stored_router_weight(config: RunConfig, description: Description, directory: RunDirectory) -> RunConfig:
    """Keep the router loss weight of a run before version 3, which took it from the checkpoint's `config.json`."""
    router = description.spec.router
    if version_of(directory) >= 3 or router is None or router.balance_weight is None:
        return config
    given, default = config.trainer.router_aux_loss_coef, TrainerConfig().router_aux_loss_coef
    if given not in (default, router.balance_weight):
        raise ConfigError(f"is {given}, but the run in {directory.path} has {router.balance_weight}.", _ROUTER_WEIGHT)
    return config.replace_in("trainer", router_aux_loss_coef=router.balance_weight)


@contextmanager
def explaining_data_errors(directory: RunDirectory) -> Iterator[None]:
    """Explain a `DataError` in a run of elm 0.1, which trained on some rows that are now refused."""
    try:
        yield
    except DataError as error:
        if version_of(directory) == VERSION:
            raise
        cause = f"{directory.path} holds a run of elm 0.1, which read its data less strictly."
        raise DataError(f"{error} {cause}{how_to_export(directory)}") from error


def how_to_export(directory: RunDirectory) -> str:
    if not (step := directory.saved_step):
        return ""
    return f" `elm export {directory.checkpoints / str(step)} --out FOLDER` writes what it has learned."
