"""Another tool's settings on their way to elm's, with an account of what became of each key."""

from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import dataclass, field
from enum import Enum, auto
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NoReturn, Self

from elm.config.document import Document, Key, Plain, dotted
from elm.config.schema.run import RunConfig
from elm.config.shapes import Shape
from elm.config.values import untyped, untyped_tree
from elm.convert import reasons
from elm.errors import ConfigError
from elm.files import expand_home

_UNKNOWN = "elm has no counterpart that it knows of."
_OFF = "They are unset or off."


class Fate(Enum):
    TRANSLATED = auto()
    NO_EFFECT = auto()
    UNSUPPORTED = auto()


@dataclass(frozen=True)
class Tables:
    """What a tool's keys mean. Keys are listed with spaces between them, and may have a `*`."""

    defaults: Mapping[str, Any] = field(default_factory=dict)
    renamed: Mapping[str, str] = field(default_factory=dict)
    no_effect: Mapping[str, str] = field(default_factory=dict)
    """Keys by the reason."""
    unsupported: Mapping[str, str] = field(default_factory=dict)
    """Keys by the reason. They are harmless when off."""
    neutral: Mapping[str, Any] = field(default_factory=dict)
    """The value at which a key is off, where that is not false or 0."""

    def has_keys_within(self, name: str) -> bool:
        listed = " ".join([*self.no_effect.values(), *self.unsupported.values()]).split()
        return any(each.startswith(f"{name}.") for each in listed)


@dataclass(frozen=True)
class Setting:
    value: Any
    keys: tuple[Key, ...]
    """The file's keys that it comes from. Empty for the tool's default."""


