"""Join the factors of many PEFT adapters into one bank for each layer."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from elm.checkpoint.adapter_batchable import batchable_parts
from elm.checkpoint.adapter_factors import PlainFactors
from elm.checkpoint.adapter_tensors import factor_name
from elm.checkpoint.load import Binding, load_bindings
from elm.checkpoint.source import Index, TensorInfo
from elm.errors import CheckpointError
from elm.layers.lora_bank import LoraBank
from elm.models.base import Model
from elm.models.parameters import Part


def read_banks(model: Model, adapters: Sequence[PlainFactors], *, load: bool) -> dict[tuple[str, ...], LoraBank]:
    """By the paths of the layers that they adapt. The adapters' ids count from 1. Unless loaded, they are abstract."""
    banks = {}
    for part in batchable_parts(model):
        found = [adapter.find(part) for adapter in adapters]
        ranks = [each.highest_rank(paths) if paths else 0 for each, paths in zip(adapters, found, strict=True)]
        if not any(ranks):
            continue
        banks[part.paths] = bank = LoraBank(part.module.weight, (0, *ranks), model.runtime.dtype)
        for weight, half in ((bank.a, "A"), (bank.b, "B")) if load else ():
            source = _Joined(part, half, adapters, ranks, model.runtime.dtype)
            load_bindings([Binding(weight, part.paths)], source, model.runtime)
    return banks


class _Joined:
    """A tensor source with one half of a bank for each of a part's paths. Layers that an adapter skips get zeros."""

    name = "inference.adapters"

    def __init__(
        self, part: Part, half: str, adapters: Sequence[PlainFactors], ranks: Sequence[int], dtype: np.dtype
    ) -> None:
        shape = part.module.weight.get_value().shape
        joined = TensorInfo((sum(ranks), shape[-1 if half == "A" else -2]), np.dtype(dtype))
        self.tensors = dict.fromkeys(part.paths, joined)
        self._half = half
        self._rows = [
            (each, end - rank, end) for each, rank, end in zip(adapters, ranks, accumulate(ranks), strict=True)
        ]
        for adapter, rank in zip(adapters, ranks, strict=True):
            adapter.stack(adapter.find(part), shape, rank)

    def read(self, tensor: str, index: Index = ()) -> np.ndarray:
        info, name = self.tensors[tensor], factor_name(tensor, self._half)
        rows, columns = index or (slice(0, size) for size in info.shape)
        values = np.zeros((rows.stop - rows.start, columns.stop - columns.start), info.dtype)
        for adapter, start, end in self._rows:
            first, last = max(start, rows.start), min(end, rows.stop)
            if first >= last or name not in adapter.tensors:
                continue
            factor = adapter.read(name) if self._half == "A" else adapter.read(name).T * adapter.scale
            own = values[first - rows.start : last - rows.start]
            own[:] = factor[first - start : last - start, columns]
            # Masking multiplies by zero, so inf or NaN would reach the tokens of other adapters.
            if not np.isfinite(own).all():
                raise CheckpointError(f"{adapter.name} has values in {name} that are not finite in {info.dtype}.")
        return values
