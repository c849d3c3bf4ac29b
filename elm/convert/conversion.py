"""The state of a conversion: the other tool's settings, elm's settings so far, and what became of each key."""

from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NoReturn, Self

from elm.config.document import Document, Key, Plain, dotted
from elm.config.schema.run import RunConfig
from elm.config.shapes import Shape
from elm.config.validation import untyped, untyped_tree
from elm.config.yaml_file import read_document
from elm.errors import ConfigError
from elm.files import expand_home

_UNKNOWN = "elm has no counterpart that it knows of."
_OFF = "They are unset or off."


class Reason(StrEnum):
    """Why a key has no effect or is unsupported, for the reasons that several tools share."""

    SPEED = "They tune PyTorch's speed or memory. elm chooses its own kernels."
    DEVICES = "They place the work on devices. elm shards over all that it finds, as `sharding` says."
    LOADING = "They tune the loading of data and models. elm has its own cache and workers."
    LOGGING = "They tune logs and trackers, and do not change the model. elm reports to wandb and TensorBoard alone."
    SAVING = "They tune what is saved. elm writes safetensors, resumes by itself, and never overwrites a run."
    HUB = "elm uploads nothing. Use `hf upload`, and `hf auth login` for a token."
    REMOTE_CODE = "elm never runs a checkpoint's code."
    EVALUATION = "elm evaluates in batches like those of training, at the start too."
    NO_LORA = "The run has no LoRA."
    NO_EVALUATION = "The run has no data to evaluate on."
    OTHER_OBJECTIVE = "This objective does not read them."
    OVERRULED = "Another key overrules them."
    DOUBLE_QUANTIZATION = "elm does not quantize the scales, which takes a little more memory."

    LOSS = "elm's loss has no such term."
    ADAPTER = "elm's LoRA has no such variant."
    OPTIMIZER = "elm's optimizers have no such setting."
    ORDER = "elm orders and batches rows in its own way."
    FP8 = "elm multiplies in bf16, fp16 or fp32 when it trains."
    GENERATION = "elm scores no generated text while it trains. Use `elm eval`."
    SAMPLING = "elm samples rollouts at a temperature alone."
    NOISE = "elm adds no noise to embeddings."
    FIXED_REFERENCE = "elm's reference stays as it is."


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
    """Keys, by the reason."""
    unsupported: Mapping[str, str] = field(default_factory=dict)
    """Keys, by the reason. They are harmless if they are off."""
    neutral: Mapping[str, Any] = field(default_factory=dict)
    """The value at which a key is off, where that is not false or 0."""

    def has_keys_within(self, name: str) -> bool:
        listed = " ".join([*self.no_effect.values(), *self.unsupported.values()]).split()
        return any(key.startswith(f"{name}.") for key in listed)

    def __or__(self, other: "Tables") -> "Tables":
        def joined(first: Mapping[str, str], second: Mapping[str, str]) -> dict[str, str]:
            return {reason: f"{first.get(reason, '')} {second.get(reason, '')}" for reason in (*first, *second)}

        return Tables(
            defaults={**self.defaults, **other.defaults},
            renamed={**self.renamed, **other.renamed},
            no_effect=joined(self.no_effect, other.no_effect),
            unsupported=joined(self.unsupported, other.unsupported),
            neutral={**self.neutral, **other.neutral},
        )


@dataclass(frozen=True)
class Setting:
    value: Any
    keys: tuple[Key, ...]
    """The keys of the original file that the value comes from. Empty for the tool's default."""


