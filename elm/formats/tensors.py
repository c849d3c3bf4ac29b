"""Fetch a model's weights to the host, as the tensors of a Hugging Face checkpoint."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from elm.formats.names import for_export
from elm.formats.quantized import ADAPTER_PARTS, stored_parts
from elm.formats.source import checked_cast, require_finite
from elm.layers.ffn.moe import MoE
from elm.layers.linear import Matrix
from elm.layers.lora import SHORTEST
from elm.layers.weights import stack_shape
from elm.models.base import Model, shallow_copy
from elm.models.description import Description
from elm.models.parameters import Parameter, parameters_of
from elm.models.quantizer import QuantPlan
from elm.ops.matmul.stored import dense
from elm.parallel.hosts import to_host
from elm.quant.packed import Packed, Scheme, pack

OWNER = "The model"
# The low bits of an fp32 value that a 16-bit type drops.
_DROPPED_BITS = {"bfloat16": 16, "float16": 13}


class LowRank(NamedTuple):
    """A change that turns a weight into `gain * weight + b @ a`. The gain broadcasts over the weight."""

    a: np.ndarray
    b: np.ndarray
    gain: np.ndarray | None = None

    def merged(self, weight: ArrayLike | Packed) -> np.ndarray:
        values = np.asarray(dense(weight) if isinstance(weight, Packed) else weight, np.float32)
        return (values if self.gain is None else self.gain * values) + self.b @ self.a


def fetch(array: jax.Array, place: tuple[int, ...]) -> np.ndarray:
    """Bring a weight, or one layer or expert of a stacked one, to the host."""
    if not place:
        return to_host(array)
    # On one CPU device this is a view, while a slice would be a copy.
    on_host = len(array.devices()) == 1 and next(iter(array.devices())).platform == "cpu"
    return np.asarray(array)[place] if on_host else to_host(array[place])


class _Piece(NamedTuple):
    """One layer or expert of a parameter."""

    parameter: Parameter
    place: tuple[int, ...]
    name: str


Reader = Callable[[_Piece], np.ndarray]


def model_tensors(model: Model, packed: QuantPlan = MappingProxyType({})) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the effective weights by Hugging Face name. Only those in `packed` come as codes.

    Merging and dequantizing give fp32, which is rounded to the parameters' dtype.
    """
    plain = []
    for parameter in _base_parameters(model, for_export(model.description)):
        if parameter.names[0].removesuffix(".weight") not in packed:
            plain.append(parameter)
            continue
        for _, place, name in _pieces(parameter):
            yield from _packed_tensors(parameter.module, place, name, packed[name.removesuffix(".weight")]).items()
    yield from _assembled(plain, partial(_values, dtype=model.runtime.param_dtype))


def layer_tensors(model: Model) -> Iterator[tuple[Parameter, int | None, np.ndarray]]:
    """Yield the effective weights of each layer in elm's layout, unrounded. A layer's experts are one array."""
    for parameter in _base_parameters(model, model.description):
        pieces, layers = _pieces(parameter), parameter.layers or (None,)
        count = len(pieces) // len(layers)
        for index, layer in enumerate(layers):
            values = [_values(piece, None) for piece in pieces[index * count : (index + 1) * count]]
            yield parameter, layer, np.stack(values) if "experts" in parameter.variable.axes else values[0]


def stored_tensors(parameters: Iterable[Parameter]) -> Iterator[tuple[str, np.ndarray]]:
    """Yield unquantized weights as they are, with no adapter merged in."""

    def read(piece: _Piece) -> np.ndarray:
        return require_finite(fetch(piece.parameter.variable.get_value(), piece.place), piece.name, OWNER)

    return _assembled(parameters, read)


def with_own_factors(model: Model) -> Model:
    """Return a copy in which the experts' gate projections have a copy of the factor that they share with `up`."""
    model = shallow_copy(model)
    for moe in [module for _, module in nnx.iter_modules(model) if isinstance(module, MoE) and module.spec.gated]:
        if (lora := moe.gate_experts.lora) is not None and lora.a is None:
            assert moe.up_experts.lora is not None
            lora.a = moe.up_experts.lora.a.copy()
    return model


def _pieces(parameter: Parameter) -> list[_Piece]:
    places = np.ndindex(stack_shape(parameter.variable))
    return [_Piece(parameter, place, name) for place, name in zip(places, parameter.names, strict=True)]


