"""Overrides in Hydra's grammar, applied to a `Document`. The schema checks their keys later, so none needs a `+`."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from elm.config.document import COMMAND_LINE, MAX_DEPTH, Document, Key, Plain, dotted, merged, parse_key, walk
from elm.errors import ConfigError

if TYPE_CHECKING:
    from hydra.core.override_parser.types import Override

_SYNTAX = set("[]{}(),'\"")


def is_hydras(line: str) -> bool:
    """Whether an override is for Hydra's own node, which sets up sweeps."""
    return re.match(r"[+~]*hydra([./=]|$)", line) is not None


def parse_override(line: str) -> "Override":
    """Parse `KEY=VALUE`. Errors name only the key, since the value may be a secret."""
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    key, equals, value = line.partition("=")
    if not key or (not equals and not key.startswith("~")):
        name = key.partition(":")[0] or equals
        raise ConfigError(f"{COMMAND_LINE}: `{name}` is not an override. Write KEY=VALUE, no spaces.")
    if sum(map(line.count, "[{(")) - sum(map(line.count, "]})")) > MAX_DEPTH or key.count(".") > MAX_DEPTH:
        raise ConfigError(f"{COMMAND_LINE}: {key[:80]} nests deeper than the limit of {MAX_DEPTH} levels.")
    # The grammar wants quotes around `=`, `~` and letters outside ASCII, which ordinary paths hold.
    if (set("=~&#!") & set(value) or not value.isascii()) and not _SYNTAX & set(value):
        line = f"{key}='{value}'"
    try:
        return OverridesParser.create().parse_overrides([line])[0]
    except (HydraException, RecursionError):
        raise ConfigError(
            f"{COMMAND_LINE}: the override of {key} does not follow Hydra's grammar. Write a list as '{key}=[a,b]', "
            f"and text with special characters as \"{key}='text'\"."
        ) from None


def apply_overrides(document: Document, overrides: Sequence["Override"]) -> None:
    for override in overrides:
        key = parse_key(override.key_or_group)
        try:
            if is_hydras(override.key_or_group):
                raise ConfigError("sets up a sweep, so it needs -m.", key=dotted(key))
            if override.is_sweep_override():
                advice = "Add -m to sweep over them, write a list as [a,b], or quote the text."
                raise ConfigError(f"is given several values. {advice}", key=dotted(key))
            if override.package is not None:
                raise ConfigError("is not a group of presets, so it takes no `@`.", key=dotted(key))
            if override.is_delete():
                _delete(document, key)
            else:
                _assign(document, key, _value(override))
        except ConfigError as error:
            document.errors.append((COMMAND_LINE, str(error)))


def _value(override: "Override") -> Any:
    value, written = override.value(), override.get_value_string().strip()
    if value is None or isinstance(value, dict | list) or written.startswith(("'", '"')):
        return value
    if isinstance(value, str):
        return Plain(value) if value else None
    # As written, so that a text field gets `1.10` and not `1.1`. A cast such as `int(3.2)` keeps its result.
    return value if written.endswith(")") else Plain(written)


def _assign(document: Document, key: Key, value: object) -> None:
    def assigned(old: object, depth: int) -> Any:
        if depth == len(key):
            return merged(old, value)
        if isinstance(old, list):
            index = _list_index(old, key[: depth + 1])
            return [*old[:index], assigned(old[index], depth + 1), *old[index + 1 :]]
        if old is not None and not isinstance(old, dict) and str(old).lower() != "none":
            raise ConfigError(f"cannot be set, since {dotted(key[:depth])} holds a single value.", key=dotted(key))
        section = old if isinstance(old, dict) else {}
        return section | {key[depth]: assigned(section.get(key[depth]), depth + 1)}

    document.tree = assigned(document.tree, 0)
    for length in range(1, len(key)):
        document.origins.setdefault(key[:length], COMMAND_LINE)
    document.origins |= {inner: COMMAND_LINE for inner, _ in walk(value, key)}


def _delete(document: Document, key: Key) -> None:
    values = dict(walk(document.tree))
    if key not in values:
        raise ConfigError("cannot be removed, since the config does not set it.", key=dotted(key))
    parent = values[key[:-1]]
    del parent[int(key[-1]) if isinstance(parent, list) else key[-1]]


def _list_index(items: list[Any], key: Key) -> int:
    if not key[-1].isdecimal() or int(key[-1]) >= len(items):
        raise ConfigError(f"is not in that list, whose {len(items)} items are numbered from 0.", key=dotted(key))
    return int(key[-1])
