"""The schema as documents: JSON Schema for editors, and the reference page."""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from elm.config.compose import preset_folders
from elm.config.document import Key, dotted
from elm.config.schema.stages import PipelineConfig, StageConfig
from elm.config.shapes import Shape
from elm.config.yaml_file import inline

_HEADING = """# Config reference

`elm schema --markdown` writes this page from the schema. [config.md](config.md) says how a config is put together."""


def json_schema() -> dict[str, Any]:
    schema = PipelineConfig.model_json_schema()
    # A pipeline's stage may name the model, and holds only the keys that differ from those at the top.
    for section in (schema, schema["$defs"]["ModelConfig"]):
        del section["required"]
    schema["properties"] |= {
        "defaults": {"type": "array", "description": "Presets and other files to lay under this one."},
        "hydra": {"type": "object", "description": "The sweeper and launcher of `-m`."},
    }
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": "elm config"}


def markdown_reference() -> str:
    root = Shape.of(PipelineConfig)
    described: dict[type, Key] = {}
    parts = [_HEADING]
    # Keys are described where they first appear, and those of a source belong under `data`.
    for name in dict.fromkeys(("model", "data", *root.fields)):
        parts.append(f"## {name}")
        info, shape = root.fields[name], root.at((name,))
        if info.description:
            parts.append(_one_line(info.description))
        if info.default is None:
            parts.append("It is off until one of its keys is set.")
        parts += _tables(shape, (name,), described) or [f"It takes {shape.describe()}."]
    return "\n\n".join([*parts, "## Presets", _table(("Preset", "Meaning"), _preset_rows())])


def _tables(shape: Shape, key: Key, described: dict[type, Key]) -> list[str]:
    """Return a table for each section that may appear at `key` or in a list there, and for their subsections."""
    parts = []
    for form in {form.kind: form for form in (*shape.forms, *shape.at(("0",)).forms) if form.fields}.values():
        if form.kind in described:
            parts += [f"It has the keys of `{dotted(described[form.kind])}`."] if len(key) == 1 else []
            continue
        described[form.kind] = key
        section, fields = Shape((form,)), form.fields
        if len(key) > 1:
            parts.append(f"### {dotted(key)}")
        if form.kind is StageConfig:
            parts.append("Each stage has the sections above, and these.")
            fields = {name: info for name, info in fields.items() if name not in PipelineConfig.model_fields}
        elif base := next((base for base in form.kind.__mro__[1:] if base in described), None):
            parts.append(f"It has the keys of `{dotted(described[base])}`, and these.")
            fields = {name: info for name, info in fields.items() if name not in base.model_fields}
        rows = (_row(name, info, section.at((name,))) for name, info in fields.items())
        parts.append(_table(("Key", "Takes", "Default", "Meaning"), rows))
        for name in fields:
            parts += _tables(section.at((name,)), (*key, name), described)
    return parts


def _row(name: str, info: FieldInfo, shape: Shape) -> tuple[str, ...]:
    default = info.get_default(call_default_factory=True)
    default = sorted(default) if isinstance(default, frozenset) else default
    shown = "required" if info.is_required() else "" if isinstance(default, BaseModel) else f"`{inline(default)}`"
    return f"`{name}`", shape.describe(), shown, _one_line(info.description or "")


def _preset_rows() -> Iterator[tuple[str, ...]]:
    for path in sorted(preset_folders(None)[0].glob("*/*.yaml")):
        comment = path.read_text(encoding="utf-8").splitlines()[0]
        yield f"`{path.parent.name}={path.stem}`", comment.removeprefix("# ")


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _table(heading: tuple[str, ...], rows: Iterator[tuple[str, ...]]) -> str:
    lines = [heading, ("---",) * len(heading), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)
