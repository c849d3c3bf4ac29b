"""One file for each family. Each defines `FAMILY`."""

from collections.abc import Mapping
from typing import Any

from elm.errors import CheckpointError


def require(config: Mapping[str, Any], *keys: str) -> None:
    """For keys that transformers' config class allows to be null, though the model needs a value."""
    for key in keys:
        if config.get(key) is None:
            raise CheckpointError(f"its config.json has no value for {key}. Set model.config_overrides.{key}.")
