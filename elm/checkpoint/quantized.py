"""How a Hugging Face folder holds packed weights. `docs/quantization.md` describes the format."""

from collections import defaultdict
from typing import Any

from elm.models.description import Description
from elm.models.quantizer import QuantPlan
from elm.quant.format import format_named
from elm.quant.packed import Packed, Scheme

FORMAT_VERSION = 1
CONFIG_KEY = "quantization_config"
# Added to a weight's name. With no tensor under the plain name, no other loader takes codes for weights.
CODES, SCALES, ZEROS = "_codes", "_scales", "_zeros"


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
    return {CODES: weight.codes, SCALES: weight.scales} | ({} if weight.zeros is None else {ZEROS: weight.zeros})


def stored_plan(description: Description) -> QuantPlan:
    """The layers that elm itself packed. For another tool's, ask its importer."""
    stored = description.config.get(CONFIG_KEY) or {}
    if stored.get("quant_method") != "elm":
        return {}
    return {
        path: Scheme(format_named(group["dtype"]), group["block_size"])
        for group in stored["groups"]
        for path in group["modules"]
    }
