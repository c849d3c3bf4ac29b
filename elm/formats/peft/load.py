"""Load a PEFT adapter into a model."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from elm.errors import CheckpointError
from elm.formats.load import Binding, load_bindings
from elm.formats.names import renamed_for
from elm.formats.peft.folder import (
    ADDED,
    MAGNITUDE,
    PREFIX,
    TOKEN_ROWS,
    FusedLayout,
    PeftAdapter,
    cannot_train,
    factor_name,
    fused_factor_name,
    name_in_base,
    rank_and_scale,
    table_factor_name,
    table_rows_in,
    token_indices,
)
from elm.formats.source import Combined, Index, Places, TensorInfo, TensorSource, check_tensors
from elm.layers.encoders import PlainProjection
from elm.layers.ffn.moe import ExpertMatrices, Router
from elm.layers.linear import Embedding, Matrix
from elm.layers.lora import Lora, TokenRows
from elm.layers.weights import Saved, SavedBuffer, retype
from elm.models.base import Model
from elm.models.description import Description
from elm.models.lora import experts_path, fused_name, modules_named, names_path, save_modules, untied
from elm.models.parameters import Part, split_runs
from elm.ops.matmul.stored import is_stored

Pair = tuple[np.ndarray, np.ndarray]


class _Found(NamedTuple):
    rank: int
    scale: float
    read: Callable[[], Pair]
    is_fused: bool = False


class PlainFactors:
    """A tensor source with an adapter's factors, one pair for each layer and expert.

    The layers of a stack share one rank and scale, so lower ranks are padded with zeros, and B absorbs the scale.
    """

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
        """Match the adapter's factors to a part, and return the paths that have any."""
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
            for half, factor_shape in (("A", (rank, shape[-1])), ("B", (shape[-2], rank))):
                self.tensors[factor_name(path, half)] = TensorInfo(factor_shape, np.dtype(np.float32))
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
        description, module, fused = self._model.description, experts_path(paths[0]), fused_name(self._model, part)
        targets = self._config.get("target_parameters") or ()
        if not names_path(description, targets, f"{module}.{fused}"):
            return
        depth = fused != "down_proj" and names_path(description, targets, f"{module}.down_proj")
        a, b = (fused_factor_name(module, depth, half) for half in "AB")
        rank, scale = rank_and_scale(self._config, description.peft_path(f"{module}.{fused}"))
        layout = FusedLayout.of(description, part)
        self._use(dict(zip((a, b), layout.shapes(len(paths), shape[0], shape[1], rank), strict=True)))

        def read(expert: int) -> Pair:
            every_a, every_b = layout.split(*self._read_pair(a, b), len(paths))
            return every_a[expert], every_b[expert, layout.stored_rows(shape[0])]

        self._found |= {path: _Found(rank, scale, partial(read, expert), True) for expert, path in enumerate(paths)}

    def _use(self, shapes: dict[str, tuple[int, int]]) -> None:
        check_tensors(shapes, self._source)
        self.used |= shapes.keys()


def changes_to_base(adapter: TensorSource, description: Description) -> list[str]:
    """Return the adapter's tensors that replace the base model's, apart from a classifier's head."""
    heads = [name for name in description.task.head if name in description.names]
    in_head = tuple(f"{PREFIX}{description.hugging_face_path(name)}." for name in heads)
    return sorted(name for name in adapter.tensors if not (ADDED.fullmatch(name) or name.startswith(in_head)))


def untied_for(adapter: TensorSource, description: Description) -> Description:
    """Untie `lm_head` if the adapter changes it or the embeddings, unless it only trains single rows."""
    if not description.has_tied_head:
        return description
    paths = tuple(f"{PREFIX}{description.hugging_face_path(name)}." for name in ("head", "embedding"))
    is_changed = any(name.startswith(paths) and ".token_adapter." not in name for name in adapter.tensors)
    return untied(description) if is_changed else description


