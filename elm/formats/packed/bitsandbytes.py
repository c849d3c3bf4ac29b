"""bitsandbytes' NF4: the flattened weight in blocks of 64, whose scales may be quantized too."""

import json
import math
from typing import Any, Literal

import numpy as np

from elm.errors import CheckpointError
from elm.formats.packed.base import Expected, ForeignImporter, Weight, is_listed, numbers
from elm.formats.source import TensorSource
from elm.quant.format import NF4, NF4_LEVELS
from elm.quant.packed import Scheme

_BLOCK, _NESTED_BLOCK = 64, 256
_STATE = "quant_state.bitsandbytes__nf4"


class BitsAndBytes(ForeignImporter):
    inert = frozenset(
        {"_load_in_4bit", "_load_in_8bit", "bnb_4bit_compute_dtype"}
        | {"llm_int8_threshold", "llm_int8_has_fp16_weight", "llm_int8_enable_fp32_cpu_offload"}
    )

    load_in_8bit: Literal[False] = False
    load_in_4bit: Literal[True]
    bnb_4bit_quant_type: Literal["nf4"]
    bnb_4bit_use_double_quant: bool = False
    bnb_4bit_quant_storage: Literal["uint8"] = "uint8"
    llm_int8_skip_modules: list[str] | None = None

    def packs(self, weight: Weight) -> bool:
        if self.llm_int8_skip_modules is None:
            return weight.is_linear and weight.in_block
        return weight.is_linear and not is_listed(weight.path, self.llm_int8_skip_modules)

    def scheme(self, weight: Weight) -> Scheme | None:
        # Blocks run on from one row to the next, so a shorter block is used where they do not end with the row.
        return None if weight.is_fused or weight.columns % 2 else Scheme(NF4, math.gcd(weight.columns, _BLOCK))

    def tensors(self, weight: Weight) -> dict[str, Expected]:
        name, size = f"{weight.path}.weight", weight.rows * weight.columns
        blocks, nested = -(-size // _BLOCK), self.bnb_4bit_use_double_quant
        tensors = {
            f"{name}.absmax": Expected((blocks,), ("uint8",) if nested else ("float32",)),
            name: Expected((size // 2, 1), ("uint8",)),
            f"{name}.quant_map": Expected((16,), ("float32",)),
            f"{name}.{_STATE}": Expected(None, ("uint8",)),
        }
        if nested:
            tensors[f"{name}.nested_absmax"] = Expected((-(-blocks // _NESTED_BLOCK),), ("float32",))
            tensors[f"{name}.nested_quant_map"] = Expected((256,), ("float32",))
        return tensors

    def verify(self, source: TensorSource, weight: Weight) -> tuple[()]:
        state = _state(source, weight)
        wanted: dict[str, object] = {"blocksize": _BLOCK, "shape": [weight.rows, weight.columns]}
        if self.bnb_4bit_use_double_quant:
            wanted["nested_blocksize"] = _NESTED_BLOCK
        for key, value in wanted.items():
            if state.get(key) != value:
                raise CheckpointError(f"{source.name} packs {weight.path} with {key}={state.get(key)}, not {value}.")
        if not np.array_equal(source.read(f"{weight.path}.weight.quant_map"), np.array(NF4_LEVELS, np.float32)):
            raise CheckpointError(f"{source.name} packs {weight.path} with other levels than NF4's.")
        return ()

    def codes(self, source: TensorSource, weight: Weight, rows: slice, span: slice) -> np.ndarray:
        width = weight.columns // 2
        flat = source.read(f"{weight.path}.weight", (slice(rows.start * width, rows.stop * width),))
        codes = flat.reshape(-1, width)[:, span]
        # The first of two codes is in the high half of their byte.
        return codes >> 4 | codes << 4

    def scales(self, source: TensorSource, weight: Weight, rows: slice, starts: np.ndarray) -> np.ndarray:
        name, blocks = f"{weight.path}.weight", (numbers(rows)[:, None] * weight.columns + starts) // _BLOCK
        first, last = int(blocks[0, 0]), int(blocks[-1, -1])
        scales = source.read(f"{name}.absmax", (slice(first, last + 1),))[blocks - first]
        if not self.bnb_4bit_use_double_quant:
            return scales
        levels = source.read(f"{name}.nested_quant_map")[scales]
        offset = np.float32(_state(source, weight)["nested_offset"])
        return levels * source.read(f"{name}.nested_absmax")[blocks // _NESTED_BLOCK] + offset


def _state(source: TensorSource, weight: Weight) -> dict[str, Any]:
    name = f"{weight.path}.weight.{_STATE}"
    try:
        return json.loads(source.read(name).tobytes())
    except ValueError as error:
        raise CheckpointError(f"{source.name} is damaged: {name} is not valid JSON.") from error
