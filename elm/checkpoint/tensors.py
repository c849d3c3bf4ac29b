"""A model's weights on the host, as the tensors of a Hugging Face checkpoint."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import numpy as np

from elm.checkpoint.layout import for_export
from elm.checkpoint.quantized import stored_parts
from elm.layers.linear import Matrix
from elm.layers.weights import stack_shape
from elm.models.base import Model
from elm.models.parameters import Parameter, parameters_of
from elm.models.quantizer import QuantPlan
from elm.ops.matmul.stored import dense
from elm.parallel.hosts import to_host
from elm.quant.packed import Packed, pack


class _Piece(NamedTuple):
    """One layer or expert of a parameter."""

    parameter: Parameter
    place: tuple[int, ...]
    name: str


def model_tensors(
    model: Model, packed: QuantPlan = MappingProxyType({}), *, rounded: bool = True
) -> Iterator[tuple[str, np.ndarray]]:
    """The weights that the model computes with, by Hugging Face name. Only those in `packed` come as codes.

    Merging and unpacking give fp32, which is `rounded` to the parameters' type.
    """
    dtype = model.runtime.param_dtype if rounded else None
    pieces_of: dict[str, list[_Piece]] = defaultdict(list)
    for parameter in parameters_of(model, for_export(model.description)):
        places = np.ndindex(stack_shape(parameter.variable))
        for place, name, tensor in zip(places, parameter.names, parameter.tensors, strict=True):
            if (scheme := packed.get(name.removesuffix(".weight"))) is None:
                pieces_of[tensor].append(_Piece(parameter, place, name))
                continue
            weight = _effective_weight(parameter.module, place)
            weight = weight if isinstance(weight, Packed) else pack(weight, scheme)
            for ending, part in stored_parts(weight).items():
                yield name + ending, np.asarray(part)
    for tensor, pieces in pieces_of.items():
        yield tensor, _assemble(pieces, dtype)


def _assemble(pieces: list[_Piece], dtype: np.dtype | None) -> np.ndarray:
    tensor: Any = None
    for piece in pieces:
        values, rule = _values(piece, dtype), piece.parameter.rules.get(piece.name)
        if rule is None:
            return values
        shape, index = rule.locate(values.shape)
        tensor = np.zeros(shape, values.dtype) if tensor is None else tensor
        tensor[index] = rule.store(values)
    return tensor


def _values(piece: _Piece, dtype: np.dtype | None) -> np.ndarray:
    module, attribute = piece.parameter[:2]
    if isinstance(module, Matrix) and attribute == "weight":
        return np.asarray(dense(_effective_weight(module, piece.place)), dtype)
    values = fetch(piece.parameter.variable.get_value(), piece.place)
    # The few other parameters that are held in fp32, such as rates of decay, need all of it.
    return np.asarray(values, dtype if attribute in ("weight", "bias") else None)


def _effective_weight(module: Matrix, place: tuple[int, ...]) -> Any:
    weight = jax.tree.map(partial(fetch, place=place), module.weight.get_value())
    if module.simulated is not None:
        weight = pack(weight, module.simulated)
    if (lora := getattr(module, "lora", None)) is None:
        return weight
    change = fetch(lora.b.get_value(), place) @ fetch(lora.a.get_value(), place)
    return np.asarray(dense(weight), np.float32) + lora.scale * change


def fetch(array: jax.Array, place: tuple[int, ...]) -> np.ndarray:
    """Bring a weight, or one layer or expert of a stacked one, to the host."""
    if not place:
        return to_host(array)
    # On one CPU device this is a view, while a slice would be a copy.
    on_host = len(array.devices()) == 1 and next(iter(array.devices())).platform == "cpu"
    return np.asarray(array)[place] if on_host else to_host(array[place])
