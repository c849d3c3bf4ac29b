"""The banks of adapters that an engine's model has."""

from flax import nnx

from elm.layers.linear import Linear
from elm.layers.lora_bank import LoraBank
from elm.models.base import AnyModel, Model, shallow_copy


def banks_of(model: Model) -> dict[tuple[str, ...], LoraBank]:
    """By the paths of the layers that they adapt."""
    linears = (part for part in model.parts() if isinstance(part.module, Linear))
    return {part.paths: part.module.bank for part in linears if part.module.bank is not None}


def with_banks(model: AnyModel, banks: dict[tuple[str, ...], LoraBank]) -> AnyModel:
    """A model that shares the weights of `model`, which stays as it is."""
    if not banks:
        return model
    model = shallow_copy(model)
    for part in model.parts():
        if part.paths in banks:
            part.module.bank = nnx.data(banks[part.paths])
    return model
