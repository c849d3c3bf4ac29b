"""The JSON types that a tool declares for its arguments. XML has only text, so its values are cast by them."""

from collections.abc import Iterator, Mapping
from typing import Any

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_IMPLYING = {"properties": "object", "additionalProperties": "object", "items": "array", "prefixItems": "array"}


def argument_types(function: Mapping[str, Any]) -> dict[str, list[str]]:
    """For each argument, the types that its schema names directly, through a reference or by its values."""
    root = function.get("parameters") or {}
    return {
        name: list(dict.fromkeys(kind for part in _parts(schema, root) for kind in _own_types(part)))
        for holder in _parts(root, root)
        if isinstance(holder.get("properties"), dict)
        for name, schema in holder["properties"].items()
    }


def _parts(schema: Any, root: Any) -> Iterator[dict[str, Any]]:
    """The schema, and all that it refers to or combines, each once."""
    found, seen = [schema], set()
    for part in found:
        if not isinstance(part, dict) or id(part) in seen:
            continue
        seen.add(id(part))
        yield part
        if isinstance(part.get("$ref"), str):
            found.append(_referred(part["$ref"], root))
        for key in ("allOf", "anyOf", "oneOf"):
            found += part[key] if isinstance(part.get(key), list) else []


def _referred(pointer: str, root: Any) -> Any:
    """What cannot be found is most likely an object."""
    target = root if pointer.startswith("#") else None
    for name in pointer.split("/")[1:]:
        target = target.get(name.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return {"type": "object"} if target is None else target


def _own_types(schema: dict[str, Any]) -> list[str]:
    declared = schema.get("type")
    kinds = [kind for kind in (declared if isinstance(declared, list) else [declared]) if isinstance(kind, str)]
    if not kinds:
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        kinds = [_TYPES.get(type(value), "null") for value in (values if isinstance(values, list) else ())]
        kinds += [kind for key, kind in _IMPLYING.items() if key in schema]
    return kinds + (["null"] if schema.get("nullable") else [])
