"""Presets: Hydra's config groups and `defaults:` lists, found beside the config or in `conf/`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING

from elm.config.document import COMMAND_LINE, Document, Key, KeyLocation, nested, parse_key
from elm.config.easydel import is_nested_dialect, translate, unwrap
from elm.config.overrides import apply_overrides
from elm.config.schema.run import RunConfig
from elm.config.shapes import Shape
from elm.config.validation import suggestion
from elm.config.values import without_empty_headings
from elm.config.yaml_file import SUFFIXES, read_document
from elm.errors import ConfigError

if TYPE_CHECKING:
    from hydra.core.override_parser.types import Override

MAX_PRESETS = 64


def preset_folders(beside: Path | None) -> list[Path]:
    bundled = Path(str(files("elm.conf")))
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
