"""Reading a pipeline: each stage's sections merged over the file's, and the references between stages."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, NamedTuple

from elm.config.compose import compose, presets
from elm.config.document import Document, Key, KeyLocation, map_leaves, merged, nested, walk
from elm.config.interpolation import escape, interpolate
from elm.config.schema.base import PathRole
from elm.config.schema.run import RunConfig
from elm.config.schema.stages import SECTIONS, PipelineConfig, StageConfig
from elm.config.shapes import Shape
from elm.config.validation import suggestion, validate
from elm.console import notice_once
from elm.errors import ConfigError
from elm.provenance import EARLIER

MAX_STAGES = 100
NAMING_KEYS = ("name_or_path", "adapter", "checkpoint", "revision", "from_scratch")
"""The keys of a model section that say which weights it means."""

_NAME = re.compile(r"[^\W_][\w-]{0,63}")
_REFERENCE = re.compile(r"(?<!\\)\$\{\s*stage\s*:\s*([^{}]*?)\s*\}")
# A reference takes this form while the other interpolations are resolved. No YAML file can hold the character.
_MARKED = re.compile("\x01([^\x01]*)\x01(/.*)?", re.DOTALL)
_ROW_KEYS = (("data",), ("generate", "input"), ("filter", "input"), ("quantization", "calibration"))
_RESULTS = {"generate": "rows", "filter": "rows", "train": "a model", "merge": "a model", "export": "a model"}
_STAGE_SECTIONS = {section for sections in SECTIONS.values() for section in sections}


class Reference(NamedTuple):
    key: Key
    stage: str
    inside: str
    """What follows `${stage:NAME}/`, or nothing."""

    @property
    def wants_adapter(self) -> bool:
        return self.key[1:] == ("adapter",) or self.key[:2] == ("inference", "adapters")


@dataclass(frozen=True)
class Stage:
    name: str
    kind: str
    folder: Path
    document: Document
    """The merged sections, in which only references to stages are unresolved."""
    references: tuple[Reference, ...]
    scores_file: str | None = None
    """The `output_path` of an action."""

    @property
    def inputs(self) -> list[str]:
        return list(dict.fromkeys(reference.stage for reference in self.references))

    @property
    def names_model(self) -> bool:
        return any(("model", key) in self.document.written_as for key in NAMING_KEYS)

    def in_folder(self, folder: Path) -> "Stage":
        tree = merged(self.document.tree, nested(("trainer", "save_directory"), escape(str(folder))))
        return replace(self, folder=folder, document=replace(self.document, tree=tree))

    def config(self, place: Callable[[Reference], object] = lambda reference: reference.stage) -> StageConfig:
        """Validate the stage, with what `place` gives for each reference."""
        values = {reference.key: escape(str(place(reference))) for reference in self.references}
        return validate(replace(self.document, tree=map_leaves(values.get, self.document.tree), errors=[]), StageConfig)


@dataclass(frozen=True)
class Pipeline:
    defaults: RunConfig
    """The top-level sections that are the whole pipeline's."""
    stages: tuple[Stage, ...]
    file: str | None = None
    is_of_actions: bool = False

    @property
    def folder(self) -> Path:
        return Path(self.defaults.trainer.save_directory)

    def in_folder(self, folder: Path) -> "Pipeline":
        defaults = self.defaults.replace_in("trainer", save_directory=str(folder))
        return replace(self, defaults=defaults, stages=tuple(s.in_folder(folder / s.name) for s in self.stages))


def ancestors(stage: Stage, stages: Sequence[Stage]) -> list[str]:
    """Return the names of the stages that it depends on, directly or not, in their order."""
    needed = set(stage.inputs)
    for other in reversed(stages):
        needed |= {*other.inputs} if other.name in needed else set()
    return [other.name for other in stages if other.name in needed]


def has_stages(document: Document) -> bool:
    return "stages" in document.tree