def _assembled(parameters: Iterable[Parameter], read: Reader) -> Iterator[tuple[str, np.ndarray]]:
    pieces_of: dict[str, list[_Piece]] = defaultdict(list)
    for parameter in parameters:
        for piece, tensor in zip(_pieces(parameter), parameter.tensors, strict=True):
            pieces_of[tensor].append(piece)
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
        values = _merged_weight(module, piece.place, piece.name, dtype)
    else:
        values = np.asarray(fetch(piece.parameter.variable.get_value(), piece.place))
    require_finite(values, piece.name, OWNER)
    # The few other parameters that are held in fp32, such as rates of decay, need all of it.
    return checked_cast(values, dtype, piece.name) if dtype is not None and attribute in ("weight", "bias") else values


def _base_parameters(model: Model, description: Description) -> Iterator[Parameter]:
    """Skip fixed adapters, which are written with their weights."""
    return (
        weight
        for weight in parameters_of(with_own_factors(model), description)
        if weight.attribute not in ADAPTER_PARTS
    )


def _merged_weight(module: Matrix, place: tuple[int, ...], name: str, dtype: np.dtype | None) -> np.ndarray:
    """Dequantize a weight and merge its adapters in. `dtype` is the type that the caller will cast it to."""
    weight = _stored(module, place)
    adapter = _adapter(module, place, weight)
    values = np.asarray(dense(weight)) if adapter is None else adapter.merged(weight)
    if adapter is not None and not isinstance(weight, Packed) and dtype is not None and dtype.name in _DROPPED_BITS:
        values = _rounded_stochastically(require_finite(values, name, OWNER), _DROPPED_BITS[dtype.name], name)
    if (rows := module.token_rows) is not None:
        values = np.array(values, np.float32)
        values[list(rows.ids)] = fetch(rows.values.get_value(), ())
    return values


def _packed_tensors(module: Matrix, place: tuple[int, ...], name: str, scheme: Scheme) -> dict[str, np.ndarray]:
    """Return the codes and scales of the weight called `name`, and its adapters as one fixed adapter.

    Most of an adapter would be lost if it were merged into a packed weight and rounded again.
    """
    weight = _stored(module, place)
    adapter = _adapter(module, place, weight)
    if not isinstance(weight, Packed) or replace(weight.scheme, quant_method="elm") != scheme:
        weight = pack(require_finite(np.asarray(dense(weight)), name, OWNER), scheme)
    tensors = {name + ending: np.asarray(part) for ending, part in stored_parts(weight).items()}
    if adapter is not None:
        parts = adapter.a, adapter.b, None if adapter.gain is None else adapter.gain[:, 0]
        path = name.removesuffix(".weight")
        tensors |= {f"{path}.{key}": part for key, part in zip(ADAPTER_PARTS, parts, strict=True) if part is not None}
    return {name: require_finite(value, name, OWNER) for name, value in tensors.items()}


def _stored(module: Matrix, place: tuple[int, ...]) -> jax.Array | Packed:
    weight = jax.tree.map(partial(fetch, place=place), module.weight.get_value())
    return weight if module.simulated is None else pack(weight, module.simulated)


def _adapter(module: Matrix, place: tuple[int, ...], weight: jax.Array | Packed) -> LowRank | None:
    """Combine the fixed adapter and `lora` into one, whose rank is the sum of theirs."""

    def read(variable: Any) -> np.ndarray:
        return fetch(variable.get_value(), place)

    fixed = None
    if module.adapter_a is not None:
        gain = None if module.adapter_gain is None else read(module.adapter_gain)[:, None]
        fixed = LowRank(read(module.adapter_a), read(module.adapter_b), gain)
    if (lora := module.lora) is None:
        return fixed
    both = LowRank(read(lora.a), np.float32(lora.scale) * read(lora.b))
    if fixed is not None:
        both = LowRank(np.concatenate([fixed.a, both.a]), np.concatenate([fixed.b, both.b], 1), fixed.gain)
    if lora.magnitude is None:
        return both
    lengths = np.linalg.norm(both.merged(weight), axis=0 if lora.is_table else 1, keepdims=True)
    gain = read(lora.magnitude).reshape(lengths.shape) / lengths.clip(SHORTEST)
    a, b = (both.a * gain, both.b) if lora.is_table else (both.a, both.b * gain)
    return LowRank(a, b, gain if both.gain is None else gain * both.gain)


def _rounded_stochastically(values: np.ndarray, dropped: int, name: str) -> np.ndarray:
    """Rounding to nearest would undo any change below half a step, since the base weights are 16-bit values."""
    noise = np.random.default_rng(zlib.crc32(name.encode())).integers(1 << dropped, size=values.shape, dtype=np.uint16)
    return ((values.view(np.uint32) + noise) >> dropped << dropped).view(np.float32)
