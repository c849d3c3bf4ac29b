"""Typing a `Document`'s values by their fields, and validating it with one error that lists every problem."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, SecretStr, ValidationError
from pydantic_core import ErrorDetails

from elm.config.document import Document, Key, Plain, dotted, map_leaves, walk
from elm.config.interpolation import interpolate
from elm.config.other_tools import ADVICE
from elm.config.schema.base import PathRole, is_url, url_error
from elm.config.shapes import Shape
from elm.errors import ConfigError
from elm.files import expand_home

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_INTEGER = re.compile(r"[-+]?[0-9](_?[0-9]){0,30}")
_NUMBER = re.compile(r"[-+]?([0-9]+(_[0-9]+)*(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")

Schema = TypeVar("Schema", bound=BaseModel)


def untyped(text: str) -> Any:
    """Interpret unquoted text where the schema allows anything. `007` and dates stay text."""
    if _NUMBER.fullmatch(text) and not re.match(r"0[0-9]", text):
        return _number(text)
    return _BOOLEANS.get(text.lower(), str(text))


def untyped_tree(tree: object) -> Any:
    """Apply `untyped` to each unquoted value."""
    return map_leaves(lambda _, leaf: untyped(leaf) if isinstance(leaf, Plain) else leaf, tree)


def typed(value: object, shape: Shape, folder: Path | None) -> Any:
    """Prepare a tree for pydantic. What does not fit is left for pydantic to refuse."""
    if isinstance(value, dict):
        given = without_empty_headings(value, shape)
        return {name: typed(item, shape.at((name,)), folder) for name, item in given.items()}
    if isinstance(value, list):
        return [typed(item, shape.at((str(index),)), folder) for index, item in enumerate(value)]
    if isinstance(value, str) and "," not in value and _is_only_list(shape) and value.lower() != "none":
        return typed([value], shape, folder)
    value = _scalar(value, shape)
    if isinstance(value, str) and value:
        if shape.marked(PathRole.OUTPUT) and not is_url(value):
            return os.path.abspath(expand_home(value))  # noqa: PTH100 (links stay as the user named them)
        if shape.marked(PathRole.INPUT):
            return find_path(value, folder)
        if shape.marked(PathRole.FUNCTION) and ".py:" in value:
            file, _, name = value.rpartition(":")
            return f"{find_path(file, folder)}:{name}"
    return value


def output_path(path: str | os.PathLike[str]) -> Path:
    """Check an output path that is given outside a config, as a flag or an argument."""
    if is_url(os.fspath(path)):
        raise ConfigError(f"{os.fspath(path)} {url_error(path)}")
    return expand_home(path)


def find_path(path: str, folder: Path | None) -> str:
    """Make a file, folder or glob absolute, if it exists in the working directory or else in `folder`."""
    expanded = os.path.expanduser(path)  # noqa: PTH111 (pathlib raises on an unknown user)
    for base in filter(None, (Path.cwd(), folder)):
        if os.path.exists(base / expanded):  # noqa: PTH110 (pathlib raises on text too long for a name)
            return os.path.normpath(base / expanded)
        pattern = os.path.normpath(Path(glob.escape(str(base)), expanded))
        if glob.has_magic(expanded) and any(glob.iglob(pattern, recursive=True)):  # noqa: PTH207
            return pattern
    return path


def without_empty_headings(tree: dict[str, Any], shape: Shape) -> dict[str, Any]:
    """Drop the empty headings of sections that cannot be turned off."""
    return {name: item for name, item in tree.items() if item is not None or not _is_fixed_section(shape.at((name,)))}


def _is_fixed_section(shape: Shape) -> bool:
    return bool(shape.forms) and all(form.fields or form.kind is dict for form in shape.forms)


def _is_only_list(shape: Shape) -> bool:
    return shape.allows(tuple, list) and all(form.kind in (tuple, list, type(None)) for form in shape.forms)


def _number(text: str) -> int | float:
    return int(text) if _INTEGER.fullmatch(text) else float(text)


def _scalar(value: object, shape: Shape) -> object:
    if shape.allows(Any):
        return untyped(value) if isinstance(value, Plain) else value
    if isinstance(value, bool) and not shape.allows(bool):
        # As text, pydantic refuses it for a number, where it would take True for 1.
        return value if shape.allows(str) else str(value).lower()
    if isinstance(value, int) and shape.allows(str, SecretStr) and not shape.allows(int, float, bool):
        return str(value)
    if not isinstance(value, str):
        return value
    word = value.lower()
    if value not in shape.words and word in shape.words:
        return word
    # Quotes make it text only where text is wanted: `eval: "0.05"` is a fraction, and no file.
    may_be_number = isinstance(value, Plain) or shape.marked(PathRole.INPUT) or not shape.allows(str)
    if may_be_number and shape.allows(int, float) and _NUMBER.fullmatch(value):
        return _number(value)
    if isinstance(value, Plain) and value not in shape.words:
        # `eval: false` is a mistake to report, and not a file to look for.
        is_path_or_number = shape.allows(float) and shape.allows(str)
        if word in _BOOLEANS and (shape.allows(bool) or (is_path_or_number and word in ("true", "false"))):
            return _BOOLEANS[word]
        if word == "none" and shape.allows(type(None)) and not shape.allows(SecretStr):
            return None
    return str(value)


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
        return key, f"is not a setting. {ADVICE[name]}" + " For a pipeline, write stages." * (key == ("stage",))
    if close := _near_miss(name, {*siblings, *(["stages"] if "trainer" in siblings else [])}):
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