def read_pipeline(source: Document) -> Pipeline:
    """Check every stage's keys and references, and raise one error that lists all mistakes."""
    document = _interpolated(deepcopy(source))
    stages = document.tree.pop("stages")
    if not isinstance(stages, dict) or not 0 < len(stages) <= MAX_STAGES:
        document.add_error("stages", f"takes a mapping from names to stages, with 1 to {MAX_STAGES} of them.")
    if document.tree.pop("actions", None):
        document.add_error("actions", "cannot stand beside stages. Write each action as a stage.")
    document.raise_errors()
    kinds = {name: _kind(document, name, stages) for name in stages}
    document.raise_errors()
    defaults = _defaults(document)
    folder = Path(defaults.trainer.save_directory)
    read = [_stage(document, name, stages[name], kinds, folder) for name in stages]
    for stage in read:
        _check_references(stage, kinds, read)
        document.errors += stage.document.errors + _schema_errors(stage)
    document.raise_errors()
    used = {section for kind in kinds.values() for section in SECTIONS[kind]} | {"trainer"}
    for section in sorted(document.tree.keys() & _STAGE_SECTIONS - used):
        notice_once(f"{document.origin((section,))}: {section} has no effect, since no stage reads it.")
    file = str(source.folder / Path(source.origin(()).source).name) if source.folder else None
    return Pipeline(defaults, tuple(read), file)


def _interpolated(document: Document) -> Document:
    """Resolve `${...}` against the whole file, so that `${model.name_or_path}` is the model at its top."""

    def texts(change: Callable[[str], str]) -> None:
        document.tree = map_leaves(
            lambda _, leaf: type(leaf)(change(leaf)) if isinstance(leaf, str) else leaf, document.tree
        )

    document.tree.pop("hydra", None)
    texts(lambda text: _REFERENCE.sub("\x01\\1\x01", text))
    interpolate(document, Shape.of(PipelineConfig, StageConfig))
    texts(escape)
    return document


def _kind(document: Document, name: str, stages: Mapping[str, Any]) -> str:
    key, given = ("stages", name), stages[name]
    if not _NAME.fullmatch(name) or name.lower() == EARLIER or [*map(str.lower, stages)].count(name.lower()) > 1:
        rule = f"letters, digits, `_` and `-`, differ from the others in more than case, and not be `{EARLIER}`"
        document.add_error(key, f"names the stage's folder, so it must have up to 64 {rule}.")
    kind = str(given.get("run")).lower() if isinstance(given, dict) else ""
    if kind not in SECTIONS:
        document.add_error((*key, "run"), f"must be one of {', '.join(SECTIONS)}.{suggestion(kind, SECTIONS)}")
    elif kind == "serve" and name != list(stages)[-1]:
        document.add_error(key, "serves until it is stopped, so it must be the last stage.")
    return kind


def _defaults(document: Document) -> RunConfig:
    """Validate the folder and the sweep's settings. The other sections are validated within the stages."""
    trainer, sweep = document.tree.get("trainer"), document.tree.pop("sweep", None)
    folder = {"save_directory": trainer.pop("save_directory")} if isinstance(trainer, dict) else trainer
    tree = {"model": {"name_or_path": "pipeline"}, "trainer": folder, "sweep": sweep}
    return validate(replace(document, tree=tree), RunConfig)


def _stage(file: Document, name: str, given: dict[str, Any], kinds: Mapping[str, str], folder: Path) -> Stage:
    kind, under = kinds[name], ("stages", name)
    own = _with_presets(Document(given, _origins_under(file, under), folder=file.folder))
    unused = _STAGE_SECTIONS - {*SECTIONS[kind]}
    inherited = deepcopy({section: value for section, value in file.tree.items() if section not in unused})
    _drop_replaced(inherited, own.tree, kind, kinds)
    present = {key for key, _ in walk(inherited)}
    origins = {key: origin for key, origin in file.origins.items() if key in present} | {(): file.origin(under)}
    document = Document(inherited, origins, folder=file.folder)
    document.merge(own)
    document.written_as = {key: (*under, *key) for key in own.origins}
    for section in own.tree.keys() & (unused | {"sweep", "actions", "stages"}):
        document.add_error((section,), f"has no use in a stage that runs {kind}. Remove it.")
        del document.tree[section]
    if ("trainer", "save_directory") in own.origins:
        message = "is the stage's name inside the pipeline's folder. Set it at the top of the file."
        document.add_error("trainer.save_directory", message)
    return Stage(name, kind, folder, document, tuple(_references(document))).in_folder(folder / name)


