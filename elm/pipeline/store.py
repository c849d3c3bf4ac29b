"""A pipeline's folder: which results it holds, which of them are up to date, and moving the others aside."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, Self

from pydantic import BaseModel, ValidationError

from elm.config.pipeline import Pipeline, Stage
from elm.console import notice
from elm.errors import CheckpointError, ConfigError
from elm.evaluate.results import SAMPLES_FILE
from elm.files import checksum, lock_file, write_text
from elm.pipeline.contents import checksums_of, media_of
from elm.pipeline.settings import Settings, changes
from elm.provenance import EARLIER, PIPELINE_FILE, ROWS_FILE, RUN_FILE, STAGE_FILE
from elm.runs.folder import SWEEP_FILE, SWEEP_RECORDS, free_place

FORMAT_VERSION = 1
SETTINGS_FILE = "pipeline.yaml"
_STATE = ".pipeline"
_RESUMABLE = ("generate", "filter", "train")
_LINKED_BYTES = 1 << 20


class _Stored(BaseModel, ser_json_inf_nan="constants"):
    format_version: int = FORMAT_VERSION

    @classmethod
    def read(cls, file: Path) -> Self | None:
        try:
            stored = cls.model_validate_json(file.read_bytes()) if file.is_file() else None
        except ValidationError as error:
            raise CheckpointError(f"{file} is damaged. Move its folder away, and elm makes it again.") from error
        if stored and stored.format_version > FORMAT_VERSION:
            raise CheckpointError(f"{file} was written by a newer elm. Upgrade to use it.")
        return stored

    def write(self, file: Path) -> None:
        write_text(file, self.model_dump_json(indent=2) + "\n")


class StageRecord(_Stored):
    """What a stage's folder holds. It lies inside, so that it moves with the folder, and has no paths."""

    settings: Settings
    output: str | None = None
    """The result, relative to the folder. None until the stage has finished."""
    metrics: dict[str, int | float | None] = {}
    seconds: float = 0.0
    files: dict[str, str] | None = None
    """The checksums of the result's files."""

    def sealed(self, folder: Path) -> Self:
        return self.model_copy(update={"files": self._files(folder)})

    def changed_file(self, folder: Path) -> str | None:
        """Return a file of the result that has changed or gone. Files that the user has added do not count."""
        now = self._files(folder)
        return next((name for name, value in (self.files or {}).items() if now.get(name) != value), None)

    def _files(self, folder: Path) -> dict[str, str]:
        kind, output = self.settings["run"], str(self.output)
        parts = {"train": {output, "adapter"}, "eval": {output, SAMPLES_FILE}}.get(kind, {output})
        found = ((part, checksums_of(folder / part)) for part in sorted(parts))
        files = {Path(part, name).as_posix(): value for part, sums in found for name, value in sums.items()}
        # Rows name images and audio by absolute paths, which lead nowhere once the project has moved.
        media = media_of(str(folder / output)) if output == ROWS_FILE else []
        return files | ({"set of images and audio": checksum(len(media))} if media else {})


class PipelineRecord(_Stored):
    file: str | None = None
    """The pipeline's file, relative to its folder."""
    stages: list[str] = []
    commits: dict[str, str] = {}
    """The commit of each hub model, by `name@revision`, when the pipeline first used it."""


class Decision(NamedTuple):
    action: Literal["keep", "take", "resume", "run"]
    reason: str
    source: Path | None = None
    """The folder that holds the result, or the work to resume."""
    record: StageRecord | None = None

    @property
    def output(self) -> Path | None:
        """The result, if it exists already."""
        if self.action in ("keep", "take") and self.source and self.record and self.record.output:
            return self.source / self.record.output
        return None


