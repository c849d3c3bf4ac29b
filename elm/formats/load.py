"""Load a tensor source into an abstract model. Each device's shard is read separately, straight into its buffer."""

import math
import mmap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import ml_dtypes
import numpy as np
from flax import nnx
from jax.sharding import Sharding

from elm.console import notice, warn
from elm.errors import CheckpointError
from elm.formats.names import is_spare, refuse_unequal_aliases, renamed_for
from elm.formats.packed import importer_of
from elm.formats.quantized import CODES, SCALES, stored_parts
from elm.formats.source import Index, TensorSource, check_tensors, checked_cast, require_finite
from elm.layers.weights import stack_shape, weight_sharding
from elm.models.base import VOCABULARY_MODULES, Model
from elm.models.parameters import Parameter, Part
from elm.models.rules import Rule
from elm.ops.runtime import Runtime
from elm.process import cpu_count
from elm.quant.packed import Packed, pack

# Tensors are read in pieces of this many values, which bounds the memory that loading needs beyond the weights.
_PIECE_VALUES = 2**20
# A trip to an accelerator costs more than packing so few. This holds any matrix in the blocks of an 8B model.
ACCELERATOR_PIECE_VALUES = 2**26
_LARGE_BYTES = 2**24


class Binding(NamedTuple):
    """A weight and its tensors, one for each layer and expert that it stacks. None fills a layer with zeros."""

    weight: nnx.Variable
    tensors: Sequence[str | None]
    rules: Mapping[str, Rule] = MappingProxyType({})
    """The rules for those of `tensors` that are stored in another layout. Packed weights have none."""

    def is_stored_packed(self, source: TensorSource) -> bool:
        return isinstance(self.weight.get_value(), Packed) and f"{self.tensors[0]}{CODES}" in source.tensors

    def shapes(self, source: TensorSource) -> dict[str, tuple[int, ...]]:
        """Return the shapes of the stored tensors that it needs."""
        value, stacked = self.weight.get_value(), len(stack_shape(self.weight))
        if self.rules and not self.is_stored_packed(source):
            return {str(rule.tensor): rule.locate(value.shape[stacked:])[0] for rule in self.rules.values()}
        parts = stored_parts(value) if self.is_stored_packed(source) else {"": value}
        return {name + end: part.shape[stacked:] for name in self.tensors if name for end, part in parts.items()}

    def read(self, source: TensorSource, tensor: str, index: Index) -> np.ndarray:
        if (rule := self.rules.get(tensor)) is None:
            return source.read(tensor, index)
        return rule.read(partial(source.read, str(rule.tensor)), self.weight.get_value().shape[-len(index) :], index)


def bindings(parameters: Iterable[Parameter]) -> list[Binding]:
    return [Binding(parameter.variable, parameter.names, parameter.rules) for parameter in parameters]


def load_weights(
    model: Model, source: TensorSource, *, resize_head: bool = False, packed_from: np.dtype | None = None
) -> None:
    """Load the abstract weights. A head stays abstract if it is missing, or with `resize_head` has another size.

    Weights are rounded to `packed_from` before they are packed, by default to the parameters' dtype.
    """
    parameters = list(model.parameters())
    source = renamed_for(model, source)
    refuse_unequal_aliases(model.description, source)
    if importer := importer_of(model.description):
        source = importer.translate(model, source)
    new = _new_head_parts(model, source, resize_head)
    kept = bindings(parameter for parameter in parameters if not any(parameter.module is part.module for part in new))
    description = model.description
    if description.wrapper and description.vision and not any(map(description.is_in_tower, source.tensors)):
        raise CheckpointError(f"{source.name} has no vision tower. Set model.task to causal-lm, for its text model.")
    _refuse_unused(model, source, {name for binding in kept for name in binding.shapes(source)})
    load_bindings([binding for binding in kept if _is_abstract(binding.weight)], source, model.runtime, packed_from)
    if new:
        notice(f"{_why_new(model, source, new)} is new and random. Train it before use.")