def _origins_under(file: Document, under: Key) -> dict[Key, KeyLocation]:
    return {key[len(under) :]: origin for key, origin in file.origins.items() if key[: len(under)] == under}


def _with_presets(own: Document) -> Document:
    """A stage may have `defaults`, and may name a preset in place of a section, as in `quantization: nf4`."""
    named = [group for group, value in own.tree.items() if isinstance(value, str) and presets(group, own.folder)]
    if named and isinstance(entries := own.tree.setdefault("defaults", []), list):
        for group in named:
            own.origins["defaults", str(len(entries))] = own.origin((group,))
            entries.append({group: own.tree.pop(group)})
    return compose(own, [])


def _drop_replaced(inherited: dict[str, Any], own: dict[str, Any], kind: str, kinds: Mapping[str, str]) -> None:
    """Leave out the defaults that describe another model, or rows that the stage does not read."""
    for section, given in own.items():
        default = inherited.get(section)
        name = given.get("name_or_path") if isinstance(given, dict) else None
        if name and isinstance(default, dict) and name != default.get("name_or_path", name):
            found = _MARKED.fullmatch(str(name))
            # The result of training or of an export has the defaults' tokens, template and overrides already.
            has_them = section == "model" and found and kinds.get(found[1]) in ("train", "export")
            for key in default.keys() - {"chat_template_kwargs"} if has_them else NAMING_KEYS:
                default.pop(key, None)
    if isinstance(data := inherited.get("data"), dict) and kind != "train":
        held_out = (own["data"] if isinstance(own.get("data"), dict) else {}).get("eval", data.get("eval"))
        if kind != "eval":
            data.pop("eval", None)
        if kind != "eval" or not re.fullmatch(r"[\d.e-]+", str(held_out)):
            data.pop("train", None)


def _references(document: Document) -> Iterator[Reference]:
    shape = Shape.of(StageConfig)
    for key, text in walk(document.tree):
        if not isinstance(text, str) or "\x01" not in text:
            continue
        found, target = _MARKED.fullmatch(text), shape.at(key)
        if found and (key[0] == "merge" or target.marked(PathRole.INPUT) or not target.forms):
            yield Reference(key, found[1], (found[2] or "").strip("/"))
        else:
            document.add_error(
                key, "cannot take `${stage:NAME}` there. It stands alone, in place of a file or a model."
            )


def _check_references(stage: Stage, kinds: Mapping[str, str], stages: list[Stage]) -> None:
    names = list(kinds)
    for key, name, inside in stage.references:
        wanted = "rows" if any(key[: len(start)] == start for start in _ROW_KEYS) else "a model"
        if name not in kinds:
            problem = "which does not exist." + (suggestion(name, names) or f" The stages are {', '.join(names)}.")
        elif names.index(name) >= names.index(stage.name):
            problem = _cycle(stages, stage.name) or f"which comes later. Move it above {stage.name}."
        elif (result := _RESULTS.get(kinds[name], "neither rows nor a model")) != wanted and not inside:
            problem = f"which runs {kinds[name]} and gives {result}. This key takes {wanted}."
        else:
            continue
        stage.document.add_error(key, f"names the stage {name}, {problem}")


def _cycle(stages: list[Stage], name: str) -> str | None:
    try:
        TopologicalSorter({stage.name: stage.inputs for stage in stages}).prepare()
    except CycleError as error:
        if name in error.args[1]:
            return f"but that makes a cycle: {' needs '.join(reversed(error.args[1]))}."
    return None


def _schema_errors(stage: Stage) -> list[tuple[KeyLocation, str]]:
    tree = map_leaves(lambda _, leaf: "stage" if "\x01" in str(leaf) else leaf, stage.document.tree)
    document = replace(stage.document, tree=tree, errors=[])
    with suppress(ConfigError):
        validate(document, StageConfig)
    return document.errors
