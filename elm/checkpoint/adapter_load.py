"""Give a model the adapter that a PEFT folder holds."""

from typing import Any

import numpy as np

from elm.checkpoint.adapted_base import changes_to_base, check_changes
from elm.checkpoint.adapter_factors import PlainFactors
from elm.checkpoint.adapter_folder import cannot_train, open_adapter_for
from elm.checkpoint.adapter_tensors import MAGNITUDE, PREFIX, TOKEN_ROWS, factor_name, name_in_base, token_indices
from elm.checkpoint.load import Binding, load_bindings
from elm.checkpoint.source import TensorSource
from elm.errors import CheckpointError
from elm.hub import Repository
from elm.layers.linear import Embedding, Matrix
from elm.layers.lora import Lora
from elm.layers.moe import ExpertMatrices
from elm.layers.router import Router
from elm.layers.token_rows import TokenRows
from elm.layers.vision import PlainProjection
from elm.layers.weights import Saved, SavedBuffer, retype
from elm.models.base import Model
from elm.models.lora import save_modules
from elm.models.parameters import Part, split_runs
from elm.models.targets import modules_named, names_path
from elm.ops.matmul.stored import is_stored


def declare_adapter(model: Model, repository: Repository, *, trains: bool, by_layer: bool = False) -> None:
    """Add its modules to an abstract model, and mark the weights that it holds whole.

    In a stack, zeros stand in for the factors that some layers lack. `by_layer` splits the stack instead.
    """
    config, source = open_adapter_for(repository, model.description)
    check_changes(model, source)
    _mark_saved(model, config, source, trains)
    factors = PlainFactors(model, source, config)
    dora = bool(config.get("use_dora"))
    if by_layer or dora:  # DoRA's magnitudes cannot be padded with zeros.
        split_runs(
            model, model.description, {f"{path}.weight" for part in _adaptable(model) for path in factors.find(part)}
        )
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
    if left := sorted(source.tensors.keys() - used - factors.used - {*changes_to_base(source, model.description)}):
        raise CheckpointError(
            f"{repository.name} holds {left[0]}, which adapts no layer of {model.description.repository.name}."
        )


def load_adapter(model: Model, repository: Repository) -> None:
    """Fill what `declare_adapter` added, and a classifier's head. `AdaptedBase` brings the rest."""
    config, source = open_adapter_for(repository, model.description)
    factors = PlainFactors(model, source, config)
    load_bindings(_bindings(model, factors), factors, model.runtime)


def head_bindings(model: Model) -> list[Binding]:
    heads = [part.module for part in model.head_parts()]
    own = (each for each in model.parameters() if any(each.module is head for head in heads))
    return [Binding(parameter.variable, [f"{PREFIX}{parameter.names[0]}"]) for parameter in own]


def _adaptable(model: Model) -> list[Part]:
    return [
        part
        for part in model.parts()
        if isinstance(part.module, Matrix) and not isinstance(part.module, PlainProjection)
    ]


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
                wanted.append(
                    Binding(weight, [factor_name(path, half) if path in paths else None for path in part.paths])
                )
        if lora.magnitude is not None:
            wanted.append(Binding(lora.magnitude, [f"{PREFIX}{path}.{MAGNITUDE}" for path in part.paths]))
    return wanted


def _check_part(part: Part, path: str, factors: PlainFactors, trains: bool) -> None:
    is_expert = isinstance(part.module, ExpertMatrices)
    if part.module.lora.magnitude is not None:
        if is_expert:
            raise CheckpointError(f"{factors.name} sets use_dora and adapts experts. Merge it with PEFT first.")
        if f"{PREFIX}{path}.{MAGNITUDE}" not in factors.tensors:
            raise CheckpointError(f"{factors.name} sets use_dora, and has no {MAGNITUDE} for {path}.")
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
        if trains and not any(parameter.module is table for table in tables):
            raise cannot_train(parameter.names[0])
        if not is_stored(parameter.variable.get_value()):
            retype(parameter.module, parameter.attribute, SavedBuffer)


def _tied_rows(model: Model, source: TensorSource) -> set[str]:
    """PEFT may write a tied table's trained rows once more, under the head's name."""
    if model.tied_table is None:
        return set()
    head, table = (
        f"{PREFIX}{model.description.hugging_face_path(name)}.{TOKEN_ROWS}" for name in ("head", "embedding")
    )
    is_copy = {head, table} <= source.tensors.keys() and np.array_equal(source.read(head), source.read(table))
    return {head} if is_copy else set()


def _token_ids(model: Model, part: Part, config: dict[str, Any], name: str) -> tuple[int, ...]:
    for ending, ids in token_indices(config).items():
        if part.name == "embedding" if ending is None else names_path(model.description, [ending], part.paths[0]):
            if max(ids, default=0) >= (rows := part.module.weight.get_value().shape[0]):
                raise CheckpointError(f"{name} trains row {max(ids)} of {part.paths[0]}, which has {rows}.")
            return tuple(ids)
    raise CheckpointError(f"{name} has trained rows for {part.paths[0]}, and no trainable_token_indices for it.")