@dataclass(frozen=True)
class Store:
    folder: Path
    root: Path
    """The folder of the sweep whose jobs share their stages, or else `folder`."""

    @property
    def record(self) -> PipelineRecord:
        return PipelineRecord.read(self.folder / _STATE / "record.json") or PipelineRecord()

    @property
    def commits(self) -> dict[str, str]:
        """The commits that this pipeline has used, or else the other jobs of its sweep."""
        records = (Store(folder, folder).record for folder in reversed(self._pipelines()))
        return {name: commit for record in records for name, commit in record.commits.items()}

    def _pipelines(self) -> list[Path]:
        jobs = [self.root / file.stem for file in sorted((self.root / SWEEP_RECORDS).glob("*.json"))]
        return list(dict.fromkeys([self.folder, self.root, *jobs]))

    def save(self, record: PipelineRecord) -> None:
        record.write(self.folder / _STATE / "record.json")

    def check(self, pipeline: Pipeline) -> None:
        """Refuse a folder with files that the pipeline would overwrite or move, and that no pipeline wrote."""
        if self.folder.exists() and not self.folder.is_dir():
            raise self.error("is a file.")
        written, stages = [PIPELINE_FILE], [stage for stage in pipeline.stages if stage.folder != self.folder]
        if not pipeline.is_of_actions:
            if (self.folder / RUN_FILE).exists():
                raise self.error("holds a run of `elm train`.")
            written += [SETTINGS_FILE, *([] if (self.folder / SWEEP_FILE).exists() else ["report.html"])]
        foreign = [] if self.record.stages else [name for name in written if (self.folder / name).exists()]
        foreign += [stage.name for stage in stages if _content(stage.folder) and not _record_in(stage.folder)]
        if foreign:
            raise self.error(f"holds a {foreign[0]} that no pipeline wrote, and elm would overwrite it.")

    def error(self, reason: str, remedy: str = "Choose") -> ConfigError:
        return ConfigError(f"{self.folder} {reason} {remedy} another folder.", "trainer.save_directory")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other pipelines out. The lock ends with the process, however that ends."""
        with _lock(self.folder, "pipeline", wait=False) as is_held:
            if not is_held:
                raise self.error("is in use by a pipeline that is still running or serving.", "Stop it, or choose")
            yield

    @contextmanager
    def sharing(self, settings: Settings) -> Iterator[None]:
        """Wait while another job of the sweep runs the same stage."""
        with _lock(self.root, checksum(settings) if self.root != self.folder else "stage", wait=True):
            yield

    def decide(self, stage: Stage, settings: Settings) -> Decision:
        own = _record_in(stage.folder)
        if own is None:
            reason = "it has not run yet"
        elif own.settings != settings:
            reason = changes(stage, own.settings, settings)
        elif own.output is None:
            reason = "it did not finish"
        elif changed := own.changed_file(stage.folder):
            reason = f"its {changed} has changed" if (stage.folder / changed).exists() else f"its {changed} has gone"
        else:
            return Decision("keep", "it is up to date", stage.folder, own)
        if stage.folder == self.folder:  # The trainer decides whether it resumes, extends or refuses.
            return Decision("resume", reason, stage.folder)
        unfinished = None
        for other in self._results(stage):
            if (record := _record_in(other)) is None or record.settings != settings:
                continue
            if record.output and not record.changed_file(other):
                return Decision("take", f"{other} has its result", other, record)
            is_own = other == stage.folder or other.parent == self.folder / EARLIER
            unfinished = unfinished or (other if is_own and _can_resume(stage, other, record) else None)
        if unfinished:
            return Decision("resume", reason if unfinished == stage.folder else f"{unfinished} began it", unfinished)
        return Decision("run", reason)

    def _results(self, stage: Stage) -> Iterator[Path]:
        yield stage.folder
        for pipeline in self._pipelines():
            for pattern in (f"{EARLIER}/*/{STAGE_FILE}", f"[!.]*/{STAGE_FILE}"):
                yield from (file.parent for file in sorted(pipeline.glob(pattern)))

    def prepare(self, stage: Stage, settings: Settings, decision: Decision) -> None:
        """Give the stage its folder: with a result or work from elsewhere, or else empty."""
        source = decision.source
        if source != stage.folder:
            self._move_aside(stage)
        if source not in (None, stage.folder):
            assert source is not None
            if source.parent != self.folder / EARLIER:
                draft = self.folder / _STATE / "draft"
                shutil.rmtree(draft, ignore_errors=True)
                source = shutil.copytree(source, draft, copy_function=_link_or_copy)
            source.rename(stage.folder)
        if decision.output is None:
            StageRecord(settings=settings).write(stage.folder / STAGE_FILE)

    def _move_aside(self, stage: Stage) -> None:
        if _content(stage.folder):
            moved = stage.folder.rename(free_place(self.folder, stage.name))
            notice(f"The earlier result of {stage.name} is kept in {moved}.")
        elif stage.folder.is_dir():
            shutil.rmtree(stage.folder)


def _record_in(folder: Path) -> StageRecord | None:
    return StageRecord.read(folder / STAGE_FILE)


def _content(folder: Path) -> bool:
    if not folder.is_dir():
        return os.path.lexists(folder)
    return any(STAGE_FILE not in path.name for path in folder.iterdir())


def _can_resume(stage: Stage, folder: Path, record: StageRecord) -> bool:
    if record.output is not None:  # A run exports a deleted model again from its last checkpoint.
        return stage.kind == "train" and not (folder / record.output).exists() and any(folder.glob("checkpoints/*"))
    # Rows have their final name just before the record has their figures.
    return stage.kind in _RESUMABLE and not (folder / ROWS_FILE).exists()


def _link_or_copy(source: str, target: str) -> None:
    """Weights and rows are never changed in place, so jobs can share them on disk."""
    if Path(source).stat().st_size > _LINKED_BYTES and Path(source).name != "metrics.jsonl":
        try:
            return os.link(source, target)
        except OSError:  # Some mounts have no hard links.
            pass
    shutil.copy2(source, target)


@contextmanager
def _lock(folder: Path, name: str, *, wait: bool) -> Iterator[bool]:
    try:
        (folder / _STATE).mkdir(parents=True, exist_ok=True)
        lock = (folder / _STATE / f"{name}.lock").open("w")
    except OSError as error:
        raise ConfigError(f"{folder} cannot be written: {error.strerror}.", "trainer.save_directory") from error
    with lock:
        yield lock_file(lock, wait=wait)
