"""Presenting another tool's quantized tensors in elm's stored form. Codes move in slices, and are never decoded."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import ClassVar, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, model_validator

from elm.errors import CheckpointError
from elm.formats.names import renamed_for
from elm.formats.quantized import CODES, ORDER, SCALES, ZEROS, stored_parts
from elm.formats.source import Index, TensorInfo, TensorSource, check_tensors
from elm.layers.linear import Embedding, Matrix
from elm.models.base import Model
from elm.models.quantizer import QuantPlan, plan_of
from elm.models.rules import Rule, Stack
from elm.quant.packed import Scheme, abstract_packed

FLOATS = ("float32", "float16", "bfloat16")


def present(source: TensorSource, *tensors: str) -> list[str]:
    return [tensor for tensor in tensors if tensor in source.tensors]


def gather(source: TensorSource, tensor: str, *places: np.ndarray) -> np.ndarray:
    """Read the outer product of increasing indices on each axis. Only their bounding box is read from disk."""
    box = source.read(tensor, tuple(slice(int(axis[0]), int(axis[-1]) + 1) for axis in places))
    return box[np.ix_(*(axis - axis[0] for axis in places))]


def numbers(span: slice) -> np.ndarray:
    return np.arange(span.start, span.stop, span.step)


def clipped(span: slice, size: int) -> slice:
    return slice(span.start, min(span.stop, size))


def words_of(span: slice, count: int) -> tuple[slice, slice]:
    """Return which of `count` 32-bit words hold a span of bytes, and where the span lies in those words."""
    words = clipped(slice(span.start // 4, -(-span.stop // 4)), count)
    return words, slice(span.start % 4, span.stop - 4 * words.start)


def field_of(words: np.ndarray, place: np.ndarray, bits: int) -> np.ndarray:
    """Extract the code at `place` in each 32-bit word, counted from the lowest bits."""
    return (words.view(np.uint32) >> (place * bits).astype(np.uint32)).astype(np.uint8) & (2**bits - 1)


def signed(codes: np.ndarray, bits: int) -> np.ndarray:
    """Tools count codes up from the lowest level. At 8 bits, elm's are signed bytes."""
    return codes ^ 128 if bits == 8 else codes


