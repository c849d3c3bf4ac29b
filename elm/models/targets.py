"""Resolve `target_modules`, `modules_to_save` and `trainer.frozen` to the modules of a model."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import accumulate

from flax import nnx

from elm.config import LoraConfig
from elm.console import notice_once
from elm.errors import ConfigError
from elm.layers.ffn.moe import ExpertMatrices
from elm.layers.linear import Linear
from elm.layers.weights import Buffer, Frozen, FrozenLoraParam, Saved, SavedBuffer, retype
from elm.models.base import Model
from elm.models.description import Description
from elm.models.parameters import Parameter, Part, split_runs
from elm.models.vision import MODULE

ALL_LINEAR = "all-linear"
_KEY = "trainer.lora.target_modules"


def names_path(description: Description, targets: str | Sequence[str], path: str) -> bool:
    """Match as PEFT does: a string is a regular expression for the whole path, and a list holds suffixes."""
    variants = description.path_variants(path)
    if isinstance(targets, str):
        return any(re.fullmatch(targets, variant) for variant in variants)
    return any(f".{variant}".endswith(f".{target}") for variant in variants for target in targets)


def enclosing(path: str) -> Iterator[str]:
    """Return the path itself, and those of the modules around it."""
    return accumulate(path.split("."), "{}.{}".format)


def is_inside(path: str, modules: Collection[str]) -> bool:
    return bool(modules) and any(outer in modules for outer in enclosing(path))


def is_vision(part: Part) -> bool:
    return part.name.startswith(f"{MODULE}.")


def experts_path(path: str) -> str:
    """Map the path of one expert's projection to the module that holds all experts in transformers."""
    return path.rsplit(".", 2)[0]


def fused_name(model: Model, part: Part) -> str:
    """Return the name of transformers' parameter that holds this projection of all experts."""
    module, _, projection = part.name.rpartition(".")
    if projection == "down_experts":
        return "down_proj"
    return "gate_up_proj" if f"{module}.gate_experts" in model.description.family.names else "up_proj"


def modules_named(model: Model, endings: Sequence[str]) -> dict[str, set[str]]:
    """Return for each ending, the paths of the modules that have it."""
    if not endings:
        return {}
    parameters = (weight for weight in model.parameters() if not model.is_frozen(weight.name))
    paths = {path for weight in parameters for name in weight.names for path in enclosing(name.rpartition(".")[0])}
    return {ending: {path for path in paths if names_path(model.description, [ending], path)} for ending in endings}


def saved_paths(model: Model, config: LoraConfig) -> set[str]:
    named = modules_named(model, config.modules_to_save)
    if missing := [ending for ending, paths in named.items() if not paths]:
        tables = [part.paths[0] for part in model.vocabulary_parts()]
        hint = f" Its embeddings and lm_head are {', '.join(tables)}." if tables else ""
        hint += " A tower needs trainer.train_vision." if model.description.wrapper else ""
        raise ConfigError(
            f"names {missing[0]}, but no module's path ends with it.{hint}", "trainer.lora.modules_to_save"
        )
    return {path for paths in named.values() for path in paths}


