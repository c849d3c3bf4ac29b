"""The built-in families. Each file holds a line of related models, and `@family` declares each `model_type`."""

from collections.abc import Callable, Mapping
from typing import Any

from elm.errors import CheckpointError
from elm.layers.spec import ModelSpec
from elm.models import common
from elm.models.family import Family

SpecReader = Callable[..., ModelSpec]
Declare = Callable[[SpecReader], SpecReader]
BUILT_IN: dict[str, Family] = {}


def family(
    model_type: str, classes: Mapping[str, str], names: Mapping[str, str] = common.NAMES, **fields: Any
) -> Declare:
    """Declare a `Family` whose `architecture` is the decorated function. Its docstring goes into the manual."""

    def declare(read: SpecReader) -> SpecReader:
        BUILT_IN[model_type] = Family(model_type=model_type, architecture=read, names=names, classes=classes, **fields)
        return read

    return declare


def require(config: Mapping[str, Any], *keys: str) -> None:
    """Raise if a key is null, which transformers' config class allows although the model needs a value."""
    for key in keys:
        if config.get(key) is None:
            raise CheckpointError(f"its config.json has no value for {key}. Set model.config_overrides.{key}.")
