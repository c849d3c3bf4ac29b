"""How a Hugging Face folder holds packed weights. `docs/quantization.md` describes the format."""

from collections import defaultdict
from typing import Any

from elm.models.description import Description
from elm.models.quantizer import QuantPlan
from elm.quant.packed import Packed, scheme_named

FORMAT_VERSION = 1
CONFIG_KEY = "quantization_config"
# Added to a weight's name. With no tensor under the plain name, no other loader takes codes for weights.
CODES, SCALES, ZEROS, ORDER = "_codes", "_scales", "_zeros", "_order"


def plan_to_json(plan: QuantPlan) -> dict[str, Any]:
    modules = defaultdict(list)
    for path, scheme in plan.items():
        modules[scheme].append(path)
    groups = [
        {"dtype": scheme.format.name, "block_size": scheme.block_size, "modules": paths}
        for scheme, paths in modules.items()
    ]
    return {"quant_method": "elm", "format_version": FORMAT_VERSION, "groups": groups}


def stored_parts(weight: Packed) -> dict[str, Any]:
    """By the ending of its tensor's name, each array of a packed weight."""
    parts = {CODES: weight.codes, SCALES: weight.scales, ZEROS: weight.zeros, ORDER: weight.order}
    return {ending: part for ending, part in parts.items() if part is not None}


def stored_plan(description: Description) -> QuantPlan:
    """The layers that elm itself packed. For another tool's, ask its importer."""
    stored = description.config.get(CONFIG_KEY) or {}
    if stored.get("quant_method") != "elm":
        return {}
    return {
        path: scheme_named(group["dtype"], group["block_size"])
        for group in stored["groups"]
        for path in group["modules"]
    }
