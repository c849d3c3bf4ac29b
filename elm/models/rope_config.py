"""Rotary settings from a `config.json`."""

import math
from dataclasses import fields
from typing import Any

from elm.errors import CheckpointError
from elm.ops.rope import DynamicRope, LinearRope, Llama3Rope, LongRope, ProportionalRope, Rope, YarnRope

KINDS: dict[str, type[Rope]] = {
    "default": Rope,
    "linear": LinearRope,
    "dynamic": DynamicRope,
    "llama3": Llama3Rope,
    "yarn": YarnRope,
    "longrope": LongRope,
    "proportional": ProportionalRope,
}


def read_rope(config: dict[str, Any], head_size: int, layer_type: str | None = None) -> Rope:
    """transformers has by now moved `rope_theta` and `rope_scaling` into `rope_parameters`."""
    parameters = config["rope_parameters"].get(layer_type, config["rope_parameters"])
    given = {key: value for key, value in parameters.items() if value is not None}
    name, positions = given["rope_type"], config["max_position_embeddings"]
    if name not in KINDS:
        raise CheckpointError(f"its rope scaling {name!r} is not one of {', '.join(KINDS)}.")
    if unknown := sorted(given.keys() & {"short_mscale", "long_mscale", "mrope_section", "alpha"}):
        raise CheckpointError(f"its rope scaling sets {unknown[0]}, which elm does not compute.")
    if texts := sorted(key for key, value in given.items() if isinstance(value, str) and not key.endswith("type")):
        raise CheckpointError(f"its {texts[0]} is the text {given[texts[0]]!r}, and must be a number.")
    original = config.get("original_max_position_embeddings") or given.get("original_max_position_embeddings")
    settings = {"beta_fast": 32, "beta_slow": 1, "truncate": True} | given
    settings |= {
        "size": int(head_size * given.get("partial_rotary_factor", 1)),
        "theta": given["rope_theta"],
        "original_max_position_embeddings": positions if name == "dynamic" else original or positions,
    }
    if name == "proportional":
        settings = {"factor": 1} | settings | {"size": head_size, "proportion": given.get("partial_rotary_factor", 1)}
    if name in ("yarn", "longrope"):
        settings.setdefault("factor", positions / settings["original_max_position_embeddings"])
        settings.setdefault("attention_factor", _attention_factor(name, settings))
    values = (settings[field.name] for field in fields(KINDS[name]) if not field.kw_only)
    rope = KINDS[name](*(tuple(value) if isinstance(value, list) else value for value in values))  # type: ignore[arg-type]
    if isinstance(rope, LongRope) and {len(rope.short_factor), len(rope.long_factor)} != {rope.size // 2}:
        raise CheckpointError(f"its short_factor and long_factor must have {rope.size // 2} numbers each.")
    return rope


def without_sections(config: dict[str, Any], default: tuple[int, ...]) -> tuple[dict[str, Any], tuple[int, ...]]:
    """For positions on several axes: the config as if there were one, and how many frequencies each axis turns."""
    parameters = dict(config["rope_parameters"])
    sections = parameters.pop("mrope_section", default)
    return config | {"rope_parameters": parameters}, tuple(sections)


def axes_in_turn(sections: tuple[int, ...], count: int) -> tuple[int, ...]:
    """Time, height and width take the frequencies in turn, and time takes all that are left."""
    return tuple(at % 3 if at < 3 * sections[at % 3] else 0 for at in range(count))


def _attention_factor(name: str, settings: dict[str, Any]) -> float:
    stretch = math.log(max(settings["factor"], 1))
    if name == "longrope":
        return math.sqrt(1 + stretch / math.log(settings["original_max_position_embeddings"]))
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return (1 + 0.1 * settings["mscale"] * stretch) / (1 + 0.1 * settings["mscale_all_dim"] * stretch)
    return 1 + 0.1 * stretch
