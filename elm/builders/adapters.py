"""From `inference.adapters` to a model that holds them all."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any

from elm.checkpoint.adapter_banks import read_banks
from elm.checkpoint.adapter_batchable import open_batchable
from elm.checkpoint.adapter_config import read_adapter_config
from elm.checkpoint.adapter_folder import with_adapted_tower
from elm.config import RunConfig
from elm.console import warn
from elm.data.tokenizer import template_of
from elm.errors import ConfigError, ElmError
from elm.hub import Repository
from elm.models.base import Model
from elm.models.lora import adapted_parts
from elm.models.lora_banks import AnyModel, with_banks

_KEY = "inference.adapters"


def with_abstract_adapters(config: RunConfig, model: AnyModel) -> AnyModel:
    """Check them, and give the model their shapes, so that its memory counts them."""
    adapters = config.inference.adapters
    if not adapters:
        return model
    if not model.description.is_decoder:
        raise ConfigError(f"is for models that continue a prompt, and this is {model.task}. Use model.adapter.", _KEY)
    if config.model.adapter is not None or adapted_parts(model):
        raise ConfigError(f"needs a base without an adapter. List model.adapter in {_KEY} too, or merge it.", _KEY)
    if (served := served_name(config)) in adapters:
        raise ConfigError("has the name under which the base is served. Rename one.", f"{_KEY}.{served}")
    return _with_adapters(adapters, model, load=False)


def with_loaded_adapters(adapters: Mapping[str, str], model: AnyModel) -> AnyModel:
    return _with_adapters(adapters, model, load=True) if adapters else model


def served_name(config: RunConfig) -> str:
    return config.inference.served_model_name or config.model.checkpoint or config.model.name_or_path


def announce_differences(adapters: Mapping[str, str], model: Model, tokenizer: Any) -> None:
    """Only warnings, since a base may have been copied or quantized, and a template reworded."""
    base = model.description.repository.name
    for name, path in adapters.items():
        repository = Repository(path)
        with_adapted_tower(repository, model.description)
        trained_on = str(read_adapter_config(repository).get("base_model_name_or_path") or base)
        if PurePath(trained_on).name.lower() != PurePath(base).name.lower():
            warn(f"{_KEY}.{name} was trained on {trained_on}, and is served on {base}.")
        if template_of(repository) not in (None, getattr(tokenizer, "chat_template", None)):
            warn(f"{_KEY}.{name} has a chat template of its own. All adapters use the base's, or model.chat_template.")


def _with_adapters(adapters: Mapping[str, str], model: AnyModel, *, load: bool) -> AnyModel:
    opened = []
    for name, path in adapters.items():
        with _blamed_on(name):
            opened.append(open_batchable(model, Repository(path)))
    return with_banks(model, read_banks(model, opened, load=load))


@contextmanager
def _blamed_on(name: str) -> Iterator[None]:
    try:
        yield
    except ElmError as error:
        raise ConfigError(f"cannot be served. {error}", f"{_KEY}.{name}") from error
