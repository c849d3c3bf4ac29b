"""Settings before validation: a tree of plain values that remembers where each key was set."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from elm.errors import ConfigError

Key = tuple[str, ...]
"""The path to a value. A list index is written as its digits."""

MAX_DEPTH = 32
MAX_FAULTS_SHOWN = 30


class Plain(str):
    """Unquoted text. The type of its field decides whether it is a number, a boolean or text."""


@dataclass(frozen=True, order=True)
class KeyLocation:
    source: str
    line: int = 0

    def __str__(self) -> str:
        return f"{self.source}:{self.line}" if self.line else self.source


COMMAND_LINE = KeyLocation("command line")


@dataclass
class Document:
    tree: dict[str, Any] = field(default_factory=dict)
    origins: dict[Key, KeyLocation] = field(default_factory=dict)
    faults: list[tuple[KeyLocation, str]] = field(default_factory=list)
    """Gathered from every stage, so that the user gets them in one go."""
    folder: Path | None = None
    """Where the file lies, if there is one."""

    def origin(self, key: Key) -> KeyLocation:
        """Where `key` was set, or else the nearest section around it."""
        around = (key[:length] for length in range(len(key), -1, -1))
        return next((self.origins[outer] for outer in around if outer in self.origins), KeyLocation("config"))

    def fault(self, key: Key, message: str) -> None:
        self.faults.append((self.origin(key), f"{dotted(key)} {message}".lstrip()))

    def raise_faults(self) -> None:
        ordered = sorted(dict.fromkeys(self.faults), key=lambda fault: (fault[0] == COMMAND_LINE, fault[0]))
        lines = [f"{origin}: {message}" for origin, message in ordered]
        if len(lines) > MAX_FAULTS_SHOWN:
            lines[MAX_FAULTS_SHOWN:] = [f"There are {len(lines) - MAX_FAULTS_SHOWN} more faults."]
        if lines:
            raise ConfigError("\n".join(lines))

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Put the file and line of its key before any `ConfigError` of the block."""
        try:
            yield
        except ConfigError as error:
            if error.key is None:
                raise
            raise ConfigError(f"{self.origin(parse_key(error.key))}: {error}") from error

    def merge(self, other: "Document", under: Key = ()) -> None:
        """Lay `other` over this one. Mappings are joined, and anything else is replaced."""
        self.tree = merged(self.tree, nested(under, other.tree))
        self.origins |= {(*under, *key): origin for key, origin in other.origins.items() if under or key}
        self.faults += other.faults


def dotted(key: Key) -> str:
    return ".".join(key)


def parse_key(text: str) -> Key:
    return tuple(text.replace("[", ".").replace("]", "").split("."))


def nested(key: Key, value: Any) -> Any:
    return {key[0]: nested(key[1:], value)} if key else value


def merged(below: Any, above: Any) -> Any:
    if isinstance(below, dict) and isinstance(above, dict):
        return below | {name: merged(below.get(name), value) for name, value in above.items()}
    return above


def walk(value: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Every value of a tree with its key, containers included."""
    yield key, value
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from walk(item, (*key, str(name)))


def map_leaves(change: Callable[[Key, Any], Any], value: Any, key: Key = ()) -> Any:
    """A copy made of dicts and lists, with `change(key, leaf)` for each leaf."""
    if len(key) > MAX_DEPTH:
        raise ConfigError(f"nests deeper than the limit of {MAX_DEPTH} levels.", key=dotted(key[:2]))
    if isinstance(value, Mapping):
        return {str(name): map_leaves(change, item, (*key, str(name))) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_leaves(change, item, (*key, str(at))) for at, item in enumerate(value)]
    return change(key, value)
