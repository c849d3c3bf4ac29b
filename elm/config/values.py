"""Reading each value by the type of its field: `2e-5` is a number, `no` may be text, and a path becomes absolute."""

import glob
import os
import re
from pathlib import Path
from typing import Any

from pydantic import SecretStr

from elm.config.document import Plain, map_leaves
from elm.config.schema.base import PathRole, is_url, url_error
from elm.config.shapes import Shape
from elm.errors import ConfigError
from elm.files import expand_home

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_INTEGER = re.compile(r"[-+]?[0-9](_?[0-9]){0,30}")
_NUMBER = re.compile(r"[-+]?([0-9]+(_[0-9]+)*(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")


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


def _scalar(value: object, shape: Shape) -> Any:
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