class Conversion:
    """A conversion in progress. Names are dotted keys, relative to the source and target that `within` chose."""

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
        """Return the value as the file has it, or None if it is unset."""
        value: Any = self.document.tree
        for part in self.key(name):
            if isinstance(value, list):
                value = {str(index): item for index, item in enumerate(value)}
            value = value.get(part) if isinstance(value, dict) else None
        return None if _is_unset(value) else value

    def value(self, name: str) -> Any:
        """Return the typed value or the tool's default. Quoted numbers count, since the tools cast their values."""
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
        """Read a list, or comma-separated text."""
        if isinstance(items := self.given(name), list):
            return [self.text(f"{name}.{index}") for index in range(len(items))]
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
        """Return the first of several alternative names that the file uses."""
        return next((name for name in names if self.given(name) is not None), names[0])

    def items(self, name: str) -> list[Self]:
        if not isinstance(entries := self.given(name) or [], list):
            self.refuse(name, "must be a list.")
        return [self.within(*name.split("."), str(index)) for index in range(len(entries))]

    def put(self, target: str, value: object, *names: str) -> None:
        keys = tuple(self.key(name) for name in names if self.given(name) is not None)
        place = (*self._target, *target.split("."))
        if (earlier := self.settings.get(place)) and earlier.value != value:
            overruled = (key for key in earlier.keys if key not in keys and self.fates[key][0] is Fate.TRANSLATED)
            self.fates |= dict.fromkeys(overruled, (Fate.NO_EFFECT, Reason.OVERRULED))
        self.settings[place] = Setting(value, keys)
        self.translated(*names)

    def copy(self, name: str, target: str) -> None:
        shape = Shape.of(RunConfig).at((*self._target, *target.split(".")))
        is_text = shape.allows(str) and not shape.allows(int, float, bool) and isinstance(self.given(name), str)
        if (value := self.text(name) if is_text else self.value(name)) is not None:
            self.put(target, value, name)

    def copy_words(self, name: str, target: str) -> None:
        if words := self.words(name):
            self.put(target, words, name)

    def copy_all(self, targets: Mapping[str, str], section: str = "") -> None:
        for name, target in targets.items():
            self.copy(name, f"{section}.{target}".lstrip("."))

    def check(self, is_supported: bool, reason: str, *names: str) -> None:
        """Mark keys as translated if `is_supported`, and otherwise as unsupported for `reason`."""
        if is_supported:
            self.translated(*names)
        else:
            self.unsupported(reason, *names)

    def require(self, *names: str) -> None:
        for name in names:
            if self.given(name) is None:
                self.refuse(name, f"is not set, and {self.tool} has no default for it.")

    def setting(self, target: str) -> Any:
        """Return the value that was set for an absolute key of elm's."""
        return getattr(self.settings.get(tuple(target.split("."))), "value", None)

    def translated(self, *names: str) -> None:
        self._settle(Fate.TRANSLATED, "", names)

    def no_effect(self, reason: str, *names: str) -> None:
        self._settle(Fate.NO_EFFECT, reason, names)

    def unsupported(self, reason: str, *names: str) -> None:
        """Mark keys as unsupported. This overrides any other fate, since a key may be translated in part."""
        self.fates |= {self.key(name): (Fate.UNSUPPORTED, reason) for name in names if self.given(name) is not None}

    def differs(self, how: str) -> None:
        if how not in self.differences:
            self.differences.append(how)

    def refuse(self, name: str, message: str) -> NoReturn:
        raise ConfigError(f"{self.document.origin(self.key(name))}: {shown(self.key(name))} {message}")

    def find(self, name: str) -> Path | None:
        """Find a path that is relative to the tool's working directory, which is often above the config."""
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

    def finish(self) -> None:
        """Give each remaining key its fate from the tables. A key that they lack is unsupported."""
        opened = {key[:length] for key in self.fates for length in range(len(key))}
        self.fates |= dict(self._left((), self.document.tree, opened))

    def with_fate(self, fate: Fate) -> dict[Key, str]:
        return {key: reason for key, (found, reason) in self.fates.items() if found is fate}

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
            neutral = self.tables.neutral
            is_off = (reason or name in neutral) and untyped_tree(value) == neutral.get(name, False)
            yield key, (Fate.NO_EFFECT, _OFF) if is_off else (Fate.UNSUPPORTED, reason or _UNKNOWN)


def read_valid(path: Path) -> Document:
    document = read_document(path)
    document.raise_errors()
    return document


def shown(key: Key) -> str:
    """Make a key safe to print. It must not break out of a comment, and one without its colon may hold a secret."""
    name = dotted(key)
    if cut := next((index for index, character in enumerate(name) if character in ":="), 0):
        name = f"{name[:cut]}..."
    return (name if name.isprintable() else ascii(name))[:100]


def _is_unset(value: object) -> bool:
    return value in (None, "", [], {}) or (isinstance(value, Plain) and value == "None")


def _reason(name: str, table: Mapping[str, str]) -> str | None:
    return next((why for why, names in table.items() if any(fnmatchcase(name, glob) for glob in names.split())), None)
