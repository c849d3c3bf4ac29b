"""8-bit floats with a scale for each tile of rows and columns, as DeepSeek-V3 stores them."""

from typing import Literal

import numpy as np
from pydantic import PositiveInt

from elm.checkpoint.importers.foreign import (
    FLOATS,
    Expected,
    ForeignImporter,
    Weight,
    block_size,
    clipped,
    gather,
    is_listed,
    numbers,
)
from elm.checkpoint.source import TensorSource
from elm.quant.imported import FP8
from elm.quant.packed import Scheme


class Fp8(ForeignImporter):
    inert = frozenset({"dequantize"})

    weight_block_size: tuple[PositiveInt, PositiveInt]
    fmt: Literal["e4m3"] = "e4m3"
    activation_scheme: Literal["dynamic"] = "dynamic"
    scale_fmt: Literal["float", "ue8m0"] = "float"
    """With `ue8m0` the scales are powers of two. elm reads them where they are stored as wider floats."""
    expert_dtype: Literal["fp8"] = "fp8"
    modules_to_not_convert: tuple[str, ...] = ()
    ignored_layers: tuple[str, ...] = ()

    @property
    def rounds_activations(self) -> bool:
        return True

    def packs(self, weight: Weight) -> bool:
        skipped = is_listed(weight.path, (*self.modules_to_not_convert, *self.ignored_layers))
        return weight.is_linear and weight.in_block and not skipped

    def scheme(self, weight: Weight) -> Scheme | None:
        return None if weight.rule else Scheme(FP8, block_size(weight.columns, self.weight_block_size[1]))

    def tensors(self, weight: Weight) -> dict[str, Expected]:
        height, width = self.weight_block_size
        tiles = -(-weight.rows // height), -(-weight.columns // width)
        return {
            f"{weight.path}.weight_scale_inv": Expected(tiles, FLOATS),
            f"{weight.path}.weight": Expected((weight.rows, weight.columns), ("float8_e4m3fn",)),
        }

    def codes(self, source: TensorSource, weight: Weight, rows: slice, span: slice) -> np.ndarray:
        return source.read(f"{weight.path}.weight", (rows, clipped(span, weight.columns))).view(np.uint8)

    def scales(self, source: TensorSource, weight: Weight, rows: slice, starts: np.ndarray) -> np.ndarray:
        height, width = self.weight_block_size
        return gather(source, f"{weight.path}.weight_scale_inv", numbers(rows) // height, starts // width)
