"""Choose the linear layers that get an adapter."""

from collections.abc import Iterator, Sequence

from elm.config import LoraConfig
from elm.errors import ConfigError
from elm.layers.linear import Linear
from elm.layers.lora import Lora
from elm.models.base import Model
from elm.models.parameters import Part
from elm.models.vision import MODULE


def linear_parts(model: Model) -> list[Part]:
    return [part for part in model.parts() if isinstance(part.module, Linear)]


def adapted_parts(model: Model) -> list[Part]:
    return [part for part in linear_parts(model) if part.module.lora is not None]


def attach_lora(model: Model, config: LoraConfig) -> None:
    """Add adapters whose weights are still abstract."""
    heads = [part.paths for part in model.head_parts()]
    parts = [part for part in linear_parts(model) if part.paths not in heads]
    parts = [part for part in parts if not model.description.is_frozen(part.name)]
    if (targets := config.target_modules) == ():
        raise ConfigError("is empty. Name some layers, or leave it out for all.", "trainer.lora.target_modules")
    defaults = [part for part in parts if (part.layers or _is_vision(part)) and part.module.default_target]
    for part in defaults if targets is None else list(_targeted(parts, targets)):
        part.module.lora = Lora(part.module.weight, config.rank, config.alpha / config.rank)
    set_dropout(model, config.dropout)


def set_dropout(model: Model, rate: float) -> None:
    for part in adapted_parts(model):
        if model.description.wrapper and _is_vision(part):
            continue
        if rate and not part.layers:
            raise ConfigError(
                f"applies only within the blocks, and {part.paths[0]} is a target.", "trainer.lora.dropout"
            )
        part.module.lora.dropout = rate


def _is_vision(part: Part) -> bool:
    return part.name.startswith(f"{MODULE}.")


def _targeted(parts: Sequence[Part], targets: Sequence[str]) -> Iterator[Part]:
    for target in targets:
        matching = [part for part in parts if all(f".{path}".endswith(f".{target}") for path in part.paths)]
        if not matching:
            known = ", ".join(sorted({part.paths[0].rpartition(".")[2] for part in parts}))
            tied = " Its head is tied to its token table." if target == "lm_head" else ""
            raise ConfigError(
                f"names {target}, and this model's linear layers are {known}.{tied}", "trainer.lora.target_modules"
            )
        yield from matching
