"""Validating a `Document` against any pydantic schema, with one error that lists every problem."""

from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from elm.config.document import Document, Key, Plain, dotted, walk
from elm.config.interpolation import interpolate
from elm.config.other_tools import ADVICE
from elm.config.shapes import Shape
from elm.config.values import typed

Schema = TypeVar("Schema", bound=BaseModel)


def suggestion(word: str, options: Iterable[str], cutoff: float = 0.6) -> str:
    matches = get_close_matches(word.lower(), list(options), n=1, cutoff=cutoff)
    return f" Did you mean {matches[0]}?" if matches else ""


def explain(error: ValidationError, tree: object, root: Shape) -> Iterator[tuple[Key, str]]:
    values = dict(walk(tree))
    by_key: dict[Key, list[ErrorDetails]] = {}
    for detail in error.errors(include_url=False):
        by_key.setdefault(_key(detail, values), []).append(detail)
    # Each member of a union reports a failure. The member that got furthest in is the one that was meant.
    outer = {key[:length] for key in by_key for length in range(len(key))}
    for key, details in by_key.items():
        if key in outer:
            continue
        kinds = {detail["type"]: detail for detail in details}
        if "extra_forbidden" in kinds:
            yield _unknown(key, root)
        elif "missing" in kinds:
            yield from _missing(key, root, values)
        elif "value_error" in kinds:
            yield _custom(key, str(kinds["value_error"]["ctx"]["error"]), root)
        else:
            yield key, _type_error(values.get(key), root.at(key), details)


def _key(detail: ErrorDetails, values: dict[Key, Any]) -> Key:
    """Return pydantic's error location without the names of union members."""
    key: Key = ()
    for part in map(str, detail["loc"]):
        if (*key, part) in values:
            key = (*key, part)
    return (*key, str(detail["loc"][-1])) if detail["type"] == "missing" else key


def _unknown(key: Key, root: Shape) -> tuple[Key, str]:
    name, siblings = key[-1], root.at(key[:-1]).fields
    elsewhere = [dotted(other) for other, _ in root.settings() if other[-1] == name]
    if ":" in name or "=" in name:
        # What follows is a value, which may be a secret.
        return key[:-1], f"needs a colon and a space after {name.replace('=', ':').partition(':')[0]}."
    if "." in name:
        return key, "is not a setting. In a file, each part of a dotted key is a level of its own."
    # The table is for a run's config, and not for a merge's.
    if name in ADVICE and not elsewhere and "trainer" in root.fields:
        return key, f"is not a setting. {ADVICE[name]}"
    if close := _near_miss(name, siblings):
        return key, f"is not a setting. Did you mean {close}?"
    if not elsewhere and (close := _near_miss(name, {other[-1] for other, _ in root.settings()})):
        elsewhere = [dotted(other) for other, _ in root.settings() if other[-1] == close]
    if elsewhere:
        return key, f"is not a setting. Did you mean {min(elsewhere, key=len)}?"
    return key, f"is not a setting. The keys here are {', '.join(siblings)}."


def _near_miss(name: str, options: Iterable[str]) -> str | None:
    """Return the option that `name` is a typo of. A word more or less, as in `min_learning_rate`, is no typo."""
    near = sorted(option for option in options if abs(len(option) - len(name)) <= 3)
    return next(iter(get_close_matches(name.lower(), near, n=1, cutoff=0.75 if len(name) < 6 else 0.8)), None)


def _missing(key: Key, root: Shape, values: dict[Key, Any]) -> Iterator[tuple[Key, str]]:
    given, known = values.get(key[:-1]), root.at(key[:-1]).fields
    # A typo of the key has its own message already.
    if not (isinstance(given, dict) and suggestion(key[-1], set(given) - set(known), cutoff=0.8)):
        required = [(*key, name) for name, info in root.at(key).fields.items() if info.is_required()]
        for inner in required or [key]:
            about = getattr(root.at(inner[:-1]).fields.get(inner[-1]), "description", None)
            yield inner, f"is required. {about or ''}".strip()


def _custom(key: Key, message: str, root: Shape) -> tuple[Key, str]:
    """A section's validator begins its message with the invalid field, whose line the error then gives."""
    first, _, rest = message.partition(" ")
    inner = tuple(first.split("."))
    return ((*key, *inner), rest) if root.at(key).fields and root.at((*key, *inner)).forms else (key, message)


def _type_error(value: object, shape: Shape, details: list[ErrorDetails]) -> str:
    if value in ("", []) and any(detail["type"].endswith("too_short") for detail in details):
        return "must not be empty."
    if details[0]["type"].endswith(("too_short", "too_long", "pattern_mismatch", "multiple_of")) or not shape.forms:
        return f"is refused: {details[0]['msg']}."
    if isinstance(value, dict | list):
        given = "a mapping" if isinstance(value, dict) else "a list"
    elif shape.holds_secret:
        given = "what is given"
    else:
        given = "null" if value is None else f"`{str(value).lower() if isinstance(value, bool) else str(value)[:60]}`"
    close = suggestion(value, shape.words, cutoff=0.75) if isinstance(value, str) else ""
    return f"takes {shape.describe()}, not {given}.{close}"


def validate(document: Document, schema: type[Schema]) -> Schema:
    shape = Shape.of(schema)
    # Hydra's own node describes sweeps, and may refer to values that only a sweep has.
    hydra = document.tree.pop("hydra", None)
    if isinstance(hydra, dict) and "mode" in hydra:
        document.add_error(("hydra", "mode"), "is not read. Remove it, and start a sweep with -m.")
    unset = {key for key, value in walk(document.tree) if isinstance(value, Plain) and value == "???"}
    for key in unset:
        document.add_error(key, "is `???`. Give it a value, in the file or on the command line.")
    reported = unset | interpolate(document, shape)
    tree = typed(document.tree, shape, document.folder)
    try:
        config = schema.model_validate(tree)
    except ValidationError as error:
        for key, message in explain(error, tree, shape):
            if key not in reported:
                document.add_error(key, message)
    # Outside the `except`, so that pydantic's error, which quotes values, is in no traceback.
    document.raise_errors()
    return config
