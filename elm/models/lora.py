"""Choose what trains: LoRA targets, modules that train in full, frozen weights and the rows of new tokens."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from elm.config import LoraConfig
from elm.console import notice_once
from elm.errors import ConfigError
from elm.layers.ffn.moe import ExpertMatrices
from elm.layers.initialize import initialize
from elm.layers.linear import Embedding, Linear, Matrix
from elm.layers.lora import Lora, LoraBank, TokenRows
from elm.layers.weights import Buffer, Frozen, FrozenLoraParam, Saved, SavedBuffer, is_stacked, retype, weight_sharding
from elm.models.base import AnyModel, Model, shallow_copy
from elm.models.description import Description
from elm.models.parameters import Parameter, Part, split_runs
from elm.models.vision import MODULE
from elm.ops.matmul.stored import dense, is_stored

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


def adapted_parts(model: Model) -> list[Part]:
    return [part for part in model.parts() if getattr(part.module, "lora", None) is not None]


def untied(description: Description) -> Description:
    """Untie the lm_head from the embeddings, because PEFT adapts the two separately."""
    if not description.has_tied_head:
        return description
    return replace(description.with_head(tied=False), head_copies_table=True)


def untied_for_lora(description: Description, config: LoraConfig) -> Description:
    def is_changed(name: str) -> bool:
        if name not in description.family.names:
            return False
        path, targets = description.hugging_face_path(name), config.target_modules or ()
        is_target = targets != ALL_LINEAR and names_path(description, targets, path)
        return is_target or names_path(description, config.modules_to_save, path)

    return untied(description) if is_changed("embedding") or is_changed("head") else description


def prepare_lora(model: Model, config: LoraConfig) -> None:
    """Restack the layers and mark the saved modules. This must come before the weights are packed and loaded."""
    targets, saved = target_paths(model, config), saved_paths(model, config)
    table = model.description.family.names.get("embedding")
    if table in targets | saved and _has_embeddings_in_each_half(model):
        raise ConfigError(
            f"names {table}. In transformers the encoder and the decoder each have a module for those embeddings, "
            "which PEFT would leave unchanged. Leave it out, or train without LoRA.",
            "trainer.lora",
        )
    split_runs(model, model.description, {f"{path}.weight" for path in targets})
    save_modules(model, saved, trains=True)
    # PEFT cannot keep single rows beside LoRA factors, so the adapter holds the whole weight that has them.
    grown = [part.module for part in model.vocabulary_parts() if part.paths[0] in targets]
    for parameter in list(model.parameters()) if model.description.tokens.rows else ():
        if parameter.module in grown:
            retype(parameter.module, parameter.attribute, SavedBuffer)


def attach_lora(model: Model, config: LoraConfig) -> None:
    """Add factors whose weights are still abstract."""
    targets = target_paths(model, config)
    split_runs(model, model.description, {f"{path}.weight" for path in targets})
    scale = config.alpha / (config.rank**0.5 if config.use_rslora else config.rank)
    for part in [part for part in model.parts() if part.paths[0] in targets]:
        part.module.lora = Lora(
            part.module.weight,
            config.rank,
            scale,
            rslora=config.use_rslora,
            dora=config.use_dora,
            is_table=isinstance(part.module, Embedding),
            shares_a=part.name.endswith(".gate_experts"),
        )
    set_dropout(model, config.dropout)


def attach_token_rows(model: Model) -> None:
    """Make the rows of new tokens trainable, unless LoRA factors or the whole weight already train."""
    if not (ids := model.description.tokens.rows):
        return
    for part in model.vocabulary_parts():
        module = part.module
        if module.token_rows is not None and not set(ids) <= set(module.token_rows.ids):
            raise ConfigError("was trained with other new tokens. Merge it with `elm export` first.", "model.adapter")
        is_saved_or_frozen = type(module.weight) is Saved or isinstance(module.weight, Frozen)
        if module.token_rows is None and module.lora is None and not is_saved_or_frozen:
            module.token_rows = TokenRows(module.weight, ids)
            if getattr(module, "bias", None) is not None:
                retype(module, "bias", SavedBuffer)
    table = next(part for part in model.vocabulary_parts() if part.name == "embedding")
    if model.description.head_copies_table and table.module.token_rows is not None:
        raise ConfigError(
            f"changes the tied lm_head but not the embeddings, which PEFT cannot load beside new tokens. "
            f"Name {table.paths[0].rpartition('.')[2]} too, or neither.",
            "trainer.lora",
        )
    if _has_embeddings_in_each_half(model) and model.description.generates and model.tied_table is None:
        notice_once(
            "transformers takes this model's lm_head for its embeddings when it resizes them, so PEFT cannot load an "
            "adapter with new tokens correctly. elm can, and transformers loads the merged model."
        )


def save_modules(model: Model, paths: Collection[str], *, trains: bool) -> None:
    """Mark the weights of these modules, which are still abstract. A classifier's head is saved anyway."""
    if not paths:
        return
    heads = [part.module for part in model.head_parts()]

    def inside() -> list[Parameter]:
        outside_heads = (weight for weight in model.parameters() if weight.module not in heads)
        return [weight for weight in outside_heads if any(is_inside(name, paths) for name in weight.names)]

    names = {name for weight in inside() for name in weight.names if is_inside(name, paths)}
    split_runs(model, model.description, names)
    parameters = inside()
    training = [name for weight in parameters if not isinstance(weight.variable, Buffer) for name in weight.names]
    kept = {path for name in training for path in enclosing(name) if path in paths}
    model.saved_modules = tuple(sorted(path for path in kept if not is_inside(path, kept - {path})))
    for parameter in parameters:
        if is_inside(parameter.names[0], kept):
            _save(parameter, trains)


