"""Quantized floats: FP8 as DeepSeek-V3 stores it, and MXFP4 as gpt-oss stores its experts."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, Self

import numpy as np
from pydantic import PositiveInt, model_validator

from elm.errors import CheckpointError
from elm.formats.packed.base import (
    FLOATS,
    Expected,
    ForeignImporter,
    Weight,
    block_size,
    clipped,
    gather,
    is_listed,
    numbers,
    present,
)
from elm.formats.source import TensorSource
from elm.models.rules import Rule, Transpose
from elm.quant.format import FP8
from elm.quant.packed import Scheme, scheme_named

_BLOCK, _BLOCK_BYTES = 32, 16


class Fp8(ForeignImporter):
    """8-bit floats with a scale for each tile of rows and columns, or for each matrix."""

    inert = frozenset({"dequantize", "act_per_tensor"})

    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None
    """With None, each matrix has one scale."""
    weight_per_tensor: bool = False
    fmt: Literal["e4m3", "float8_e4m3fn"] = "e4m3"
    activation_scheme: Literal["dynamic", "static"] = "dynamic"
    scale_fmt: Literal["float", "ue8m0"] = "float"
    """With `ue8m0` the scales are powers of two. elm reads them where they are stored as wider floats."""
    expert_dtype: Literal["fp8"] = "fp8"
    modules_to_not_convert: tuple[str, ...] = ()
    ignored_layers: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _has_one_kind_of_scale(self) -> Self:
        if self.weight_per_tensor and self.weight_block_size:
            raise ValueError("its config has both weight_per_tensor and weight_block_size")
        return self

    @property
    def rounds_activations(self) -> bool:
        return True

    def packs(self, weight: Weight) -> bool:
        skipped = is_listed(weight.path, (*self.modules_to_not_convert, *self.ignored_layers))
        return weight.is_linear and weight.in_block and not skipped

    def scheme(self, weight: Weight) -> Scheme | None:
        if Transpose() in _rule_of(weight).transforms:
            return None
        return Scheme(FP8, block_size(weight.columns, self.weight_block_size[1] if self.weight_block_size else -1))

    def tensors(self, weight: Weight) -> dict[str, Expected]:
        name, shape = _stored(weight)
        tiles = None
        if self.weight_block_size:
            height, width = self.weight_block_size
            tiles = *shape[:-2], -(-shape[-2] // height), -(-shape[-1] // width)
        return {f"{name}_scale_inv": Expected(tiles, FLOATS), name: Expected(shape, ("float8_e4m3fn",))}

    def verify(self, source: TensorSource, weight: Weight) -> Iterator[str]:
        name, shape = _stored(weight)
        # Fused experts have one scale for each expert, or one for each projection of each.
        counts = math.prod(shape[:-2]), math.prod(shape[:-1]) // weight.rows
        if not self.weight_block_size and math.prod(source.tensors[f"{name}_scale_inv"].shape) not in counts:
            raise CheckpointError(f"{source.name} has no weight_block_size, but {name}_scale_inv has several scales.")
        if self.activation_scheme == "static":
            yield from present(source, f"{weight.path}.activation_scale", f"{name}_activation_scale")

    def codes(self, source: TensorSource, weight: Weight, rows: slice, span: slice) -> np.ndarray:
        places = _places(weight, rows, clipped(span, weight.columns))
        box = source.read(_stored(weight)[0], tuple(slice(part.start, part.stop) for part in places))
        return box.reshape(box.shape[-2:])[:: places[-2].step].view(np.uint8)

    def scales(self, source: TensorSource, weight: Weight, rows: slice, starts: np.ndarray) -> np.ndarray:
        name, shape = _stored(weight)
        *expert, stored_rows, _ = map(numbers, _places(weight, rows, slice(0, weight.columns)))
        if self.weight_block_size:
            height, width = self.weight_block_size
            scales = gather(source, f"{name}_scale_inv", *expert, stored_rows // height, starts // width)
            return scales.reshape(-1, len(starts))
        scales = source.read(f"{name}_scale_inv").reshape(*shape[:-2], -1)
        by_row = scales[(*expert, stored_rows * scales.shape[-1] // shape[-2])]
        return by_row[:, None].repeat(len(starts), axis=1)


def _rule_of(weight: Weight) -> Rule:
    return weight.rule or Rule((), f"{weight.path}.weight")


def _stored(weight: Weight) -> tuple[str, tuple[int, ...]]:
    """The name and shape of the tensor that holds the weight, alone or with a layer's other experts."""
    rule = _rule_of(weight)
    return str(rule.tensor), rule.locate((weight.rows, weight.columns))[0]


def _places(weight: Weight, rows: slice, columns: slice) -> tuple[slice, ...]:
    return _rule_of(weight).locate((weight.rows, weight.columns), (rows, columns))[1]


class Mxfp4(ForeignImporter):
    """4-bit floats in blocks of 32, each with a power of two as its scale."""

    inert = frozenset({"dequantize"})

    modules_to_not_convert: tuple[str, ...] = ()

    def packs(self, weight: Weight) -> bool:
        return not is_listed(weight.path, self.modules_to_not_convert)

    def scheme(self, weight: Weight) -> Scheme | None:
        return scheme_named("mxfp4", _BLOCK) if weight.is_fused and weight.columns % _BLOCK == 0 else None

    def tensors(self, weight: Weight) -> dict[str, Expected]:
        rule = _untransposed_rule(weight)
        shape, _ = rule.locate((weight.rows, weight.columns // _BLOCK))
        return {
            f"{rule.tensor}_blocks": Expected((*shape, _BLOCK_BYTES), ("uint8",)),
            f"{rule.tensor}_scales": Expected(shape, ("uint8",)),
        }

    def codes(self, source: TensorSource, weight: Weight, rows: slice, span: slice) -> np.ndarray:
        blocks = _read_blocks(
            source, weight, "_blocks", rows, slice(span.start // _BLOCK_BYTES, span.stop // _BLOCK_BYTES)
        )
        return blocks.reshape(len(blocks), -1)

    def scales(self, source: TensorSource, weight: Weight, rows: slice, starts: np.ndarray) -> np.ndarray:
        return _read_blocks(
            source, weight, "_scales", rows, slice(int(starts[0]) // _BLOCK, int(starts[-1]) // _BLOCK + 1)
        )


def _untransposed_rule(weight: Weight) -> Rule:
    """Packed experts are [out, in], though plain ones are stored transposed."""
    assert weight.rule is not None
    return replace(weight.rule, transforms=tuple(step for step in weight.rule.transforms if step != Transpose()))


def _read_blocks(source: TensorSource, weight: Weight, ending: str, rows: slice, blocks: slice) -> np.ndarray:
    rule = _untransposed_rule(weight)
    _, index = rule.locate((weight.rows, weight.columns // _BLOCK), (rows, blocks))
    box = source.read(f"{rule.tensor}{ending}", tuple(slice(part.start, part.stop) for part in index))
    return rule.load(box[tuple(slice(None, None, part.step) for part in index)])