class AdaptedBase(Combined):
    """The base model's tensors with the adapter's replacements. An untied `lm_head` is a copy of the embeddings."""

    def __init__(self, model: Model, base: TensorSource, adapter: TensorSource) -> None:
        description, base = model.description, renamed_for(model, base)
        places: Places = {name: (base, name) for name in base.tensors}
        changes = changes_to_base(adapter, description)
        # Beside its factors PEFT may save a layer's base weight, which a tied lm_head then shares.
        places |= {name_in_base(name): (adapter, name) for name in changes if ".base_layer." in name}
        if description.head_copies_table:
            head, table = (f"{description.hugging_face_path(name)}.weight" for name in ("head", "embedding"))
            if table in places:
                places.setdefault(head, places[table])
        places |= {name_in_base(name): (adapter, name) for name in changes if ".base_layer." not in name}
        super().__init__(base.name, places)


def _check_changes(model: Model, adapter: TensorSource) -> None:
    description = model.description
    places = {name for parameter in model.parameters() for name in parameter.tensors}
    if model.tied_table is not None:
        places.add(f"{description.hugging_face_path('head')}.weight")
    for stored in changes_to_base(adapter, description):
        if name_in_base(stored) not in places:
            raise CheckpointError(
                f"{adapter.name} holds {stored}, which has no place in {description.checkpoint.name}."
            )
    rows = table_rows_in(adapter, description) if model.vocabulary_parts() else 0
    if rows not in (0, description.spec.vocab_size):
        raise CheckpointError(
            f"{adapter.name} has embeddings of {rows:,} rows, but the model has "
            f"{description.spec.vocab_size:,}. Set model.config_overrides.vocab_size={rows}, "
            "and model.tokenizer to the tokenizer that it was trained with."
        )


def declare_adapter(model: Model, adapter: PeftAdapter, *, trains: bool, by_layer: bool = False) -> None:
    """Add its modules to an abstract model, and mark the weights that it holds whole.

    In a stack, zeros stand in for the factors that some layers lack. `by_layer` splits the stack instead.
    """
    description = model.description
    config, source = adapter.config_for(description), adapter.weights_for(description)
    _check_changes(model, source)
    _mark_saved(model, config, source, trains)
    factors = PlainFactors(model, source, config)
    dora = bool(config.get("use_dora"))
    if by_layer or dora:  # DoRA's magnitudes cannot be padded with zeros.
        adapted = {f"{path}.weight" for part in _adaptable(model) for path in factors.find(part)}
        split_runs(model, description, adapted)
    for part in _adaptable(model):
        module = part.module
        if paths := factors.find(part):
            module.lora = Lora(
                module.weight,
                factors.highest_rank(paths),
                factors.scale,
                rslora=bool(config.get("use_rslora")),
                dora=dora,
                is_table=isinstance(module, Embedding),
                shares_a=part.name.endswith(".gate_experts") and all(map(factors.is_fused, paths)),
            )
            _check_part(part, paths[0], factors, trains)
        if f"{PREFIX}{part.paths[0]}.{TOKEN_ROWS}" in source.tensors:
            module.token_rows = TokenRows(module.weight, _token_ids(model, part, config, source.name))
    used = {name for binding in _bindings(model, factors) for name in binding.tensors}
    used |= _tied_rows(model, source)
    if left := sorted(source.tensors.keys() - used - factors.used - {*changes_to_base(source, description)}):
        raise CheckpointError(
            f"{adapter.name} holds {left[0]}, which adapts no layer of {description.checkpoint.name}."
        )


def load_adapter(model: Model, adapter: PeftAdapter) -> None:
    """Load what `declare_adapter` added, and a classifier's head. `AdaptedBase` supplies the rest."""
    factors = PlainFactors(model, adapter.weights_for(model.description), adapter.config_for(model.description))
    load_bindings(_bindings(model, factors), factors, model.runtime)


