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
from elm.config.document import COMMAND_LINE, Document, Key, KeyLocation, map_leaves, merged, nested, walk
from elm.config.interpolation import escape, interpolate
from elm.config.schema.base import PathRole
from elm.config.schema.eval import METRICS
from elm.config.schema.model import RUNTIME_KEYS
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
_MISSPELLED = re.compile(r"\$?\{?stages?[.:]([\w-]+)\}?|\$\{([\w-]+)\}")
_FRACTION = re.compile(r"[\d.e-]+")
_ROW_KEYS = (("data",), ("generate", "input"), ("filter", "input"), ("quantization", "calibration"))
_RESULTS = {"generate": "rows", "filter": "rows", "train": "a model", "merge": "a model", "export": "a model"}
_OBJECTIVE = ("trainer", "reference_model", "reward_model")
_STAGE_SECTIONS = {section for sections in SECTIONS.values() for section in sections}


class Reference(NamedTuple):
    key: Key
    stage: str
    inside: str
    """What follows `${stage:NAME}/`, or nothing."""

    @property
    def wants_adapter(self) -> bool:
        return self.key[-1] == "adapter" or self.key[:2] == ("inference", "adapters")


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
    document = deepcopy(source)
    _check_spelling(document)
    document = _interpolated(document)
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
    read: list[Stage] = []
    for name, kind in kinds.items():
        read.append(_stage(document, name, stages[name], kind, read).in_folder(folder / name))
    for stage in read:
        _check_references(stage, kinds, read)
        document.errors += stage.document.errors + _schema_errors(stage)
    document.raise_errors()
    used = {section for kind in kinds.values() for section in SECTIONS[kind]} | {"trainer"}
    for section in sorted(document.tree.keys() & _STAGE_SECTIONS - used):
        notice_once(f"{document.origin((section,))}: {section} has no effect, since no stage reads it.")
    file = str(source.folder / Path(source.origin(()).source).name) if source.folder else None
    return Pipeline(defaults, tuple(read), file)


def _check_spelling(file: Document) -> None:
    """Name the right form of a reference, where another would be read as a key, a file or a hub id."""
    stages, shape = file.tree["stages"], Shape.of(PipelineConfig)
    names = stages.keys() if isinstance(stages, dict) else set()
    for key, text in walk(file.tree):
        if not isinstance(text, str):
            continue
        is_input, found = shape.at(key).marked(PathRole.INPUT), _MISSPELLED.fullmatch(text)
        if _REFERENCE.match(text):
            if "name_or_path" in shape.at(key).fields and not is_input:
                file.add_error(key, f'is a section. Write {key[-1]}: {{name_or_path: "{text}"}}.')
        elif is_input and found and (found[1] in names or found[2] in names - shape.fields.keys()):
            file.add_error(key, f"is {text}. For a stage's result, write ${{stage:{found[1] or found[2]}}}.")
    if misplaced := names & file.tree.keys() - shape.fields.keys() - {"hydra"}:
        file.add_error((min(misplaced),), f"is not a setting. Did you mean stages.{min(misplaced)}?")
    file.raise_errors()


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
        hint = suggestion(kind, SECTIONS)
        if kind in Shape.of(RunConfig).at(("trainer", "trainer_type")).words:
            hint = f" For {kind}, write train, and set trainer.trainer_type."
        elif document.origin(key) == COMMAND_LINE and (others := [other for other in stages if other != name]):
            hint = hint or f" The file's stages are {', '.join(others)}."
        document.add_error((*key, "run"), f"must be one of {', '.join(SECTIONS)}.{hint}")
    elif kind == "serve" and name != list(stages)[-1]:
        document.add_error(key, "serves until it is stopped, so it must be the last stage.")
    return kind


def _defaults(document: Document) -> RunConfig:
    """Validate the folder and the sweep's settings. The other sections are validated within the stages."""
    trainer, sweep = document.tree.get("trainer"), document.tree.pop("sweep", None)
    folder = {"save_directory": trainer.pop("save_directory")} if isinstance(trainer, dict) else trainer
    tree = {"model": {"name_or_path": "pipeline"}, "trainer": folder, "sweep": sweep}
    return validate(replace(document, tree=tree), RunConfig)


def _stage(file: Document, name: str, given: dict[str, Any], kind: str, earlier: list[Stage]) -> Stage:
    under = ("stages", name)
    own_origins = {key: file.origin((*under, *key)) for key, _ in walk(given)}
    own = _with_presets(Document(given, own_origins, folder=file.folder))
    unused = _STAGE_SECTIONS - {*SECTIONS[kind]}
    inherited = deepcopy({section: value for section, value in file.tree.items() if section not in unused})
    found = _MARKED.fullmatch(str(_at(own.tree, "model", "name_or_path")))
    maker = next((other for other in earlier if found and other.name == found[1]), None)
    _drop_other_models(inherited, own.tree, maker)
    _drop_other_rows(inherited, own.tree, kind)
    present = {key for key, _ in walk(inherited)}
    origins = {key: origin for key, origin in file.origins.items() if key in present} | {(): file.origin(under)}
    document = Document(inherited, origins, folder=file.folder)
    if maker and kind == "eval":
        _inherit_objective(document, own.tree, maker)
    document.merge(own)
    document.written_as |= {key: (*under, *key) for key in own.origins}
    _check_sections(document, own.tree, kind)
    return Stage(name, kind, Path(), document, tuple(_references(document)))


