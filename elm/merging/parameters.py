"""A parameter's value for one tensor: levels, filters and gradients over the layers."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from elm.config.document import Key, dotted
from elm.errors import ConfigError

REQUIRED: Any = object()
"""In place of a default."""


@dataclass
class Entry:
    key: Key
    filter: str | None
    values: list[float]
    used: bool = False

    def matches(self, tensor: str) -> bool:
        return self.filter in (None, "*") or str(self.filter) in tensor

    def at(self, position: float) -> float:
        place = position * (len(self.values) - 1)
        below, share = int(place), place - int(place)
        low, high = self.values[below], self.values[min(below + 1, len(self.values) - 1)]
        return low if isinstance(low, bool) else (1 - share) * low + share * high


class Level:
    """One `parameters:` mapping. It remembers which of its entries ever decided a value."""

    def __init__(self, owner: Key, given: Mapping[str, Any] | None, known: Sequence[str]) -> None:
        self.key = (*owner, "parameters")
        for name in given or {}:
            # Inside braces, `weight: 0,5` is a weight of 0 and a key 5, and `weight:0.5` is one key.
            if name.isdecimal():
                raise ConfigError(f"has a decimal comma before {name}. Write a point.", dotted(self.key))
            if ":" in name:
                raise ConfigError(f"needs a space after the colon of `{name[:60]}`.", dotted(self.key))
        self.given = {name: value for name, value in (given or {}).items() if value is not None}
        self.settings = {name: _entries((*self.key, name), self.given[name]) for name in known if name in self.given}


def resolve(
    defaults: Mapping[str, Any], levels: Sequence[Level], tensor: str, position: float
) -> tuple[dict[str, Any], dict[str, Key]]:
    """Each parameter's value, from the first level that has one for this tensor, and the key that gave it."""
    values, keys = {}, {}
    for name, default in defaults.items():
        entries = (entry for level in levels for entry in level.settings.get(name, ()) if entry.matches(tensor))
        if entry := next(entries, None):
            entry.used = True
            values[name], keys[name] = entry.at(position), entry.key
        elif default is REQUIRED:
            has_filters = any(name in level.settings for level in levels)
            mend = "Add a last entry with no filter." if has_filters else "The method has no default for it."
            raise ConfigError(f"has no value for {tensor}. {mend}", dotted((*levels[0].key, name)))
        else:
            values[name], keys[name] = default, (*levels[0].key, name)
    return values, keys


def _entries(key: Key, setting: Any) -> list[Entry]:
    if isinstance(setting, dict):
        return [_entry(key, setting)]
    if isinstance(setting, list) and any(isinstance(item, dict) for item in setting):
        return [_entry((*key, str(at)), item) for at, item in enumerate(setting)]
    return [Entry(key, None, _gradient(key, setting))]


def _entry(key: Key, item: Any) -> Entry:
    if not isinstance(item, dict) or "value" not in item:
        raise ConfigError("needs a `value`, as in {filter: mlp, value: 0.5}.", dotted(key))
    if unknown := sorted(set(item) - {"filter", "value"}):
        raise ConfigError("is not a key of an entry, which has `filter` and `value`.", dotted((*key, unknown[0])))
    if not isinstance(text := item.get("filter"), str | None):
        raise ConfigError("must be one piece of text. Put it in quotes.", dotted((*key, "filter")))
    return Entry(key, text, _gradient((*key, "value"), item["value"]))


def _gradient(key: Key, value: Any) -> list[float]:
    if value == []:
        raise ConfigError("must not be empty.", dotted(key))
    return [_number(key, item) for item in (value if isinstance(value, list) else [value])]


def _number(key: Key, value: Any) -> float:
    if isinstance(value, bool):
        return value
    if isinstance(value, str) and re.fullmatch(r"0[0-7]{1,20}", value):
        return int(value, 8)  # As YAML 1.1 has it.
    try:
        if math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    mend = " Write the decimal comma as a point." if re.fullmatch(r"-?\d+,\d+", str(value)) else ""
    raise ConfigError(f"takes a number, true or false, not `{str(value)[:60]}`.{mend}", dotted(key))