def head_bindings(model: Model) -> list[Binding]:
    heads = [part.module for part in model.head_parts()]
    parameters = (parameter for parameter in model.parameters() if parameter.module in heads)
    return [Binding(parameter.variable, [f"{PREFIX}{parameter.names[0]}"]) for parameter in parameters]


def _adaptable(model: Model) -> list[Part]:
    matrices = (part for part in model.parts() if isinstance(part.module, Matrix))
    return [part for part in matrices if not isinstance(part.module, PlainProjection)]


def _bindings(model: Model, factors: PlainFactors) -> list[Binding]:
    wanted = [head for head in head_bindings(model) if head.tensors[0] in factors.tensors]
    for part in _adaptable(model):
        if (rows := part.module.token_rows) is not None:
            wanted.append(Binding(rows.values, [f"{PREFIX}{part.paths[0]}.{TOKEN_ROWS}"]))
        if (lora := part.module.lora) is None:
            continue
        paths = set(factors.find(part))
        factors.stack(paths, part.module.weight.get_value().shape, lora.rank)
        for half, weight in (("A", lora.a), ("B", lora.b)):
            if weight is not None:
                names = [factor_name(path, half) if path in paths else None for path in part.paths]
                wanted.append(Binding(weight, names))
        if lora.magnitude is not None:
            wanted.append(Binding(lora.magnitude, [f"{PREFIX}{path}.{MAGNITUDE}" for path in part.paths]))
    return wanted


def _check_part(part: Part, path: str, factors: PlainFactors, trains: bool) -> None:
    is_expert = isinstance(part.module, ExpertMatrices)
    if part.module.lora.magnitude is not None:
        if is_expert:
            raise CheckpointError(f"{factors.name} sets use_dora and adapts experts. Merge it with PEFT first.")
        if f"{PREFIX}{path}.{MAGNITUDE}" not in factors.tensors:
            raise CheckpointError(f"{factors.name} sets use_dora, but has no {MAGNITUDE} for {path}.")
    if trains and (isinstance(part.module, Router) or (is_expert and not factors.is_fused(path))):
        raise cannot_train(f"factors for {path}")


def _mark_saved(model: Model, config: dict[str, Any], source: TensorSource, trains: bool) -> None:
    changed = {name_in_base(name) for name in changes_to_base(source, model.description)}
    if trains:
        named = modules_named(model, config.get("modules_to_save") or ())
        save_modules(model, {path for paths in named.values() for path in paths}, trains=True)
    split_runs(model, model.description, changed)
    tables = [part.module for part in model.vocabulary_parts()]
    for parameter in list(model.parameters()):
        if parameter.names[0] not in changed or isinstance(parameter.variable, Saved):
            continue
        if trains and parameter.module not in tables:
            raise cannot_train(parameter.names[0])
        if not is_stored(parameter.variable.get_value()):
            retype(parameter.module, parameter.attribute, SavedBuffer)


def _tied_rows(model: Model, source: TensorSource) -> set[str]:
    """Return the copy of tied embeddings' trained rows that PEFT may write under the name of `lm_head`."""
    if model.tied_table is None:
        return set()
    paths = map(model.description.hugging_face_path, ("head", "embedding"))
    head, table = (f"{PREFIX}{path}.{TOKEN_ROWS}" for path in paths)
    is_copy = {head, table} <= source.tensors.keys() and np.array_equal(source.read(head), source.read(table))
    return {head} if is_copy else set()


def _token_ids(model: Model, part: Part, config: dict[str, Any], name: str) -> tuple[int, ...]:
    for ending, ids in token_indices(config).items():
        if part.name == "embedding" if ending is None else names_path(model.description, [ending], part.paths[0]):
            if max(ids, default=0) >= (rows := part.module.weight.get_value().shape[0]):
                raise CheckpointError(f"{name} trains row {max(ids)} of {part.paths[0]}, which has {rows}.")
            return tuple(ids)
    raise CheckpointError(f"{name} has trained rows for {part.paths[0]}, but no trainable_token_indices for it.")