def _at(tree: object, *key: str) -> Any:
    """Return a value of a tree that is not validated yet, or None."""
    return dict(walk(tree)).get(key)


def _check_sections(document: Document, own: dict[str, Any], kind: str) -> None:
    """Refuse what the stage would not read, and say where a setting without its section belongs."""
    shape = Shape.of(StageConfig)
    for name in own.keys() - {"run", *SECTIONS[kind]}:
        # The section that makes the kind what it is comes first.
        sections = ["trainer" if kind == "train" else kind, *SECTIONS[kind]]
        if name in (*shape.fields, "stages"):
            document.add_error((name,), f"has no use in a stage that runs {kind}. Remove it.")
        elif places := [section for section in sections if name in shape.at((section,)).fields]:
            document.add_error((name,), f"is not a setting. Did you mean {places[0]}.{name}?")
        else:
            continue
        del document.tree[name]
    if kind in ("generate", "filter") and isinstance(own.get("data"), dict):
        for name in own["data"].keys() & shape.at(("data",)).fields.keys() - {"columns"}:
            document.add_error(("data", name), f"has no use in a stage that runs {kind}, which reads {kind}.input.")
    if _at(own, "trainer", "save_directory"):
        message = "is the stage's name inside the pipeline's folder. Set it at the top of the file."
        document.add_error("trainer.save_directory", message)


def _with_presets(own: Document) -> Document:
    """A stage may have `defaults`, and may name a preset in place of a section, as in `quantization: nf4`."""
    named = [group for group, value in own.tree.items() if isinstance(value, str) and presets(group, own.folder)]
    if named and isinstance(entries := own.tree.setdefault("defaults", []), list):
        for group in named:
            own.origins["defaults", str(len(entries))] = own.origin((group,))
            entries.append({group: own.tree.pop(group)})
    return compose(own, [])


def _drop_other_models(inherited: dict[str, Any], own: dict[str, Any], maker: Stage | None) -> None:
    """Leave out the defaults that describe another model. `maker` is the stage whose result is the model."""
    for section in own:
        default, name = inherited.get(section), _at(own, section, "name_or_path")
        if name and isinstance(default, dict) and name != default.get("name_or_path", name):
            inherited[section] = {key: value for key, value in default.items() if key not in NAMING_KEYS}
    if maker is None or maker.kind not in ("train", "export"):
        return
    # The result has its tokens, template and overrides already, but no folder stores the template's variables.
    made = maker.document.tree
    inherited["model"] = {"chat_template_kwargs": _at(made, "model", "chat_template_kwargs") or {}}
    is_rounded = made.get("quantization") and _at(made, "quantization", "dtype") != "none"
    is_gguf = _at(made, "export", "gguf_type") or _at(made, "export", "format") == "gguf"
    if maker.kind == "export" and (is_rounded or is_gguf) and isinstance(inherited.get("quantization"), dict):
        kept = {key: value for key, value in inherited.pop("quantization").items() if key in RUNTIME_KEYS}
        inherited |= {"quantization": kept} if kept else {}


def _drop_other_rows(inherited: dict[str, Any], own: dict[str, Any], kind: str) -> None:
    if not isinstance(data := inherited.get("data"), dict):
        return
    for key in ("train", "eval"):
        if _MARKED.match(str(_at(own, "data", key, "path"))):  # Another source's `split` is not for a stage's rows.
            data.pop(key, None)
    if kind in ("generate", "filter"):
        inherited["data"] = {key: value for key, value in data.items() if key == "columns"}
    elif kind == "eval" and not _FRACTION.fullmatch(str(_at(own, "data", "eval") or data.get("eval"))):
        data.pop("train", None)


def _inherit_objective(document: Document, own: dict[str, Any], maker: Stage) -> None:
    """Score the result of an objective such as DPO with the settings of its training, as `elm eval RUN` does."""
    trained = maker.document
    objective = str(_at(trained.tree, "trainer", "trainer_type")).lower()
    if maker.kind == "train" and objective in METRICS and _at(own, "trainer", "trainer_type") in (None, objective):
        document.tree |= deepcopy({name: trained.tree[name] for name in _OBJECTIVE if name in trained.tree})
        document.origins |= {key: origin for key, origin in trained.origins.items() if key and key[0] in _OBJECTIVE}
        document.written_as |= {key: full for key, full in trained.written_as.items() if key and key[0] in _OBJECTIVE}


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
