"""From `inference.adapters` to a model that holds them all."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any

from elm.config import RunConfig
from elm.console import warn
from elm.data.tokenizer import template_of
from elm.errors import ConfigError, ElmError
from elm.formats.peft.banks import open_batchable, read_banks
from elm.formats.peft.folder import read_adapter_config, with_adapted_tower
from elm.hub import Repository
from elm.models.base import Model
from elm.models.lora import AnyModel, adapted_parts, with_banks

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


def check_differences(config: RunConfig, model: Model, tokenizer: Any) -> None:
    """Refuse an adapter that would meet other weights or prompts than it was trained on, unless the config asks so."""
    base = model.description.repository
    for name, path in config.inference.adapters.items():
        repository, key = Repository(path), f"{_KEY}.{name}"
        with_adapted_tower(repository, model.description)
        settings = read_adapter_config(repository)
        trained_on, revision = str(settings.get("base_model_name_or_path") or base.name), settings.get("revision")
        if PurePath(trained_on).name.lower() != PurePath(base.name).name.lower():
            # A name proves nothing, since a base may have been copied or quantized.
            warn(f"{key} was trained on {trained_on}, and is served on {base.name}.")
        is_same_repository = trained_on == base.name and not base.is_local and base.revision is None
        if is_same_repository and revision and Repository(base.name, revision).commit != base.commit:
            raise ConfigError(
                f"was trained on {base.name} at {revision}, which has changed since. "
                "Set model.revision to that, or to main for today's weights.",
                key,
            )
        template = template_of(repository)
        if template and not config.model.chat_template and _prompt(tokenizer, template) != _prompt(tokenizer, None):
            raise ConfigError(
                "was trained with another chat template than the base's, and all adapters share one. "
                "Choose it with model.chat_template, or serve this adapter alone as model.adapter.",
                key,
            )


def _prompt(tokenizer: Any, template: Any) -> str | None:
    """A short conversation, which a template that was only reworded renders alike."""
    turns = [{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")]
    template = template.get("default") if isinstance(template, dict) else template
    try:
        return tokenizer.apply_chat_template(turns, chat_template=template, add_generation_prompt=True, tokenize=False)
    except Exception:  # A template is a program, and can fail in any way. The base may have none.
        return None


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
