"""AWQ in AutoAWQ's GEMM layout: 4-bit integers in 32-bit words along the outputs, with the inputs first."""

from typing import Annotated, Literal

import numpy as np
from pydantic import BeforeValidator, Field

from elm.formats.packed.base import (
    FLOATS,
    Expected,
    ForeignImporter,
    Weight,
    block_size,
    field_of,
    gather,
    is_listed,
    numbers,
)
from elm.formats.source import TensorSource
from elm.quant.format import integers
from elm.quant.packed import Scheme

# Where each of eight outputs lies in their word.
_PLACES = np.array([0, 4, 1, 5, 2, 6, 3, 7])
Gemm = Annotated[Literal["gemm"], BeforeValidator(lambda name: str(name).lower())]


class Awq(ForeignImporter):
    splits_experts = True
    # This layout stores its zero points even where they are all in the middle.
    inert = frozenset({"zero_point", "sym", "do_fuse", "fuse_max_seq_len", "modules_to_fuse", "exllama_config", "meta"})

    bits: Literal[4] = 4
    group_size: Annotated[int, Field(gt=0, multiple_of=2)] | Literal[-1] = 128
    method: Literal["awq"] = "awq"
    pack_dtype: Literal["int32"] = "int32"
    lm_head: bool = False
    version: Gemm = "gemm"
    format: Gemm = "gemm"
    checkpoint_format: Gemm = "gemm"
    backend: Literal["autoawq", "auto"] = "auto"
    """`llm-awq` has a layout of its own."""
    desc_act: Literal[False] = False
    modules_to_not_convert: tuple[str, ...] = ()

    def packs(self, weight: Weight) -> bool:
        skipped = is_listed(weight.path, self.modules_to_not_convert)
        return weight.is_linear and (weight.in_block or self.lm_head) and not skipped

    def scheme(self, weight: Weight) -> Scheme | None:
        size = block_size(weight.columns, self.group_size)
        return None if weight.is_fused else Scheme(integers(4, symmetric=False), size, "float16", zero_point=True)

    def tensors(self, weight: Weight) -> dict[str, Expected]:
        groups, words = -(-weight.columns // self._group(weight)), -(-weight.rows // 8)
        return {
            f"{weight.path}.qweight": Expected((weight.columns, words), ("int32",)),
            f"{weight.path}.qzeros": Expected((groups, words), ("int32",)),
            f"{weight.path}.scales": Expected((groups, weight.rows), FLOATS),
        }

    def codes(self, source: TensorSource, weight: Weight, rows: slice, span: slice) -> np.ndarray:
        columns = np.arange(2 * span.start, min(2 * span.stop, weight.columns))
        codes = _unpacked(source, f"{weight.path}.qweight", columns, rows)
        return codes[:, ::2] | codes[:, 1::2] << 4

    def scales(self, source: TensorSource, weight: Weight, rows: slice, starts: np.ndarray) -> np.ndarray:
        return gather(source, f"{weight.path}.scales", starts // self._group(weight), numbers(rows)).T

    def zeros(self, source: TensorSource, weight: Weight, rows: slice, starts: np.ndarray) -> np.ndarray:
        return _unpacked(source, f"{weight.path}.qzeros", starts // self._group(weight), rows)

    def _group(self, weight: Weight) -> int:
        return weight.columns if self.group_size == -1 else self.group_size


def _unpacked(source: TensorSource, tensor: str, inputs: np.ndarray, rows: slice) -> np.ndarray:
    word, place = np.divmod(numbers(rows), 8)
    return field_of(gather(source, tensor, inputs, word), _PLACES[place], 4).T
