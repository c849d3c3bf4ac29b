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
MAX_ERRORS_SHOWN = 30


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
    errors: list[tuple[KeyLocation, str]] = field(default_factory=list)
    """Errors from every stage, so that the user sees them all at once."""
    folder: Path | None = None
    """The folder of the file, if there is a file."""
    written_as: dict[Key, Key] = field(default_factory=dict)
    """The full keys of settings that stand deeper in the file, as those of a pipeline's stage do."""

    def origin(self, key: Key) -> KeyLocation:
        """Return where `key` was set, or else where its nearest enclosing section was."""
        around = (key[:length] for length in range(len(key), -1, -1))
        return next((self.origins[outer] for outer in around if outer in self.origins), KeyLocation("config"))

    def add_error(self, key: Key | str, message: str) -> None:
        key = parse_key(key) if isinstance(key, str) else key
        self.errors.append((self.origin(key), f"{self._name(key)} {message}".lstrip()))

    def _name(self, key: Key) -> str:
        around = (length for length in range(len(key), 0, -1) if key[:length] in self.origins)
        length = next(around, 0)
        return dotted((*self.written_as.get(key[:length], key[:length]), *key[length:]))

    def raise_errors(self) -> None:
        ordered = sorted(dict.fromkeys(self.errors), key=lambda error: (error[0] == COMMAND_LINE, error[0]))
        lines = [f"{origin}: {message}" for origin, message in ordered]
        if len(lines) > MAX_ERRORS_SHOWN:
            lines[MAX_ERRORS_SHOWN:] = [f"There are {len(lines) - MAX_ERRORS_SHOWN} more errors."]
        if lines:
            raise ConfigError("\n".join(lines))

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Prefix any `ConfigError` from the block with the file and line of its key."""
        try:
            yield
        except ConfigError as error:
            if error.key is None:
                raise
            key, message = parse_key(error.key), str(error).removeprefix(error.key)
            raise ConfigError(f"{self.origin(key)}: {self._name(key)}{message}") from error

    def merge(self, other: "Document", under: Key = ()) -> None:
        """Merge `other` over this document. Mappings are merged, and anything else is replaced."""
        self.tree = merged(self.tree, nested(under, other.tree))
        self.origins |= {(*under, *key): origin for key, origin in other.origins.items() if under or key}
        self.errors += other.errors


def dotted(key: Key) -> str:
    return ".".join(key)


def parse_key(text: str) -> Key:
    return tuple(text.replace("[", ".").replace("]", "").split("."))


def nested(key: Key, value: object) -> Any:
    return {key[0]: nested(key[1:], value)} if key else value


def merged(below: object, above: object) -> Any:
    if isinstance(below, dict) and isinstance(above, dict):
        return below | {name: merged(below.get(name), value) for name, value in above.items()}
    return above


def replaced(tree: Any, key: Key, value: object) -> Any:
    """Return a copy of a tree with `value` at `key`."""
    if not key:
        return value
    if isinstance(tree, list):
        return [replaced(item, key[1:], value) if str(index) == key[0] else item for index, item in enumerate(tree)]
    return tree | {key[0]: replaced(tree.get(key[0]), key[1:], value)}


def walk(value: object, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Yield every value of a tree with its key, containers included."""
    yield key, value
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from walk(item, (*key, str(name)))


def map_leaves(change: Callable[[Key, Any], Any], value: object, key: Key = ()) -> Any:
    """Copy a tree as dicts and lists, with `change(key, leaf)` in place of each leaf."""
    if len(key) > MAX_DEPTH:
        raise ConfigError(f"nests deeper than the limit of {MAX_DEPTH} levels.", key=dotted(key[:2]))
    if isinstance(value, Mapping):
        return {str(name): map_leaves(change, item, (*key, str(name))) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_leaves(change, item, (*key, str(index))) for index, item in enumerate(value)]
    return change(key, value)
