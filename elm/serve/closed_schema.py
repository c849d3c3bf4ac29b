"""A tool's arguments are the ones that it declares. JSON Schema would allow any others unless told not to."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

Schema = dict[str, Any]
_COMBINING = {"allOf", "anyOf", "oneOf", "$ref"}
_ALLOWING = {"additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames"}


def closed(parameters: Schema) -> Schema:
    """An object that declares no property is a free mapping, unless it is the arguments themselves."""
    schema = deepcopy(parameters)
    if not schema.keys() & _COMBINING:
        schema.setdefault("properties", {})
    parts = list(_subschemas(schema))
    if any(map(_is_pieced_together, parts)):
        return schema  # Each piece would forbid the properties of the others.
    for part in parts:
        if isinstance(properties := part.get("properties"), dict) and not part.keys() & _ALLOWING:
            required = part.get("required") if isinstance(part.get("required"), list) else []
            properties |= {name: {} for name in required or [] if isinstance(name, str) and name not in properties}
            part["additionalProperties"] = False
    return schema


def _is_pieced_together(schema: Schema) -> bool:
    pieces = len(schema.keys() & {"properties", "anyOf", "oneOf", "$ref"})
    return pieces + (len(schema["allOf"]) if isinstance(schema.get("allOf"), list) else 0) > 1


def _subschemas(schema: Any) -> Iterator[Schema]:
    if isinstance(schema, list):
        for item in schema:
            yield from _subschemas(item)
    elif isinstance(schema, dict):
        yield schema
        for key in ("items", "prefixItems", "allOf", "anyOf", "oneOf", "additionalProperties"):
            yield from _subschemas(schema.get(key))
        for key in ("properties", "patternProperties", "$defs", "definitions"):
            if isinstance(named := schema.get(key), dict):
                yield from _subschemas(list(named.values()))