def _save(parameter: Parameter, trains: bool) -> None:
    value, key = parameter.variable.get_value(), "trainer.lora.modules_to_save"
    if "experts" in parameter.variable.axes:
        raise ConfigError(f"takes {parameter.names[0]}, but experts train only through target_modules.", key)
    if is_stored(value):
        raise ConfigError(f"takes {parameter.names[0]}, which the checkpoint holds packed, so it cannot train.", key)
    is_buffer = isinstance(parameter.variable, Buffer)
    retype(parameter.module, parameter.attribute, SavedBuffer if is_buffer else Saved)
    if trains and not is_buffer:
        parameter.variable.set_value(jax.ShapeDtypeStruct(value.shape, jnp.float32))


def _has_embeddings_in_each_half(model: Model) -> bool:
    family = model.description.family
    return family.names.get("embedding") in family.aliases.values()


def set_dropout(model: Model, rate: float) -> None:
    for part in adapted_parts(model):
        if model.description.wrapper and is_vision(part):
            continue
        if isinstance(part.module, ExpertMatrices | Embedding):
            if rate:
                notice_once("As in PEFT, trainer.lora.dropout does not apply to experts and embeddings.")
            continue
        if rate and not part.layers:
            raise ConfigError(
                f"applies only within the blocks, but {part.paths[0]} is a target.", "trainer.lora.dropout"
            )
        part.module.lora.dropout = rate


def banks_of(model: Model) -> dict[tuple[str, ...], LoraBank]:
    """Return the adapter banks, by the paths of the layers that they adapt."""
    linears = (part for part in model.parts() if isinstance(part.module, Linear))
    return {part.paths: part.module.bank for part in linears if part.module.bank is not None}


def with_banks(model: AnyModel, banks: dict[tuple[str, ...], LoraBank]) -> AnyModel:
    """Return a model that shares the weights of `model`, which stays as it is."""
    if not banks:
        return model
    model = shallow_copy(model)
    for part in model.parts():
        if part.paths in banks:
            part.module.bank = nnx.data(banks[part.paths])
    return model


def initialize_adapter(model: Model, seed: int) -> None:
    """Fill the abstract weights. DoRA's magnitudes and new tokens' rows start at values that change nothing."""
    derived = []
    for module in (part.module for part in model.parts() if isinstance(part.module, Matrix)):
        if module.lora is not None and module.lora.magnitude is not None:
            derived.append((module.lora.magnitude, module, _lengths))
        if module.token_rows is not None:
            derived.append((module.token_rows.values, module, _rows))
    new = [entry for entry in derived if isinstance(entry[0].get_value(), jax.ShapeDtypeStruct)]
    initialize(model, model.runtime.layout, seed)
    for variable, module, function in new:
        _fill(variable, module, function)


def with_settled_dora(model: AnyModel) -> AnyModel:
    """Return a copy with DoRA's weight norms precomputed, which generation would otherwise do for every token."""
    if not any(part.module.lora.magnitude is not None for part in adapted_parts(model)):
        return model
    model = shallow_copy(model)
    for module in (part.module for part in adapted_parts(model)):
        if not isinstance(module.lora.magnitude.get_value(), jax.ShapeDtypeStruct):
            _fill(module.lora.magnitude, module, _gain)
        module.lora.settled = True
    return model


def _fill(variable: nnx.Variable, module: Matrix, function: Callable[[Matrix], jax.Array]) -> None:
    variable.set_value(jax.device_put(_by_layer(function, module), weight_sharding(variable, module.runtime.layout)))


@partial(jax.jit, static_argnums=0)
def _by_layer(function: Callable[[Matrix], jax.Array], module: Matrix) -> jax.Array:
    return jax.lax.map(function, module) if is_stacked(module.weight) else function(module)


def _lengths(module: Any) -> jax.Array:
    return module.lora.lengths(module)


def _gain(module: Any) -> jax.Array:
    return module.lora.gain(module)


def _rows(module: Any) -> jax.Array:
    return dense(module.stored()[np.array(module.token_rows.ids)]).astype(jnp.float32)
