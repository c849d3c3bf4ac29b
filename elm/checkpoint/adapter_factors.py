"""An adapter's factors in one form, whatever they adapt: for each path, an A of [rank, in] and a B of [out, rank]."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from elm.checkpoint.adapter_config import rank_and_scale
from elm.checkpoint.adapter_tensors import FusedLayout, factor_name, fused_factor_name, table_factor_name
from elm.checkpoint.source import Index, TensorInfo, TensorSource, check_tensors
from elm.layers.linear import Embedding
from elm.layers.moe import ExpertMatrices
from elm.models.base import Model
from elm.models.parameters import Part
from elm.models.targets import experts_path, fused_name, names_path

Pair = tuple[np.ndarray, np.ndarray]


class _Found(NamedTuple):
    rank: int
    scale: float
    read: Callable[[], Pair]
    is_fused: bool = False


class PlainFactors:
    """The layers of a stack share one rank and scale. Lower ranks are padded with zeros, and B takes up the scale."""

    def __init__(self, model: Model, source: TensorSource, config: dict[str, Any]) -> None:
        self.name, self.tensors = source.name, dict(source.tensors)
        self.scale = rank_and_scale(config)[1]
        self.used: set[str] = set()
        """The stored tensors that have been matched to a layer."""
        self._model, self._source, self._config = model, source, config
        self._found: dict[str, _Found] = {}
        self._halves: dict[str, tuple[str, str]] = {}
        # Experts are read one after another, from the same two tensors.
        self._read_pair = lru_cache(1)(lambda a, b: (source.read(a), source.read(b)))

    def find(self, part: Part) -> list[str]:
        """The part's paths that have factors."""
        shape = part.module.weight.get_value().shape
        if isinstance(part.module, ExpertMatrices):
            for start in range(0, len(part.paths), shape[-3]):
                self._find_fused(part, part.paths[start : start + shape[-3]], shape[-2:])
        for path in part.paths:
            self._find_single(path, shape[-2:], isinstance(part.module, Embedding))
        return [path for path in part.paths if path in self._found]

    def highest_rank(self, paths: Iterable[str]) -> int:
        return max(self._found[path].rank for path in paths)

    def is_fused(self, path: str) -> bool:
        return self._found[path].is_fused

    def stack(self, paths: Iterable[str], shape: tuple[int, ...], rank: int) -> None:
        """Offer the factors of these layers, whose weights have `shape`, at a common rank."""
        for path in paths:
            for half, own in (("A", (rank, shape[-1])), ("B", (shape[-2], rank))):
                self.tensors[factor_name(path, half)] = TensorInfo(own, np.dtype(np.float32))
                self._halves[factor_name(path, half)] = path, half

    def read(self, tensor: str, index: Index = ()) -> np.ndarray:
        if tensor not in self._halves:
            return self._source.read(tensor, index)
        path, half = self._halves[tensor]
        found = self._found[path]
        a, b = found.read()
        values = a.astype(np.float32) if half == "A" else b.astype(np.float32) * (found.scale / self.scale)
        missing = np.subtract(self.tensors[tensor].shape, values.shape)
        return np.pad(values, [(0, count) for count in missing])[index]

    def _find_single(self, path: str, shape: tuple[int, ...], is_table: bool) -> None:
        a, b = ((table_factor_name if is_table else factor_name)(path, half) for half in "AB")
        if a not in self._source.tensors and b not in self._source.tensors:
            return
        (rank, scale), (outputs, inputs) = rank_and_scale(self._config, path), shape

        def read() -> Pair:
            first, second = self._read_pair(a, b)
            return (second.T, first.T) if is_table else (first, second)

        self._use({a: (rank, outputs), b: (inputs, rank)} if is_table else {a: (rank, inputs), b: (outputs, rank)})
        self._found[path] = _Found(rank, scale, read)

    def _find_fused(self, part: Part, paths: Sequence[str], shape: tuple[int, ...]) -> None:
        """`paths` are those of one layer's experts."""
        description, module, own = self._model.description, experts_path(paths[0]), fused_name(self._model, part)
        targets = self._config.get("target_parameters") or ()
        if not names_path(description, targets, f"{module}.{own}"):
            return
        depth = own != "down_proj" and names_path(description, targets, f"{module}.down_proj")
        a, b = (fused_factor_name(module, depth, half) for half in "AB")
        rank, scale = rank_and_scale(self._config, description.peft_path(f"{module}.{own}"))
        layout = FusedLayout.of(description, part)
        self._use(dict(zip((a, b), layout.shapes(len(paths), shape[0], shape[1], rank), strict=True)))

        def read(expert: int) -> Pair:
            every_a, every_b = layout.split(*self._read_pair(a, b), len(paths))
            return every_a[expert], every_b[expert, layout.own_rows(shape[0])]

        self._found |= {path: _Found(rank, scale, partial(read, expert), True) for expert, path in enumerate(paths)}

    def _use(self, shapes: dict[str, Any]) -> None:
        check_tensors(shapes, self._source)
        self.used |= shapes.keys()