def target_paths(model: Model, config: LoraConfig) -> set[str]:
    """Return the paths that get an adapter, for each layer and expert. None of them is frozen or saved whole."""
    parts, targets = _candidates(model), config.target_modules
    if targets == ():
        raise ConfigError("is empty. Name some layers, or leave it out for all.", _KEY)
    if targets in (None, ALL_LINEAR):
        chosen = {path for part in parts if _is_default(part, targets == ALL_LINEAR) for path in part.paths}
    elif isinstance(targets, str):
        chosen = _matching(model, parts, targets)
        if not chosen:
            example = parts[len(parts) // 2].paths[0]
            raise ConfigError(
                f"{targets!r} matches no whole path, such as {example}. To name suffixes, give a list.", _KEY
            )
    else:
        chosen = {path for target in targets or () for path in _ending_in(model, parts, target)}
    saved = saved_paths(model, config)
    chosen -= {path for part in parts if isinstance(part.module.weight, Frozen) for path in part.paths}
    chosen = {path for path in chosen if not is_inside(path, saved)}
    if not chosen:
        raise ConfigError("has no layer left beside trainer.frozen and modules_to_save.", _KEY)
    _check_experts(model, parts, chosen, config)
    return chosen


def _candidates(model: Model) -> list[Part]:
    heads = [part.paths for part in model.head_parts()]
    parts = (part for part in model.parts() if part.paths not in heads and not model.is_frozen(part.name))
    return [part for part in parts if isinstance(part.module, Linear | ExpertMatrices) or part.name == "embedding"]


def _is_default(part: Part, with_experts: bool) -> bool:
    if isinstance(part.module, ExpertMatrices):
        return with_experts
    return bool(part.layers or is_vision(part)) and part.module.default_target


def _matching(model: Model, parts: Iterable[Part], targets: str | Sequence[str]) -> set[str]:
    def names(part: Part, path: str) -> list[str]:
        if not isinstance(part.module, ExpertMatrices):
            return [path]
        module, role = experts_path(path), part.name.rpartition(".")[2].replace("experts", "proj")
        suffixes = role, path.rpartition(".")[2], fused_name(model, part)
        return [path, module, *(f"{module}.{suffix}" for suffix in suffixes)]

    is_named = cache(partial(names_path, model.description, targets))
    return {path for part in parts for path in part.paths if any(map(is_named, names(part, path)))}


def _ending_in(model: Model, parts: Sequence[Part], target: str) -> set[str]:
    """Match one suffix. If dense layers have it, it means only those, so that stored runs keep their adapters."""
    experts = [part for part in parts if isinstance(part.module, ExpertMatrices)]
    plain = _matching(model, (part for part in parts if not isinstance(part.module, ExpertMatrices)), [target])
    of_experts = _matching(model, experts, [target])
    if plain and of_experts:
        notice_once(f"The target {target} names dense layers, not the experts. experts.{target} names those.")
    if not plain and not of_experts:
        known = ", ".join(sorted({part.paths[0].rpartition(".")[2] for part in parts}))
        raise ConfigError(f"names {target}, but this model's layers that take an adapter are {known}.", _KEY)
    return plain or of_experts


def _check_experts(model: Model, parts: Sequence[Part], chosen: Collection[str], config: LoraConfig) -> None:
    """PEFT has one adapter for each parameter of transformers, which fuses all experts, and their gates and ups."""
    fused: dict[str, list[str]] = {}
    for part in (part for part in parts if isinstance(part.module, ExpertMatrices)):
        for path in part.paths:
            fused.setdefault(f"{experts_path(path)}.{fused_name(model, part)}", []).append(path)
    for name, paths in fused.items():
        if not (taken := [path for path in paths if path in chosen]):
            continue
        if left := [path for path in paths if path not in chosen]:
            raise ConfigError(f"takes {taken[0]} but not {left[0]}. PEFT adapts them as one, {name}.", _KEY)
        if config.use_dora:
            raise ConfigError(
                "does not apply to experts in PEFT. Leave them out of target_modules.", "trainer.lora.use_dora"
            )


def frozen_tensors(model: Model, pattern: str) -> set[str]:
    names = [name for parameter in model.parameters() for name in parameter.names]
    search, variants = re.compile(pattern).search, model.description.path_variants
    if chosen := {name for name in names if any(map(search, variants(name)))}:
        return chosen
    tied = " Its lm_head is tied to its embeddings, and has their name." if model.tied_table is not None else ""
    examples = f"{names[0]} and {names[len(names) // 2]}"
    raise ConfigError(f"{pattern!r} matches no weight. This model's are named like {examples}.{tied}", "trainer.frozen")


def freeze(model: Model, chosen: set[str]) -> None:
    """Freeze the `chosen` tensors. A stack is split first if only some of its layers are chosen."""
    split_runs(model, model.description, chosen)
    for parameter in list(model.parameters()):
        if taken := [name for name in parameter.names if name in chosen]:
            if left := [name for name in parameter.names if name not in chosen]:
                raise ConfigError(
                    f"takes only one of {taken[0]} and {left[0]}. Match all of a layer's experts or none.",
                    "trainer.frozen",
                )
            _freeze(parameter)


def _freeze(parameter: Parameter) -> None:
    module, attribute = parameter.module, parameter.attribute
    if not isinstance(parameter.variable, Buffer):
        retype(module, attribute, SavedBuffer if isinstance(parameter.variable, Saved) else Frozen)
    if attribute != "weight":
        return
    for adapter in filter(None, (getattr(module, "lora", None), getattr(module, "token_rows", None))):
        for name in [name for name, value in vars(adapter).items() if isinstance(value, nnx.LoRAParam)]:
            retype(adapter, name, FrozenLoraParam)
