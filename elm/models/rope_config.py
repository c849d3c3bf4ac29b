"""Rotary settings from a `config.json`."""

from dataclasses import fields
from typing import Any

from elm.errors import CheckpointError
from elm.ops.rope import Llama3Rope, Rope

KINDS: dict[str, type[Rope]] = {"default": Rope, "llama3": Llama3Rope}


def read_rope(config: dict[str, Any], head_size: int) -> Rope:
    """transformers has by now moved `rope_theta` and `rope_scaling` into `rope_parameters`."""
    parameters = config["rope_parameters"]
    name = parameters["rope_type"]
    if name not in KINDS:
        raise CheckpointError(f"its rope scaling {name!r} is not one of {', '.join(KINDS)}.")
    settings = {**parameters, "size": head_size, "theta": parameters["rope_theta"]}
    return KINDS[name](**{field.name: settings[field.name] for field in fields(KINDS[name])})
