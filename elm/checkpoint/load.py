"""Fill an abstract model from a tensor source. Each device's part is read by itself, straight into its place."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from elm.checkpoint.source import Index, TensorSource
from elm.errors import CheckpointError
from elm.layers.weights import full_axes, is_stacked
from elm.models.base import Model
from elm.parallel.layout import Layout

_PIECE_VALUES = 2**21


class Binding(NamedTuple):
    """A weight and its tensors: one for each layer that it stacks. A layer with None has zeros."""

    weight: nnx.Variable
    tensors: Sequence[str | None]

    @property
    def tensor_shape(self) -> tuple[int, ...]:
        return self.weight.get_value().shape[is_stacked(self.weight) :]


def bindings(model: Model) -> Iterator[Binding]:
    for module, paths, _ in model.parts():
        for name in ("weight", "bias"):
            if (weight := getattr(module, name, None)) is not None:
                yield Binding(weight, [f"{path}.{name}" for path in paths])


def load_weights(model: Model, source: TensorSource) -> None:
    load_bindings(list(bindings(model)), source, model.runtime.layout)


def load_bindings(wanted: Sequence[Binding], source: TensorSource, layout: Layout) -> None:
    check_tensors({name: binding.tensor_shape for binding in wanted for name in binding.tensors if name}, source)
    for binding in wanted:
        binding.weight.set_value(_load(binding, source, layout))


def check_tensors(shapes: Mapping[str, tuple[int, ...]], source: TensorSource) -> None:
    faults = []
    for tensor, shape in shapes.items():
        if tensor not in source.tensors:
            faults.append(f"{tensor} is missing")
        elif (found := source.tensors[tensor].shape) != shape:
            faults.append(f"{tensor} has the shape {list(found)} and not {list(shape)}")
    if faults:
        more = f"; and {len(faults) - 5} more" if len(faults) > 5 else ""
        raise CheckpointError(f"The weights of {source.name} do not fit the model: {'; '.join(faults[:5])}{more}.")


def _load(binding: Binding, source: TensorSource, layout: Layout) -> jax.Array:
    abstract = binding.weight.get_value()

    def read_shard(index: Any) -> np.ndarray:
        index = tuple(slice(*part.indices(size)[:2]) for part, size in zip(index, abstract.shape, strict=True))
        shard = _aligned_zeros([part.stop - part.start for part in index], abstract.dtype)
        if is_stacked(binding.weight):
            for layer, tensor in zip(shard, binding.tensors[index[0]], strict=True):
                _fill(layer, source, tensor, index[1:])
        else:
            _fill(shard, source, binding.tensors[0], index)
        return shard

    sharding = layout.weight_sharding(full_axes(binding.weight), abstract.shape)
    return jax.make_array_from_callback(abstract.shape, sharding, read_shard).block_until_ready()


def _fill(target: np.ndarray, source: TensorSource, tensor: str | None, index: Index) -> None:
    if tensor is None:
        return
    rows = max(1, _PIECE_VALUES // math.prod(target.shape[1:]))
    for at in range(0, len(target), rows):
        piece = slice(index[0].start + at, min(index[0].start + at + rows, index[0].stop))
        target[at : at + rows] = source.read(tensor, (piece, *index[1:]))


def _aligned_zeros(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """The CPU back end adopts memory that is aligned to 64 bytes, and copies any other."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.zeros(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)
