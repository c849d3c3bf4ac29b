"""How a Hugging Face folder holds packed weights. `docs/quantization.md` describes the format."""

from collections import defaultdict
from typing import Any

from elm.errors import CheckpointError
from elm.models.description import Description
from elm.models.quantizer import QuantPlan
from elm.quant.format import format_named
from elm.quant.packed import Scheme

FORMAT_VERSION = 1
CONFIG_KEY = "quantization_config"
# Added to a weight's name. With no tensor under the plain name, no other loader takes codes for weights.
CODES, SCALES = "_codes", "_scales"


def plan_to_json(plan: QuantPlan) -> dict[str, Any]:
    modules = defaultdict(list)
    for path, scheme in plan.items():
        modules[scheme].append(path)
    groups = [
        {"dtype": scheme.format.name, "block_size": scheme.block_size, "modules": paths}
        for scheme, paths in modules.items()
    ]
    return {"quant_method": "elm", "format_version": FORMAT_VERSION, "groups": groups}


def stored_plan(description: Description) -> QuantPlan:
    name, stored = description.repository.name, description.config.get(CONFIG_KEY)
    if not stored:
        return {}
    if (method := stored.get("quant_method", "an unknown method")) != "elm":
        raise CheckpointError(
            f"{name} is already packed with {method}, which elm cannot read. "
            "Use the full-precision checkpoint, with a `quantization` section."
        )
    if stored["format_version"] > FORMAT_VERSION:
        raise CheckpointError(f"{name} was quantized by a newer elm. Upgrade to load it.")
    return {
        path: Scheme(format_named(group["dtype"]), group["block_size"])
        for group in stored["groups"]
        for path in group["modules"]
    }
