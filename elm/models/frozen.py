"""The weights that `trainer.frozen` names. Like any buffer, they get no gradient and no optimizer state."""

import re

from flax import nnx

from elm.errors import ConfigError
from elm.layers.weights import Buffer, Frozen, FrozenLoraParam, Saved, SavedBuffer, retype
from elm.models.base import Model
from elm.models.parameters import Parameter, split_runs


def frozen_tensors(model: Model, pattern: str) -> set[str]:
    names = [name for parameter in model.parameters() for name in parameter.names]
    search, spellings = re.compile(pattern).search, model.description.spellings
    if chosen := {name for name in names if any(map(search, spellings(name)))}:
        return chosen
    tied = " Its head is its token table, and has that name." if model.tied_table is not None else ""
    examples = f"{names[0]} and {names[len(names) // 2]}"
    raise ConfigError(f"{pattern!r} matches no weight. This model's are named like {examples}.{tied}", "trainer.frozen")


def freeze(model: Model, chosen: set[str]) -> None:
    """A stack of which only some layers are chosen is split first."""
    split_runs(model, model.description, chosen)
    for parameter in list(model.parameters()):
        if taken := [name for name in parameter.names if name in chosen]:
            if left := [name for name in parameter.names if name not in chosen]:
                raise ConfigError(
                    f"takes only one of {taken[0]} and {left[0]}. Match all of a layer's experts or none.",
                    "trainer.frozen",
                )
            _freeze(parameter)


def _freeze(parameter: Parameter) -> None:
    module, attribute = parameter.module, parameter.attribute
    if not isinstance(parameter.variable, Buffer):
        retype(module, attribute, SavedBuffer if isinstance(parameter.variable, Saved) else Frozen)
    if attribute != "weight":
        return
    for adapter in filter(None, (getattr(module, "lora", None), getattr(module, "token_rows", None))):
        for name in [name for name, value in vars(adapter).items() if isinstance(value, nnx.LoRAParam)]:
            retype(adapter, name, FrozenLoraParam)
