"""Converting the configs of Axolotl, LLaMA-Factory and TRL into elm's. Nothing here touches a device or the network."""

import textwrap
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from elm.config.document import Key, merged, nested
from elm.config.other_tools import AXOLOTL, LLAMA_FACTORY, LLAMA_FACTORY_V1, TRL, tool_of
from elm.config.schema.run import RunConfig
from elm.config.shapes import Shape
from elm.config.validation import validate
from elm.config.yaml_file import inline, read_text
from elm.convert import axolotl, llama_factory, llama_factory_v1, trl
from elm.convert.conversion import Conversion, Fate, read_valid, shown
from elm.errors import ConfigError

_BULLETS = textwrap.TextWrapper(118, "#   - ", "#     ", break_long_words=False, break_on_hyphens=False)

__all__ = ["Conversion", "Fate", "as_yaml", "convert", "unsupported_lines"]

_TOOLS = {AXOLOTL: axolotl, LLAMA_FACTORY: llama_factory, LLAMA_FACTORY_V1: llama_factory_v1, TRL: trl}
"""Each tool's module has `TABLES` and `translate`."""


def unsupported_lines(run: Conversion, accepted: Collection[str] = ()) -> list[str]:
    """Describe the unsupported keys that are not `accepted`. Values are never shown, since one may be a secret."""
    found = sorted((run.document.origin(key), key, why) for key, why in run.with_fate(Fate.UNSUPPORTED).items())
    return [f"{origin}: {shown(key)} is unsupported. {why}" for origin, key, why in found if shown(key) not in accepted]


def as_yaml(run: Conversion) -> str:
    return "\n".join([*_heading(run), *_lines(run, (), as_tree(run), "")]) + "\n"


def as_tree(run: Conversion) -> dict[str, Any]:
    """Return the settings as a tree. Lists of sections are still mappings keyed by index."""
    tree: dict[str, Any] = {}
    for key, setting in run.settings.items():
        tree = merged(tree, nested(key, setting.value))
    return tree


def _heading(run: Conversion) -> Iterator[str]:
    idle: dict[str, list[str]] = {}
    for key, reason in run.with_fate(Fate.NO_EFFECT).items():
        idle.setdefault(reason, []).append(shown(key))
    cited = {key for setting in run.settings.values() for key in setting.keys}
    implied = [shown(key) for key in run.with_fate(Fate.TRANSLATED) if key not in cited]
    parts = {
        "UNSUPPORTED, so the run may differ from the original": unsupported_lines(run),
        "Other differences": run.differences,
        "No effect in elm": [f"{', '.join(names)}: {reason}" for reason, names in idle.items()],
        "Translated, with nothing to write": [", ".join(implied)] if implied else [],
    }
    yield f"# Converted from a config of {run.tool}. Each comment names the keys that a setting comes from."
    for title, lines in parts.items():
        if lines:
            yield f"#\n# {title}:"
        for line in lines:
            printable = "".join(character if character.isprintable() else "?" for character in line)
            yield from _BULLETS.wrap(printable)


def _lines(run: Conversion, key: Key, section: dict[str, Any], indent: str) -> Iterator[str]:
    order = {name: index for index, name in enumerate(Shape.of(RunConfig).at(key).fields)}
    for name in sorted(section, key=lambda name: order.get(name, len(order))):
        inner, value = (*key, name), section[name]
        if not key:
            yield ""
        if inner in run.settings or not any(other[: len(inner)] == inner for other in run.settings):
            yield f"{indent}{inline(name)}: {inline(value)}{_comment(run, inner)}"
        elif name.isdecimal():
            first, *rest = _lines(run, inner, value, f"{indent}  ")
            yield from [f"{indent}- {first.lstrip()}", *rest]
        else:
            yield f"{indent}{name}:"
            yield from _lines(run, inner, value, f"{indent}  ")


def _comment(run: Conversion, key: Key) -> str:
    if key not in run.settings:
        return ""
    return f"  # {', '.join(map(shown, run.settings[key].keys)) or f'as in {run.tool}'}"


def convert(path: Path, devices: int | None = None, trainer_type: str | None = None) -> Conversion:
    """Convert another tool's file into a valid config. `devices` is the number that the original ran on."""
    document = read_valid(path)
    if (tool := tool_of(document.tree)) is None:
        raise ConfigError(
            f"{path} is not a training config of Axolotl, LLaMA-Factory or TRL, which have base_model or "
            "model_name_or_path at their top level."
        )
    run = Conversion(tool, document, _TOOLS[tool].TABLES)
    if tool == TRL:
        trl.translate(run, devices, trainer_type)
    elif trainer_type:
        raise ConfigError(f"--trainer-type is for TRL's files. {path} is {tool}'s, and decides its own.")
    else:
        _TOOLS[tool].translate(run, devices)
    if run.setting("model.name_or_path") is None:
        run.refuse("base_model" if tool == AXOLOTL else "model_name_or_path", "is not set. Add it to the file.")
    run.finish()
    _check(run, path)
    return run


def _check(run: Conversion, path: Path) -> None:
    """Validate the exact text that will be written. Errors get the line numbers of the original."""
    written = read_text(as_yaml(run), path.with_suffix(".yaml"))
    written.origins = {key: run.document.origin(value.keys[0]) for key, value in run.settings.items() if value.keys}
    written.origins[()] = run.document.origin(())
    try:
        validate(written, RunConfig)
    except ConfigError as error:
        raise ConfigError(f"{path} would give settings that elm refuses:\n{error}") from error
