"""Checking a config's inputs with no accelerator and no network: its files, reward functions, model and rows."""

import glob
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from pydantic import BaseModel

from elm.config import AuxiliaryModelConfig, RunConfig, ShardingConfig
from elm.config.document import Key, dotted, walk
from elm.config.schema.base import PathRole
from elm.config.shapes import Shape
from elm.console import notice, quietly
from elm.errors import ConfigError
from elm.hub import OutOfReachError
from elm.process import owns_process

_UNCHECKED = "so the model and the rows are not checked. `elm plan` checks them."
_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?(@.+)?")
_HUB_GGUF = re.compile(r"\w[\w.-]*/[\w.-]+(/.+)?\.gguf", re.IGNORECASE)
_FILE_SUFFIX = re.compile(r"\.(jsonl?|ndjson|[ct]sv|xls[xm]|parquet|txt|md|gz|jinja2?|j2|ya?ml|gguf)$", re.IGNORECASE)


def check_files(config: BaseModel, skipped: Collection[Key] = ()) -> None:
    """Refuse a file or folder that does not exist, unless its name may be a hub id."""
    for key, name in inputs_of(config):
        # A glob is absolute once it has matched.
        if key in skipped or os.path.exists(name) or (os.path.isabs(name) and glob.has_magic(name)):  # noqa: PTH110, PTH117
            continue
        if not (_HUB_GGUF.fullmatch(name) or (_HUB_ID.fullmatch(name) and not _FILE_SUFFIX.search(name))):
            message = f"names {name}, which does not exist in the working directory or beside the config."
            raise ConfigError(message, dotted(key))


def check_training(config: RunConfig) -> None:
    """Make the checks of `elm train` that depend neither on this machine's devices nor on a download."""
    check_files(config)
    check_training_inputs(config)
    if elsewhere := next(filter(_needs_download, inputs_of(config)), None):
        notice(f"{elsewhere[1]} is not on this machine, {_UNCHECKED}")
        return
    if owns_process():  # The libraries read these when they are first imported.
        os.environ |= {"JAX_PLATFORMS": "cpu", "HF_HUB_OFFLINE": "1"}
    from elm.builders.mesh import start_backend
    from elm.builders.training import resolve_training

    # Any mesh passes, since the run may be meant for another machine.
    local = {
        name: section.replace(sharding=None) for name, section in config if isinstance(section, AuxiliaryModelConfig)
    }
    config = config.replace(sharding=ShardingConfig(), **local)
    start_backend(config.sharding)
    try:
        with quietly():
            plan = resolve_training(config, dry_run=True)
            plan.check_rewards()
            plan.check_folder()
    except OutOfReachError:
        notice(f"A model is only partly downloaded, {_UNCHECKED}")


def _needs_download(found: tuple[Key, str]) -> bool:
    key, name = found
    if os.path.isabs(name) or key[-1] == "chat_template":  # noqa: PTH117
        return False
    from huggingface_hub import constants

    # A dataset's commit is always looked up.
    return key[0] == "data" or not Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}").is_dir()


def inputs_of(config: BaseModel) -> Iterator[tuple[Key, str]]:
    shape = Shape.of(type(config))
    for key, name in walk(config.model_dump(mode="json", exclude_defaults=True)):
        if isinstance(name, str) and shape.at(key).marked(PathRole.INPUT):
            yield key, name


def check_training_inputs(config: RunConfig) -> None:
    from elm.rewards import check_rewards

    if config.data.train is None:
        raise ConfigError("is not set. Name a file, a glob or a hub dataset.", "data.train")
    check_rewards(config.trainer.rewards or (), "trainer.rewards")