def require_head(model: Model, source: TensorSource, in_adapter: Collection[str]) -> None:
    """Refuse an abstract model whose head is neither in the source nor among its adapter's tensors."""
    source = renamed_for(model, source)
    lacking = _new_head_parts(model, source, resize=True)
    if new := [part for part in lacking if f"{part.paths[0]}.weight" not in in_adapter]:
        raise CheckpointError(
            f"{_why_new(model, source, new)} would be random, and so would its predictions. "
            "Train it first with `elm train`, or name a checkpoint or a model.adapter that has the head."
        )


def _new_head_parts(model: Model, source: TensorSource, resize: bool) -> list[Part]:
    is_foreign, new = model.description.task.foreign_head(model.description) is not None, []
    for part in model.head_parts():
        weight, stored = part.module.weight, source.tensors.get(f"{part.paths[0]}.weight")
        is_missing = stored is None or (is_foreign and part.name.endswith("classifier"))
        if _is_abstract(weight) and (is_missing or (resize and stored and stored.shape != weight.get_value().shape)):
            new.append(part)
    return new


def _why_new(model: Model, source: TensorSource, new: list[Part]) -> str:
    count = len(model.description.labels)
    cause = f"has no head for {f'{count} labels' if count else model.task}"
    if foreign := model.description.task.foreign_head(model.description):
        cause = f"is a {foreign}, whose head is for another task"
    return f"{source.name} {cause}, so {' and '.join(part.paths[0] for part in new)}"


def _refuse_unused(model: Model, source: TensorSource, used: set[str]) -> None:
    description, modules = model.description, set(map(_module_of, used))
    # One more tensor in a module that the model uses, such as a bias, is never spare.
    unused = {
        name
        for name in source.tensors.keys() - used
        if not is_spare(name, description) or (name.endswith(".bias") and _module_of(name) in modules)
    }
    if unused and description.overridden:
        original = replace(description, spec=description.task.describe(description.checkpoint).spec)
        whole = type(model)(original, model.runtime)
        original_names = {name for parameter in whole.parameters() for name in parameter.tensors}
        lost = set(map(_module_of, original_names)) - modules
        lost_paths = lost | {path.removeprefix(f"{description.family.prefix}.") for path in lost}
        if left_out := {name for name in unused if name in original_names or _module_of(name) in lost_paths}:
            warn(f"model.config_overrides leaves out {_some(left_out)} of {source.name}.")
        unused -= left_out
    if unused:
        raise CheckpointError(
            f"{source.name} holds {_some(unused)}, which its config.json has no place for. "
            "The model would not compute what its author's does. Is the config.json its own?"
        )


def _module_of(tensor: str) -> str:
    return tensor.partition(".weight.")[0] if ".weight." in tensor else tensor.rpartition(".")[0]