def by_group(source: TensorSource, tensor: str, group_size: int) -> np.ndarray:
    """Return the columns sorted by group, where `tensor` holds each column's group."""
    groups = source.read(tensor)
    order = np.argsort(groups, kind="stable").astype(np.int32)
    if not np.array_equal(groups[order], np.arange(len(groups)) // group_size):
        raise CheckpointError(f"{source.name} is damaged: {tensor} does not make groups of {group_size} columns.")
    return order


def take_codes(codes: np.ndarray, columns: np.ndarray, bits: int) -> np.ndarray:
    """Select columns from rows of packed codes, and pack them again."""
    per_byte = 8 // bits
    taken = np.zeros((len(codes), -(-len(columns) // per_byte)), np.uint8)
    for place in range(per_byte):
        byte, within = np.divmod(columns[place::per_byte], per_byte)
        taken[:, : len(byte)] |= (codes[:, byte] >> (within * bits).astype(np.uint8) & (2**bits - 1)) << place * bits
    return taken


class QuantSettings(BaseModel):
    """A part of `quantization_config`. Its fields' types say which variants elm reads, and other keys are refused."""

    model_config = ConfigDict(extra="forbid", frozen=True)
    inert: ClassVar[frozenset[str]] = frozenset()
    """Keys that record how the weights were calibrated, or choose another tool's kernels."""

    @model_validator(mode="before")
    @classmethod
    def _without_inert(cls, given: object) -> object:
        """Tools also write null for each feature that a checkpoint does not use."""
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if key not in cls.inert and value not in (None, {})}


class Importer(QuantSettings, ABC):
    quant_method: str

    @property
    def rounds_activations(self) -> bool:
        """Whether the method's own kernels also quantize each product's input."""
        return False

    @abstractmethod
    def plan(self, model: Model, source: TensorSource | None) -> QuantPlan:
        """Return the layers that are stored packed. Without a source, return those that the config implies."""

    @abstractmethod
    def translate(self, model: Model, source: TensorSource) -> TensorSource:
        """Return a source that has the model's packed weights in elm's stored form."""


class Weight(NamedTuple):
    """One layer's or one expert's matrix."""

    path: str
    rows: int
    columns: int
    rule: Rule | None
    is_linear: bool
    """Whether transformers has it as a plain linear layer, which is what most tools pack."""
    in_block: bool
    has_bias: bool

    @property
    def is_fused(self) -> bool:
        """Whether the checkpoint holds all of a layer's experts in one tensor."""
        return self.rule is not None and any(isinstance(transform, Stack) for transform in self.rule.transforms)


class Expected(NamedTuple):
    shape: tuple[int, ...] | None
    dtypes: tuple[str, ...]


class ForeignImporter(Importer):
    """Reads another tool's layout. Readers get a slice of `rows`, and `starts`, the first column of each block."""

    splits_experts: ClassVar[bool] = False
    """Whether the tool turns fused experts into a linear layer each, in order to pack them."""

    def translate_weights(self, source: TensorSource, packed: list[tuple[Weight, Scheme]]) -> TensorSource:
        """Like `translate`, for weights that belong to no model."""
        return _Translated(self, source, packed)

    @abstractmethod
    def packs(self, weight: Weight) -> bool:
        """Whether the config implies that the weight is packed."""

    @abstractmethod
    def scheme(self, weight: Weight) -> Scheme | None:
        """Return None if this method cannot have packed the weight."""

    @abstractmethod
    def tensors(self, weight: Weight) -> dict[str, Expected]:
        """Return the tensors that store a packed weight. An unquantized weight lacks the first of them."""

    @abstractmethod
    def codes(self, source: TensorSource, weight: Weight, rows: slice, span: slice) -> np.ndarray:
        """Read a span of each row's bytes. It may stop short at the end of the row."""

    @abstractmethod
    def scales(self, source: TensorSource, weight: Weight, rows: slice, starts: np.ndarray) -> np.ndarray: ...

    def zeros(self, source: TensorSource, weight: Weight, rows: slice, starts: np.ndarray) -> np.ndarray:
        raise TypeError(f"{self.quant_method} has no zero points.")

    def order(self, source: TensorSource, weight: Weight) -> np.ndarray:
        """Return the columns, sorted by group."""
        raise TypeError(f"{self.quant_method} does not reorder its groups.")

    def verify(self, source: TensorSource, weight: Weight) -> Iterable[str]:
        """Check what only the small tensors can tell, and return the optional ones that were accounted for."""
        return ()

    def plan(self, model: Model, source: TensorSource | None) -> QuantPlan:
        # Configs list the exceptions loosely, so the tensors decide once they are at hand.
        stored = None if source is None else renamed_for(model, source).tensors
        plan = {}
        for weight in _weights(model):
            if stored is None and weight.is_fused and self.splits_experts:
                weight = weight._replace(rule=None)
            if (scheme := self.scheme(weight)) is None:
                continue
            expected = self.tensors(weight)
            if self.packs(weight) if stored is None else next(iter(expected)) in stored:
                scale_dtype = _scale_dtype(expected, stored or {}) or scheme.scale_dtype
                plan[weight.path] = replace(scheme, scale_dtype=scale_dtype, quant_method=self.quant_method)
        return plan

    def translate(self, model: Model, source: TensorSource) -> TensorSource:
        plan = {path: scheme for path, scheme in plan_of(model).items() if scheme.quant_method == self.quant_method}
        packed = [(weight, plan[weight.path]) for weight in _weights(model) if weight.path in plan]
        translated = _Translated(self, source, packed)
        # Read as plain weights, codes would lose their scales.
        for name in (name for parameter in model.parameters() for name in parameter.tensors):
            if name in translated.tensors and (dtype := translated.tensors[name].dtype).itemsize == 1:
                raise CheckpointError(
                    f"{source.name} stores {name} as {dtype.name}, in a layout of {self.quant_method} "
                    "that elm cannot read. Use the full-precision checkpoint, with a `quantization` section."
                )
        return translated


class _Translated:
    def __init__(self, importer: ForeignImporter, source: TensorSource, packed: list[tuple[Weight, Scheme]]) -> None:
        self.name, self.tensors = source.name, dict(source.tensors)
        self._importer, self._source = importer, source
        self._readers: dict[str, Callable[[Index], np.ndarray]] = {}
        expected = {name: info for weight, _ in packed for name, info in importer.tensors(weight).items()}
        _check(expected, source)
        for name in expected:
            del self.tensors[name]
        for weight, scheme in packed:
            for name in importer.verify(source, weight):
                self.tensors.pop(name, None)  # A layer's experts may share it.
            readers = {CODES: self._codes, SCALES: self._scales, ZEROS: self._zeros, ORDER: self._order}
            for ending, part in stored_parts(abstract_packed((weight.rows, weight.columns), scheme)).items():
                self.tensors[f"{weight.path}.weight{ending}"] = TensorInfo(part.shape, part.dtype)
                self._readers[f"{weight.path}.weight{ending}"] = partial(readers[ending], weight, scheme)

    def read(self, tensor: str, index: Index = ()) -> np.ndarray:
        if tensor not in self._readers:
            return self._source.read(tensor, index)
        return self._readers[tensor](index or tuple(slice(0, size) for size in self.tensors[tensor].shape))

    def _codes(self, weight: Weight, scheme: Scheme, index: Index) -> np.ndarray:
        rows, span = index
        if scheme.reordered:
            bits, order = scheme.format.bits, self._importer.order(self._source, weight)
            whole = self._importer.codes(self._source, weight, rows, slice(0, -(-weight.columns * bits // 8)))
            codes = take_codes(whole, order, bits)[:, span]
        else:
            codes = self._importer.codes(self._source, weight, rows, span)
        return np.pad(codes, ((0, 0), (0, span.stop - span.start - codes.shape[1])))

    def _scales(self, weight: Weight, scheme: Scheme, index: Index) -> np.ndarray:
        return self._importer.scales(self._source, weight, index[0], numbers(index[1]) * scheme.block_size)

    def _zeros(self, weight: Weight, scheme: Scheme, index: Index) -> np.ndarray:
        return self._importer.zeros(self._source, weight, index[0], numbers(index[1]) * scheme.block_size).view(np.int8)

    def _order(self, weight: Weight, _: Scheme, index: Index) -> np.ndarray:
        copies, columns = index
        return np.tile(self._importer.order(self._source, weight)[columns], (copies.stop - copies.start, 1))


def _scale_dtype(expected: dict[str, Expected], stored: Mapping[str, TensorInfo]) -> str | None:
    """Scales that may be any float are held as they are stored."""
    dtypes = (stored[name].dtype.name for name, info in expected.items() if info.dtypes == FLOATS and name in stored)
    return next((dtype for dtype in dtypes if dtype in FLOATS), None)


def _check(expected: dict[str, Expected], source: TensorSource) -> None:
    check_tensors({name: info.shape for name, info in expected.items()}, source)
    for name, info in expected.items():
        if (dtype := source.tensors[name].dtype.name) not in info.dtypes:
            raise CheckpointError(f"{source.name} stores {name} as {dtype}, but elm reads {' or '.join(info.dtypes)}.")


def _weights(model: Model) -> Iterator[Weight]:
    """A classifier's head trains in full, so it is never held packed."""
    heads = [part.module for part in model.head_parts()]
    for parameter in model.parameters():
        module = parameter.module
        if any(module is head for head in heads):
            continue
        if parameter.attribute != "weight" or not isinstance(module, Matrix) or isinstance(module, Embedding):
            continue
        *stack, rows, columns = parameter.variable.get_value().shape
        has_bias = getattr(module, "bias", None) is not None
        for name in parameter.names:
            path, rule = name.removesuffix(".weight"), parameter.rules.get(name)
            yield Weight(path, rows, columns, rule, module.quantizable, bool(stack), has_bias)


def is_listed(path: str, patterns: Iterable[str]) -> bool:
    """Whether a list of modules names the path, or a module that holds it. `*` stands for anything."""
    return any(fnmatchcase(f".{path}.", f"*.{pattern.strip('.')}.*") for pattern in patterns)


def block_size(columns: int, group_size: int) -> int:
    """A scale for a whole row is repeated in blocks, so that devices can split the row."""
    if 0 < group_size < columns:
        return group_size
    return next((size for size in (128, 64, 32) if columns % size == 0), columns)
