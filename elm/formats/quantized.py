"""How a Hugging Face folder holds packed weights. `docs/quantization.md` describes the format."""

from collections import defaultdict
from typing import Any

from elm.layers.linear import Matrix
from elm.models.base import Model
from elm.models.description import Description
from elm.models.parameters import split_runs
from elm.models.quantizer import QuantPlan
from elm.quant.format import SIXTEENTHS
from elm.quant.packed import Packed, scheme_named

FORMAT_VERSION = 3
"""Version 2 added fixed adapters, and 3 zero points in sixteenths. A folder has the lowest version that holds it."""
CONFIG_KEY = "quantization_config"
# Suffixes of a weight's name. No tensor has the plain name, so no other loader takes codes for weights.
CODES, SCALES, ZEROS, ORDER = "_codes", "_scales", "_zeros", "_order"
# The attributes of a `Matrix` that hold its fixed adapter, which are also the last parts of their tensors' names.
ADAPTER_PARTS = ("adapter_a", "adapter_b", "adapter_gain")


def plan_to_json(model: Model, plan: QuantPlan) -> dict[str, Any]:
    """Return the `quantization_config` of an export in which the layers of `plan` are packed."""
    modules = defaultdict(list)
    for path, scheme in plan.items():
        modules[scheme].append(path)
    groups = [
        {"dtype": scheme.format.name, "block_size": scheme.block_size, "modules": paths}
        | ({"zero_dtype": SIXTEENTHS} if scheme.zero_dtype == SIXTEENTHS else {})
        for scheme, paths in modules.items()
    ]
    adapted: dict[tuple[int, bool], list[str]] = defaultdict(list)
    for part in (part for part in model.parts() if part.paths[0] in plan):
        if shape := _adapter_shape(part.module):
            adapted[shape] += part.paths
    adapters = [{"rank": rank, "has_gain": gain, "modules": paths} for (rank, gain), paths in adapted.items()]
    version = 3 if any("zero_dtype" in group for group in groups) else 2 if adapters else 1
    stored = {"quant_method": "elm", "format_version": version, "groups": groups}
    return stored | {"adapters": adapters} if adapters else stored


def _adapter_shape(module: Matrix) -> tuple[int, bool] | None:
    """Return the total rank of its fixed adapter and its `lora`, and whether either is DoRA."""
    rank = 0 if module.adapter_b is None else module.adapter_b.get_value().shape[-1]
    has_gain = module.adapter_gain is not None
    if module.lora is not None:
        rank, has_gain = rank + module.lora.rank, has_gain or module.lora.magnitude is not None
    return (rank, has_gain) if rank else None


def declare_fixed_adapters(model: Model) -> None:
    """Give an abstract model the adapters that its checkpoint keeps beside packed weights."""
    for group in _elm_settings(model.description).get("adapters", ()):
        paths = set(group["modules"])
        split_runs(model, model.description, {f"{path}.weight" for path in paths})
        for part in [part for part in model.parts() if part.paths[0] in paths]:
            part.module.declare_fixed_adapter(group["rank"], has_gain=group["has_gain"])


def stored_parts(weight: Packed) -> dict[str, Any]:
    """Return each array of a packed weight, by the suffix of its tensor's name."""
    parts = {CODES: weight.codes, SCALES: weight.scales, ZEROS: weight.zeros, ORDER: weight.order}
    return {ending: part for ending, part in parts.items() if part is not None}


def stored_plan(description: Description) -> QuantPlan:
    """Return the layers that elm itself packed. `Checkpoint.packed_layers` returns another tool's."""
    return {
        path: scheme_named(group["dtype"], group["block_size"], group.get("zero_dtype", "int8"))
        for group in _elm_settings(description).get("groups", ())
        for path in group["modules"]
    }


def _elm_settings(description: Description) -> dict[str, Any]:
    stored = description.config.get(CONFIG_KEY) or {}
    return stored if stored.get("quant_method") == "elm" else {}