def _some(names: set[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _is_abstract(weight: nnx.Variable) -> bool:
    return isinstance(jax.tree.leaves(weight)[0], jax.ShapeDtypeStruct)


def load_bindings(
    wanted: Sequence[Binding], source: TensorSource, runtime: Runtime, packed_from: np.dtype | None = None
) -> None:
    check_tensors({name: shape for binding in wanted for name, shape in binding.shapes(source).items()}, source)
    for binding in wanted:
        binding.weight.set_value(jax.block_until_ready(_load(binding, source, runtime, packed_from)))


def _load(binding: Binding, source: TensorSource, runtime: Runtime, packed_from: np.dtype | None) -> jax.Array | Packed:
    abstract, sharding = binding.weight.get_value(), weight_sharding(binding.weight, runtime.layout)

    def copy(part: jax.ShapeDtypeStruct | jax.Array, ending: str = "") -> jax.Array:
        float_type = _float_in_bytes(abstract, ending) if part.dtype == np.uint8 else None

        def read_shard(index: Index) -> np.ndarray:
            shard = _aligned_zeros(index, part.dtype)
            for place, tensor, piece in _pieces(binding, index, _PIECE_VALUES):
                values = binding.read(source, tensor + ending, piece)
                if float_type is not None:
                    require_finite(values.view(float_type), tensor + ending, source.name)
                shard[place] = checked_cast(values, part.dtype, tensor) if part.dtype == np.float16 else values
            return shard

        return _place(part.shape, sharding, read_shard)

    if not isinstance(abstract, Packed):
        return copy(abstract)
    if binding.is_stored_packed(source):
        parts = [copy(part, ending) for ending, part in stored_parts(abstract).items()]
        return jax.tree.unflatten(jax.tree.structure(abstract), parts)
    dtype = runtime.param_dtype if packed_from is None else packed_from
    return _load_and_pack(binding, source, sharding, dtype, runtime.layout.platform == "cpu")


def _float_in_bytes(weight: Packed, ending: str) -> type | None:
    """Return the float type of MXFP4's scales or fp8's codes. They come as bytes, so their source cannot check them."""
    if ending == SCALES:
        return ml_dtypes.float8_e8m0fnu
    return ml_dtypes.float8_e4m3fn if ending == CODES and weight.scheme.format.name == "fp8" else None


def fetched(results: Iterable[Packed]) -> Iterator[Packed]:
    """Copy lazily computed results to the host, one behind, so that the host prepares work while the device packs."""
    waiting: list[Packed] = []
    for result in results:
        waiting.append(jax.copy_to_host_async(result))
        if len(waiting) > 1:
            yield jax.device_get(waiting.pop(0))
    yield from jax.device_get(waiting)


def _load_and_pack(binding: Binding, source: TensorSource, sharding: Sharding, dtype: np.dtype, on_cpu: bool) -> Packed:
    abstract, size = binding.weight.get_value(), _PIECE_VALUES if on_cpu else ACCELERATOR_PIECE_VALUES

    def pack_piece(tensor: str, piece: Index) -> Packed:
        # Rounded as a loaded weight would be, so that quantizing now or later gives the same codes.
        rounded = checked_cast(binding.read(source, tensor, piece), dtype, tensor)
        # An accelerator widens the piece itself, which halves the upload.
        return pack((rounded if on_cpu else jax.device_put(rounded)).astype(np.float32), abstract.scheme)

    @cache
    def pack_rows(*bounds: tuple[int, int]) -> list[np.ndarray]:
        rows = tuple(slice(*bound) for bound in bounds)
        parts = [_aligned_zeros((*rows, slice(0, part.shape[-1])), part.dtype) for part in jax.tree.leaves(abstract)]
        pieces = list(_pieces(binding, (*rows, slice(0, abstract.shape[-1])), size))
        results = fetched(pack_piece(tensor, piece) for _, tensor, piece in pieces)
        for (place, *_), packed in zip(pieces, results, strict=True):
            for part, values in zip(parts, jax.tree.leaves(packed), strict=True):
                part[place] = values
        return parts

    def place(number: int, shape: tuple[int, ...]) -> jax.Array:
        return _place(
            shape, sharding, lambda box: pack_rows(*((s.start, s.stop) for s in box[:-1]))[number][..., box[-1]]
        )

    leaves, structure = jax.tree.flatten(abstract)
    return jax.tree.unflatten(structure, [place(number, part.shape) for number, part in enumerate(leaves)])


def _place(shape: tuple[int, ...], sharding: Sharding, read_shard: Callable[[Index], np.ndarray]) -> jax.Array:
    def read(index: Any) -> np.ndarray:
        return read_shard(tuple(slice(*part.indices(size)[:2]) for part, size in zip(index, shape, strict=True)))

    return jax.make_array_from_callback(shape, sharding, read)


def _pieces(binding: Binding, index: Index, size: int) -> Iterator[tuple[tuple[int | slice, ...], str, Index]]:
    """Cover a shard with pieces. Yield each one's place in the shard, its tensor, and its index in that tensor."""
    stack = stack_shape(binding.weight)
    tensors: Any = np.array(binding.tensors, object).reshape(stack)
    if len(index) == len(stack):  # Each tensor is one number.
        yield from ((position, tensor, ()) for position, tensor in np.ndenumerate(tensors[(*index, ...)]))
        return
    rows, *columns = index[len(stack) :]
    step = max(1, size // math.prod(part.stop - part.start for part in columns))
    for position, tensor in np.ndenumerate(tensors[(*index[: len(stack)], ...)]):
        for start in range(rows.start, rows.stop, step):
            stop = min(start + step, rows.stop)
            place = slice(start - rows.start, stop - rows.start)
            if tensor is not None:
                yield (*position, place), tensor, (slice(start, stop), *columns)


def _aligned_zeros(index: Index, dtype: np.dtype) -> np.ndarray:
    """Allocate on a 64-byte boundary, so that the CPU back end adopts the memory without copying it."""
    shape = [part.stop - part.start for part in index]
    size = math.prod(shape) * dtype.itemsize
    memory = np.zeros(size + 64, np.uint8)
    if size >= _LARGE_BYTES:
        # Page faults are most of the time that loading takes, so all cores share them.
        with ThreadPoolExecutor(cpu_count()) as threads:
            threads.map(lambda pages: pages.fill(0), np.array_split(memory[:: mmap.PAGESIZE], cpu_count()))
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


_PIECE_ROWS = 1024


class Grown:
    """A tensor source whose new rows are the mean of the others. A new token then has the mean logit."""

    def __init__(self, model: Model, base: TensorSource) -> None:
        self.name, self._base = base.name, renamed_for(model, base)
        self.tensors = dict(self._base.tensors)
        self._new = np.array(model.description.tokens.rows)
        self._axes: dict[str, int] = {}
        """The vocabulary axis of each tensor that has one."""
        self._mean = cache(self._mean_row)
        for parameter in model.parameters():
            if parameter.name.rpartition(".")[0] not in (*VOCABULARY_MODULES, "logits_bias"):
                continue
            name = parameter.tensors[0]
            info = self.tensors.get(name)
            if info is None and parameter.name == "head.weight" and model.description.head_copies_table:
                continue
            if info is None or info.dtype.itemsize == 1:
                raise CheckpointError(
                    f"{self.name} has no plain {name} to add tokens to. If it is packed, start from the "
                    "full-precision checkpoint, with a `quantization` section."
                )
            axis = self._axes[name] = len(info.shape) - 1 if parameter.attribute == "bias" else 0
            # If other rows are missing too, the loader refuses the tensor for its shape.
            if np.isin(range(info.shape[axis], model.description.spec.vocab_size), self._new).all():
                shape = *info.shape[:axis], model.description.spec.vocab_size, *info.shape[axis + 1 :]
                self.tensors[name] = info._replace(shape=max(shape, info.shape))

    def read(self, tensor: str, index: Index = ()) -> np.ndarray:
        if tensor not in self._axes:
            return self._base.read(tensor, index)
        (shape, dtype), axis = self.tensors[tensor], self._axes[tensor]
        index = (*index, *[slice(None)] * len(shape))[: len(shape)]
        ids = np.arange(shape[axis])[index[axis]]
        held = ids[ids < self._base.tensors[tensor].shape[axis]]
        mean = self._mean(tensor)[(*index[:axis], slice(None), *index[axis + 1 :])].astype(dtype)
        values = np.repeat(mean, len(ids), axis)
        if len(held):
            rows = slice(int(held[0]), int(held[-1]) + 1)
            stored = self._base.read(tensor, (*index[:axis], rows, *index[axis + 1 :]))
            old: tuple[slice | np.ndarray, ...] = (*[slice(None)] * axis, np.flatnonzero(~np.isin(held, self._new)))
            values[old] = stored[old]
        return values

    def _mean_row(self, tensor: str) -> np.ndarray:
        """Return the mean of the rows before the first new one, since those after it are padding."""
        axis = self._axes[tensor]
        if axis:  # BART's row of fixed biases, which transformers grows with zeros.
            return np.zeros((1, 1))
        count = min(int(self._new.min()), self._base.tensors[tensor].shape[0])
        pieces = (slice(start, min(start + _PIECE_ROWS, count)) for start in range(0, count, _PIECE_ROWS))
        rows = (self._base.read(tensor, (piece,)).astype(np.float64) for piece in pieces)
        return np.sum([block.sum(0, keepdims=True) for block in rows], axis=0) / count
