"""Join the factors of many PEFT adapters into one bank for each layer."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from elm.data.tokenizer import TOKENS_FILE
from elm.errors import CheckpointError
from elm.formats.load import Binding, load_bindings
from elm.formats.peft.folder import TOKEN_ROWS, PeftAdapter, factor_name, name_in_base
from elm.formats.peft.load import PlainFactors, changes_to_base
from elm.formats.source import Index, TensorInfo, TensorSource
from elm.layers.ffn.moe import ExpertMatrices
from elm.layers.linear import Linear, Matrix
from elm.layers.lora import LoraBank
from elm.models.base import Model
from elm.models.parameters import Part


def open_batchable(model: Model, adapter: PeftAdapter) -> PlainFactors:
    """Return the adapter's factors. Refuse it unless each tensor belongs to a layer that can take a bank."""
    name, description = adapter.name, model.description
    config, source = adapter.config_for(description), adapter.weights_for(description)
    if (task := config.get("task_type")) not in (None, description.task.peft_type):
        raise CheckpointError(f"{name} is an adapter for {task}, and the model is {model.task}.")
    if config.get("use_dora"):
        raise _cannot_batch(name, "sets use_dora")
    if adapter.read_optional_json(TOKENS_FILE) or any(tensor.endswith(TOKEN_ROWS) for tensor in source.tensors):
        raise _cannot_batch(name, "has new or trained tokens")
    factors = PlainFactors(model, source, config)
    for part in (part for part in model.parts() if isinstance(part.module, Matrix)):
        paths = factors.find(part)
        if paths and (obstacle := _obstacle(model, part)) and not _is_untrained_tower(model, paths, source):
            raise _cannot_batch(name, f"adapts {obstacle} ({paths[0]})")
    whole = set(map(name_in_base, changes_to_base(source, description)))
    if replaced := sorted(whole.intersection(tensor for weight in model.parameters() for tensor in weight.tensors)):
        raise _cannot_batch(name, f"holds {replaced[0]} whole, as modules_to_save and bias do")
    if left := sorted(source.tensors.keys() - factors.used):
        raise CheckpointError(f"{name} holds {left[0]}, which adapts no layer of {description.checkpoint.name}.")
    if not factors.used:
        raise CheckpointError(f"{name} has no factors for {description.checkpoint.name}.")
    return factors


def _obstacle(model: Model, part: Part) -> str | None:
    if model.description.is_in_tower(part.paths[0]):
        return "a vision tower"
    if part.layers is None:
        return "the embeddings, the head or another layer outside the blocks"
    if isinstance(part.module, ExpertMatrices):
        return "experts"
    if not isinstance(part.module, Linear):
        return "a router or a gate"
    # Generation folds this weight into the queries, and never multiplies a token by it.
    return "latent attention's expansion" if part.name.endswith(".kv_b_proj") else None


def _is_untrained_tower(model: Model, paths: list[str], source: TensorSource) -> bool:
    """Whether these are tower layers whose B factors are zero, as training on text alone leaves them."""
    names = (factor_name(path, "B") for path in paths)
    is_zero = (name in source.tensors and not source.read(name).any() for name in names)
    return model.description.is_in_tower(paths[0]) and all(is_zero)


def _cannot_batch(name: str, what: str) -> CheckpointError:
    return CheckpointError(f"{name} {what}, and so cannot share a batch. Serve it by itself, as model.adapter.")


def read_banks(model: Model, adapters: Sequence[PlainFactors], *, load: bool) -> dict[tuple[str, ...], LoraBank]:
    """Return the banks by the paths of the layers that they adapt. Adapter ids count from 1.

    Without `load`, the banks are abstract.
    """
    banks = {}
    for part in (part for part in model.parts() if _obstacle(model, part) is None):
        found = [adapter.find(part) for adapter in adapters]
        ranks = [adapter.highest_rank(paths) if paths else 0 for adapter, paths in zip(adapters, found, strict=True)]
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
        self._rows = list(zip(adapters, pairwise(accumulate(ranks, initial=0)), strict=True))
        for adapter, rank in zip(adapters, ranks, strict=True):
            adapter.stack(adapter.find(part), shape, rank)

    def read(self, tensor: str, index: Index = ()) -> np.ndarray:
        info, name = self.tensors[tensor], factor_name(tensor, self._half)
        rows, columns = index or (slice(0, size) for size in info.shape)
        values = np.zeros((rows.stop - rows.start, columns.stop - columns.start), info.dtype)
        for adapter, (start, end) in self._rows:
            first, last = max(start, rows.start), min(end, rows.stop)
            if first >= last or name not in adapter.tensors:
                continue
            factor = adapter.read(name) if self._half == "A" else adapter.read(name).T * adapter.scale
            piece = values[first - rows.start : last - rows.start]
            piece[:] = factor[first - start : last - start, columns]
            # Masking multiplies by zero, so inf or NaN would reach the tokens of other adapters.
            if not np.isfinite(piece).all():
                raise CheckpointError(f"{adapter.name} has values in {name} that are not finite in {info.dtype}.")
        return values