class Conversion:
    """Keys are dotted, and count from the part of the file that `within` chose. So do elm's."""

    def __init__(self, tool: str, document: Document, tables: Tables) -> None:
        self.tool, self.document, self.tables = tool, document, tables
        self.defaults = dict(tables.defaults)
        self.settings: dict[Key, Setting] = {}
        self.fates: dict[Key, tuple[Fate, str]] = {}
        self.differences: list[str] = []
        """Differences from the original run that no unsupported key explains."""
        self._source: Key = ()
        self._target: Key = ()

    def within(self, *source: str, target: str | None = None) -> Self:
        part = copy(self)
        part._source = (*self._source, *source)
        part._target = self._target if target is None else tuple(target.split("."))
        return part

    @property
    def root(self) -> Self:
        whole = copy(self)
        whole._source = whole._target = ()
        return whole

    @property
    def target(self) -> str:
        return dotted(self._target)

    def key(self, name: str) -> Key:
        return (*self._source, *filter(None, name.split(".")))

    def given(self, name: str) -> Any:
        """As it is written."""
        value: Any = self.document.tree
        for part in self.key(name):
            if isinstance(value, list):
                value = {str(at): item for at, item in enumerate(value)}
            value = value.get(part) if isinstance(value, dict) else None
        return None if _is_unset(value) else value

    def value(self, name: str) -> Any:
        """Or the tool's default. Quotes do not keep a number from being one, as the tools cast their values."""
        if (given := self.given(name)) is None:
            return self.defaults.get(dotted(self.key(name)))
        return untyped(given) if isinstance(given, str) else untyped_tree(given)

    def text(self, name: str) -> str:
        value = self.value(name) if self.given(name) is None else self.given(name)
        if isinstance(value, dict | list):
            self.refuse(name, "must be one value.")
        return "" if value is None else str(value)

    def word(self, name: str) -> str:
        return self.text(name).strip().lower()

    def words(self, name: str) -> list[str]:
        """From a list, or from text with commas."""
        if isinstance(items := self.given(name), list):
            return [self.text(f"{name}.{at}") for at in range(len(items))]
        return [word.strip() for word in self.text(name).split(",") if word.strip()]

    def number(self, name: str) -> Any:
        value = self.value(name)
        if isinstance(value, bool) or not isinstance(value, int | float | None) or abs(value or 0) > 1e15:
            self.refuse(name, "must be a number.")
        return value

    def is_on(self, name: str) -> bool:
        if (value := self.value(name)) not in (None, False, True):
            self.refuse(name, "must be true or false.")
        return bool(value)

    def first(self, *names: str) -> str:
        """The one of several spellings that the file uses."""
        return next((name for name in names if self.given(name) is not None), names[0])

    def items(self, name: str) -> list[Self]:
        if not isinstance(entries := self.given(name) or [], list):
            self.refuse(name, "must be a list.")
        return [self.within(*name.split("."), str(at)) for at in range(len(entries))]

    def put(self, target: str, value: Any, *names: str) -> None:
        keys = tuple(self.key(name) for name in names if self.given(name) is not None)
        place = (*self._target, *target.split("."))
        if (earlier := self.settings.get(place)) and earlier.value != value:
            overruled = (key for key in earlier.keys if key not in keys and self.fates[key][0] is Fate.TRANSLATED)
            self.fates |= dict.fromkeys(overruled, (Fate.NO_EFFECT, reasons.OVERRULED))
        self.settings[place] = Setting(value, keys)
        self.translated(*names)

    def copy(self, name: str, target: str) -> None:
        shape = Shape.of(RunConfig).at((*self._target, *target.split(".")))
        is_text = shape.allows(str) and not shape.allows(int, float, bool) and isinstance(self.given(name), str)
        if (value := self.text(name) if is_text else self.value(name)) is not None:
            self.put(target, value, name)

    def setting(self, target: str) -> Any:
        """What was put at a whole key of elm's."""
        return getattr(self.settings.get(tuple(target.split("."))), "value", None)

    def translated(self, *names: str) -> None:
        self._settle(Fate.TRANSLATED, "", names)

    def no_effect(self, reason: str, *names: str) -> None:
        self._settle(Fate.NO_EFFECT, reason, names)

    def unsupported(self, reason: str, *names: str) -> None:
        """It wins over any other fate, since a key may be translated in part."""
        self.fates |= {self.key(name): (Fate.UNSUPPORTED, reason) for name in names if self.given(name) is not None}

    def differs(self, how: str) -> None:
        if how not in self.differences:
            self.differences.append(how)

    def refuse(self, name: str, message: str) -> NoReturn:
        raise ConfigError(f"{self.document.origin(self.key(name))}: {shown(self.key(name))} {message}")

    def find(self, name: str) -> Path | None:
        """These tools count from the working directory, which is often some folder above the config."""
        folder, path = self.document.folder or Path(), expand_home(name)
        try:
            return next((base / path for base in (Path(), folder, *folder.parents) if (base / path).exists()), None)
        except (OSError, ValueError):
            return None

    def attach(self, key: Key, document: Document, part: str) -> Self:
        """Make an entry of another file a part of this one, so that its keys are accounted for too."""
        origins = {inner[1:]: origin for inner, origin in document.origins.items() if inner[:1] == (part,)}
        self.document.merge(Document(document.tree[part], origins), key)
        return self.root.within(*key)

    def copy_renamed(self) -> None:
        for name, target in self.tables.renamed.items():
            self.copy(name, target)

    def finish(self) -> None:
        """Settle each key that is left by the tables. One that they lack is unsupported."""
        opened = {key[:length] for key in self.fates for length in range(len(key))}
        self.fates |= dict(self._left((), self.document.tree, opened))

    def with_fate(self, fate: Fate) -> dict[Key, str]:
        return {key: reason for key, (its, reason) in self.fates.items() if its is fate}

    def _settle(self, fate: Fate, reason: str, names: tuple[str, ...]) -> None:
        for name in names:
            if self.given(name) is not None:
                self.fates.setdefault(self.key(name), (fate, reason))

    def _left(self, key: Key, value: Any, opened: set[Key]) -> Iterator[tuple[Key, tuple[Fate, str]]]:
        if key in self.fates:
            return
        name = dotted(tuple(part for part in key if not part.isdecimal()))
        is_open = key in opened or (isinstance(value, dict) and self.tables.has_keys_within(name))
        if _is_unset(value):
            yield key, (Fate.NO_EFFECT, _OFF)
        elif is_open:
            for part, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from self._left((*key, str(part)), item, opened)
        elif reason := _reason(name, self.tables.no_effect):
            yield key, (Fate.NO_EFFECT, reason)
        else:
            reason = _reason(name, self.tables.unsupported)
            is_off = (reason or name in self.tables.neutral) and (
                untyped_tree(value) == self.tables.neutral.get(name, False)
            )
            yield key, (Fate.NO_EFFECT, _OFF) if is_off else (Fate.UNSUPPORTED, reason or _UNKNOWN)


def shown(key: Key) -> str:
    """A key is the user's text. It must not break out of a comment, and one that lacks its colon may hold a secret."""
    name = dotted(key)
    if cut := next((at for at, character in enumerate(name) if character in ":="), 0):
        name = f"{name[:cut]}..."
    return (name if name.isprintable() else ascii(name))[:100]


def _is_unset(value: Any) -> bool:
    return value in (None, "", [], {}) or (isinstance(value, Plain) and value == "None")


def _reason(name: str, table: Mapping[str, str]) -> str | None:
    return next((why for why, names in table.items() if any(fnmatchcase(name, each) for each in names.split())), None)
