"""A model's weights on the host, as the tensors of a Hugging Face checkpoint."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from elm.checkpoint.effective import OWNER, fetch, merged_weight, packed_tensors
from elm.checkpoint.finite import checked_cast, require_finite
from elm.checkpoint.layout import for_export
from elm.checkpoint.quantized import ADAPTER_PARTS
from elm.layers.linear import Matrix
from elm.layers.moe import MoE
from elm.layers.weights import stack_shape
from elm.models.base import Model, shallow_copy
from elm.models.description import Description
from elm.models.parameters import Parameter, parameters_of
from elm.models.quantizer import QuantPlan


class _Piece(NamedTuple):
    """One layer or expert of a parameter."""

    parameter: Parameter
    place: tuple[int, ...]
    name: str


Reader = Callable[[_Piece], np.ndarray]


def model_tensors(model: Model, packed: QuantPlan = MappingProxyType({})) -> Iterator[tuple[str, np.ndarray]]:
    """The weights that the model computes with, by Hugging Face name. Only those in `packed` come as codes.

    Merging and unpacking give fp32, which is rounded to the parameters' type.
    """
    plain = []
    for parameter in _own_parameters(model, for_export(model.description)):
        if parameter.names[0].removesuffix(".weight") not in packed:
            plain.append(parameter)
            continue
        for place, name in zip(np.ndindex(stack_shape(parameter.variable)), parameter.names, strict=True):
            yield from packed_tensors(parameter.module, place, name, packed[name.removesuffix(".weight")]).items()
    yield from _assembled(plain, partial(_values, dtype=model.runtime.param_dtype))


def layer_tensors(model: Model) -> Iterator[tuple[Parameter, int | None, np.ndarray]]:
    """The weights that the model computes with, as elm holds them, unrounded. A layer's experts are one array."""
    for parameter in _own_parameters(model, model.description):
        places = np.ndindex(stack_shape(parameter.variable))
        pieces = [_Piece(parameter, place, name) for place, name in zip(places, parameter.names, strict=True)]
        layers = parameter.layers or (None,)
        count = len(pieces) // len(layers)
        for at, layer in enumerate(layers):
            values = [_values(piece, None) for piece in pieces[at * count : (at + 1) * count]]
            yield parameter, layer, np.stack(values) if "experts" in parameter.variable.axes else values[0]


def stored_tensors(parameters: Iterable[Parameter]) -> Iterator[tuple[str, np.ndarray]]:
    """Plain weights as they are, with no adapter merged in."""

    def read(piece: _Piece) -> np.ndarray:
        return require_finite(fetch(piece.parameter.variable.get_value(), piece.place), piece.name, OWNER)

    return _assembled(parameters, read)


def with_own_factors(model: Model) -> Model:
    """A copy in which the experts' gates have the factor that they share."""
    model = shallow_copy(model)
    for moe in [module for _, module in nnx.iter_modules(model) if isinstance(module, MoE) and module.spec.gated]:
        if (lora := moe.gate_experts.lora) is not None and lora.a is None:
            assert moe.up_experts.lora is not None
            lora.a = moe.up_experts.lora.a.copy()
    return model


def _assembled(parameters: Iterable[Parameter], read: Reader) -> Iterator[tuple[str, np.ndarray]]:
    pieces_of: dict[str, list[_Piece]] = defaultdict(list)
    for parameter in parameters:
        places = np.ndindex(stack_shape(parameter.variable))
        for place, name, tensor in zip(places, parameter.names, parameter.tensors, strict=True):
            pieces_of[tensor].append(_Piece(parameter, place, name))
    for tensor, pieces in pieces_of.items():
        yield tensor, _assemble(pieces, read)


def _assemble(pieces: list[_Piece], read: Reader) -> np.ndarray:
    tensor: Any = None
    for piece in pieces:
        values, rule = read(piece), piece.parameter.rules.get(piece.name)
        if rule is None:
            return values
        shape, index = rule.locate(values.shape)
        tensor = np.zeros(shape, values.dtype) if tensor is None else tensor
        tensor[index] = rule.store(values)
    return tensor


def _values(piece: _Piece, dtype: np.dtype | None) -> np.ndarray:
    module, attribute = piece.parameter[:2]
    if isinstance(module, Matrix) and attribute == "weight":
        values = merged_weight(module, piece.place, piece.name, dtype)
    else:
        values = np.asarray(fetch(piece.parameter.variable.get_value(), piece.place))
    require_finite(values, piece.name, OWNER)
    # The few other parameters that are held in fp32, such as rates of decay, need all of it.
    return checked_cast(values, dtype, piece.name) if dtype is not None and attribute in ("weight", "bias") else values


def _own_parameters(model: Model, description: Description) -> Iterator[Parameter]:
    """A fixed adapter is written with its weight, and not by itself."""
    return (each for each in parameters_of(with_own_factors(model), description) if each.attribute not in ADAPTER_PARTS)
