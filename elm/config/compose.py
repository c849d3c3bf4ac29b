"""Composing a config from a file, its presets (Hydra's config groups and `defaults:` lists) and overrides."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from elm.config.document import (
    COMMAND_LINE,
    MAX_DEPTH,
    Document,
    Key,
    KeyLocation,
    Plain,
    dotted,
    merged,
    nested,
    parse_key,
    walk,
)
from elm.config.easydel import is_nested_dialect, translate, unwrap
from elm.config.schema.run import RunConfig
from elm.config.shapes import Shape
from elm.config.validation import suggestion, without_empty_headings
from elm.config.yaml_file import SUFFIXES, read_document
from elm.errors import ConfigError

if TYPE_CHECKING:
    from hydra.core.override_parser.types import Override

_SYNTAX = set("[]{}(),'\"")

MAX_PRESETS = 64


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
    if (set("=~&#!<>") & set(value) or not value.isascii()) and not _SYNTAX & set(value):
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


def _value(override: "Override") -> object:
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


def preset_folders(beside: Path | None) -> list[Path]:
    # An installed elm holds them as `elm.conf`, and a checkout holds them beside the package.
    package = Path(__file__).parents[1]
    bundled = package / "conf" if (package / "conf").is_dir() else package.parent / "conf"
    return [beside, bundled] if beside else [bundled]


def presets(group: str, beside: Path | None = None) -> dict[str, Path]:
    """Return a group's presets by name. One beside the config overrides elm's preset of the same name."""
    folders = reversed(preset_folders(beside))
    return {path.stem: path for root in folders for path in sorted((root / group).glob("*.y*ml"))}


def compose(file: Document, overrides: Sequence["Override"]) -> Document:
    """Merge, in order, the file's presets, the file, the command line's presets, and then its other overrides.

    Each is translated from EasyDeL's keys separately, so that the order also holds between EasyDeL's and elm's keys.
    """
    unwrap(file)
    apply_overrides(file, [override for override in overrides if is_nested_dialect(override.key_or_group)])
    overrides = [override for override in overrides if not is_nested_dialect(override.key_or_group)]
    choices = [override for override in overrides if _chooses_preset(override, file.folder)]
    composer = _Composer(Document(origins={(): file.origin(())}, folder=file.folder))
    composer.replaced = {override.get_key_element().lstrip("+~") for override in choices}
    composer.add(file, ())
    for choice in choices:
        composer.choose(choice.get_key_element().lstrip("+"), str(choice.value()), COMMAND_LINE)
    apply_overrides(composer.document, [override for override in overrides if override not in choices])
    return translate(composer.document)


def _chooses_preset(override: "Override", beside: Path | None) -> bool:
    named = not override.is_delete() and isinstance(override.value(), str | int) and override.value() != ""
    return named and not override.is_sweep_override() and bool(presets(override.key_or_group, beside))


@dataclass
class _Composer:
    document: Document
    replaced: frozenset[str] | set[str] = frozenset()
    """Groups whose preset the command line chooses in place of the file."""
    files_read: int = 0

    def add(self, file: Document, under: Key) -> None:
        if not under:
            translate(file)
            # A heading with nothing under it must not wipe out what a preset put there.
            file.tree = without_empty_headings(file.tree, Shape.of(RunConfig))
        entries = file.tree.pop("defaults", None) or []
        if not isinstance(entries, list):
            file.add_error(("defaults",), "takes a list, such as `defaults: [quantization: nf4]`.")
            entries = []
        for index, entry in enumerate(entries if "_self_" in entries else [*entries, "_self_"]):
            origin = file.origin(("defaults", str(index)))
            if entry == "_self_":
                self.document.merge(file, under)
            elif isinstance(entry, dict):
                for group, name in entry.items():
                    self._add_entry(group.removeprefix("override ").lstrip("/"), name, origin)
            else:
                self._include(str(entry), file.folder or Path(), under, origin)

    def choose(self, target: str, name: str, origin: KeyLocation) -> None:
        group, _, package = target.partition("@")
        options = presets(group, self.document.folder)
        if path := options.get(name) or options.get(name.lower()):
            self._add_file(path, parse_key(package or group.replace("/", ".")), origin)
        elif options:
            message = f"{group} has no preset {name}.{suggestion(name, options)} It has {', '.join(options)}."
            self.document.errors.append((origin, message))
        else:
            groups = {path.parent.name for path in preset_folders(None)[0].glob("*/*.yaml")}
            self.document.errors.append((origin, f"{group} is not a group of presets.{suggestion(group, groups)}"))

    def _add_entry(self, target: str, name: object, origin: KeyLocation) -> None:
        if target.startswith("hydra/"):
            # A sweep hands these to Hydra, which knows its plugins' presets.
            self.document.merge(Document(nested(("hydra", "defaults", target), name)))
        elif name is not None and target not in self.replaced:
            for preset in name if isinstance(name, list) else [name]:
                self.choose(target, str(preset), origin)

    def _include(self, name: str, folder: Path, under: Key, origin: KeyLocation) -> None:
        candidates = [folder / f"{name}{suffix}" for suffix in ("", *SUFFIXES)]
        if path := next((path for path in candidates if path.is_file()), None):
            self._add_file(path, under, origin)
        else:
            message = f"defaults names {name}, but there is no such file in {folder}. A preset is `- GROUP: NAME`."
            self.document.errors.append((origin, message))

    def _add_file(self, path: Path, under: Key, origin: KeyLocation) -> None:
        self.files_read += 1
        if self.files_read > MAX_PRESETS:
            raise ConfigError(f"{origin}: defaults pass the limit of {MAX_PRESETS} files. Does a file name itself?")
        preset = read_document(path)
        if header := re.search(r"^#\s*@package\s+(\S+)", path.read_text(encoding="utf-8-sig"), re.MULTILINE):
            under = () if header[1] == "_global_" else parse_key(header[1])
        if path.is_relative_to(preset_folders(None)[0]):
            # Errors point to where the preset was chosen, and not into elm's own file.
            preset.origins = dict.fromkeys(preset.origins, origin)
        self.add(preset, under)
