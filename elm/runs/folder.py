"""A run's `save_directory`: how to recognise one, what it holds, and its record in `run.json`."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from elm.config.schema.model import ModelConfig
from elm.config.schema.trainer import TrainerConfig
from elm.console import notice
from elm.errors import CheckpointError, ConfigError
from elm.files import changed_files, checksum, checksums, expand_home, lock_file, write_text
from elm.hub import Repository
from elm.outputs import keep_copy
from elm.provenance import EARLIER, PIPELINE_FILE, RUN_FILE, STAGE_FILE, record_of
from elm.runs.steps import saved_steps

SWEEP_FILE = "sweep.json"
SWEEP_RECORDS = ".sweep"
SWEEP_RUNNING = f"{SWEEP_RECORDS}/running"
"""This file is there from a sweep's start until it has ranked its jobs."""
STOPPED = "It was stopped. The same command resumes it."
"""The error of a sweep's job or a pipeline's stage that has not ended."""
ADAPTER_FILE = "adapter_config.json"
RESULT_FOLDERS = ("model", "adapter")
_FILES = ("config.yaml", "metrics.jsonl", "samples.json", "report.html")
FORMAT_VERSION = 1
RUN_OUTPUTS = (*_FILES, "checkpoints", *RESULT_FOLDERS)


@dataclass(frozen=True)
class RunSettings:
    identity: dict[str, Any]
    """Every setting and fingerprint that decides the weights, by dotted key."""
    choices: dict[str, Any]
    """The values of the keys that may be `auto`, for a resumed run to reuse."""
    yaml: str
    commits: dict[str, dict[str, Any]]
    """Where each hub model's revision pointed when the run began."""


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.metrics = path / "metrics.jsonl"

    @property
    def identity(self) -> dict[str, Any]:
        return self.record.get("identity", {})

    @property
    def record(self) -> dict[str, Any]:
        """The content of `run.json`. Empty if there is no run here, or it has saved nothing."""
        if not (file := self.path / RUN_FILE).is_file():
            return {}
        record = self._unchecked_record()
        if not record.keys() & {"format_version", "identity"}:
            raise self._foreign(RUN_FILE)
        if isinstance(version := record.get("format_version"), int) and version > FORMAT_VERSION:
            raise CheckpointError(f"{file} was written by a newer elm. Upgrade to resume it.")
        # Records of the first release have no checksum.
        stored = record.pop("checksum", None)
        if version != FORMAT_VERSION or stored not in (None, checksum(record)):
            raise CheckpointError(f"{file} is damaged. If you edited it on purpose, remove its checksum.")
        return record if self.saved_step or any((self.path / name).exists() for name in RESULT_FOLDERS) else {}

    def _unchecked_record(self) -> dict[str, Any]:
        try:
            record = json.loads((self.path / RUN_FILE).read_bytes())
        except ValueError as error:
            raise CheckpointError(f"{self.path / RUN_FILE} is damaged: {error}.") from error
        if not isinstance(record, dict):
            raise self._foreign(RUN_FILE)
        return record

    @property
    def exported_step(self) -> int:
        return self.record.get("exported_step", 0)

    @property
    def saved_step(self) -> int:
        return max(saved_steps(self.checkpoints), default=0)

    @property
    def history(self) -> list[dict[str, Any]]:
        """The metrics up to the last checkpoint. They come from its copy, which users do not edit."""
        from elm.report import read_metrics

        step = self.saved_step or self.exported_step
        copy = self.checkpoints / str(step) / self.metrics.name
        return read_metrics(copy if copy.exists() else self.metrics, step) if step else []

    @property
    def result_checksums(self) -> dict[str, str]:
        return self.record.get("results", {})

    @property
    def result(self) -> Path:
        """The finished run's `model/`, or its `adapter/` if it has no other."""
        # Only resuming needs the record's version and checksum to be right.
        record, saved = self._unchecked_record(), self.saved_step
        if record.get("exported_step", 0) < max(saved, 1) or record.get("is_extending"):
            latest = f"name {self.checkpoints / str(saved)} for its weights so far" if saved else "wait for it"
            raise ConfigError(
                f"The run in {self.path} has not finished. Resume it with `elm train`, {latest}, "
                "or add --base (in Python, base=True) for the model that it began with."
            )
        for folder, file in ((self.path / "model", "config.json"), (self.path / "adapter", ADAPTER_FILE)):
            if (folder / file).is_file():
                return folder
        raise CheckpointError(
            f"{self.path / 'model'} has gone. `elm train {self.path}` writes it again from the last checkpoint."
        )

    def finish(self, step: int, best_step: int | None) -> None:
        """Record the checksums of the files that the run wrote, but of none that the user has put beside them."""
        results = checksums(self.path, _FILES)
        for name in RESULT_FOLDERS:
            if (self.path / name).is_dir() and (record := record_of(Repository(str(self.path / name)))):
                results |= {f"{name}/{file}": value for file, value in record.files.items()}
        self.update(exported_step=step, best_step=best_step, is_extending=False, results=results)

    def check_results(self) -> None:
        """Refuse changed weights. Users edit the other files on purpose, so a change to those is only logged."""
        for file in changed_files(self.path, self.result_checksums):
            change = f"{file} {'has changed' if file.exists() else 'has gone'} since the run wrote it."
            if file.suffix == ".safetensors":
                raise CheckpointError(f"{change} If it is damaged, remove it, and the run exports it again.")
            notice(change)

    def writes_model(self, config: TrainerConfig) -> bool:
        """Whether the run writes `model/`. An existing one is always updated, so that it matches the adapter."""
        return config.lora is None or config.save_merged or any((self.path / "model").glob("*.safetensors"))

    def missing_results(self, config: TrainerConfig) -> list[Path]:
        """Return the result folders whose weights are missing, or were not asked for until now."""
        names = [*(["model"] if self.writes_model(config) else []), *(["adapter"] if config.lora else [])]
        weights = [self.path / name for name in self.result_checksums if name.endswith(".safetensors")]
        gone = {file.relative_to(self.path).parts[0] for file in weights if not file.exists()}
        lacking = (name for name in names if name in gone or not any((self.path / name).glob("*.safetensors")))
        return [self.path / name for name in lacking] if self.exported_step else []

    def is_finished(self, config: TrainerConfig, total_steps: int) -> bool:
        # Without a checkpoint nothing can be exported again, and what is left stays the result.
        exports_again = self.missing_results(config) and self.saved_step
        return self.exported_step >= max(total_steps, self.saved_step) and not exports_again

    def check(self) -> None:
        """Refuse a folder whose files a run would overwrite."""
        if self.path.exists() and not self.path.is_dir():
            raise self.error("is a file.")
        outputs = [name for name in RUN_OUTPUTS if name != "report.html" or not (self.path / SWEEP_FILE).exists()]
        if not (self.path / RUN_FILE).exists() and (found := [name for name in outputs if (self.path / name).exists()]):
            raise self._foreign(found[0])

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other processes out. The lock ends with the process, however that ends."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("w")
        except OSError as error:
            raise self.error(f"cannot be written: {error.strerror}.") from error
        with lock:
            if not lock_file(lock, wait=False):
                raise self.error("is in use by a run that is still going.")
            yield

    def move_aside(self) -> None:
        """Move the run's files to a subfolder, so that another can begin. The user's other files stay."""
        if not (self.path / RUN_FILE).is_file():
            return
        with self.claimed():
            (aside := free_place(self.path, "run")).mkdir()
            # The record goes last, so that what an interruption leaves is still known to be a run's.
            for name in (*RUN_OUTPUTS, "profile", "tensorboard", "wandb", STAGE_FILE, RUN_FILE):
                if (self.path / name).exists():
                    (self.path / name).rename(aside / name)
        notice(f"The earlier run is kept in {aside}.")

    def begin(self, settings: RunSettings) -> None:
        """Record the settings. A run rewrites its files, so first keep a copy of those that the user has edited."""
        results, config = self.result_checksums, self.path / "config.yaml"
        rewritten = {name: value for name, value in results.items() if "/" not in name}
        for file in filter(Path.exists, changed_files(self.path, rewritten)):
            notice(f"{file} was edited, and the run writes it anew. Yours is kept as {keep_copy(file).name}.")
        kept = {name: value for name, value in results.items() if name not in rewritten}
        kept[config.name] = checksum(settings.yaml)
        self.update(identity=settings.identity, choices=settings.choices, commits=settings.commits, results=kept)
        write_text(config, settings.yaml)

    def update(self, **facts: object) -> None:
        record = {**self.record, **facts, "format_version": FORMAT_VERSION}
        write_text(self.path / RUN_FILE, json.dumps(record | {"checksum": checksum(record)}, indent=2) + "\n")

    def _foreign(self, name: str) -> ConfigError:
        lost = "" if name == RUN_FILE else f" If a run did write it, its {RUN_FILE} has gone."
        return self.error(f"holds a {name} that no run of elm wrote, and training would overwrite it.{lost}")

    def error(self, reason: str, *, restarts: bool = False) -> ConfigError:
        remedy = "Choose another folder" + (", or move that run aside with `elm train --restart`" if restarts else "")
        return ConfigError(f"{self.path} {reason} {remedy}.", "trainer.save_directory")


def free_place(folder: Path, name: str) -> Path:
    """Return a new name under which `folder` can keep an earlier result."""
    (folder / EARLIER).mkdir(exist_ok=True)
    places = (folder / EARLIER / f"{name}-{number}" for number in count(1))
    return next(place for place in places if not os.path.lexists(place))


def is_checkpoint(name: str | os.PathLike[str]) -> bool:
    """Whether it has the form RUN/checkpoints/STEP. One that its run does not hold is an error."""
    path = absolute_path(name)
    if path.parent.name != "checkpoints" or not path.name.isdecimal() or not (path.parents[1] / RUN_FILE).is_file():
        return False
    if not path.is_dir():
        steps = ", ".join(map(str, saved_steps(path.parent)))
        raise CheckpointError(f"{name} does not exist. The run's checkpoints: {steps or 'none'}.")
    return True


def run_in(name: str | os.PathLike[str]) -> Path | None:
    """Return the folder itself if it holds a run, or its best job if it holds a sweep of runs."""
    folder = _chosen_in(name)
    return folder if folder and (folder / RUN_FILE).is_file() else None


def result_in(name: str | os.PathLike[str]) -> Path | None:
    """Return the model that the folder of a run, a pipeline or a sweep stands for, or None for another path."""
    if (folder := _chosen_in(name)) is None:
        return None
    if (folder / RUN_FILE).is_file():
        return RunDirectory(folder).result
    stages = Repository(str(folder)).read_json(PIPELINE_FILE)
    if open_stages := [
        stage for stage in stages if stage["status"] in ("failed", "skipped") and stage["run"] != "serve"
    ]:
        first = open_stages[0]
        raise ConfigError(
            f"The pipeline in {folder} has no result, since its stage {first['name']} has "
            f"{'not finished' if first.get('error') in (None, STOPPED) else 'failed'}. "
            "Finish it with `elm run`, name a stage's folder, or add --base for the model that it began with."
        )
    return last_model(stages, folder)


def last_model(stages: list[dict[str, Any]], folder: Path) -> Path | None:
    """Return the last model in a pipeline's `pipeline.json`. The pipeline may have moved to `folder` since."""
    made = [stage for stage in stages if stage["run"] in ("train", "merge", "export") and stage["output"]]
    if not (made := [stage for stage in made if not stage["output"].endswith("/adapter.gguf")]):
        return None
    name, output = made[-1]["name"], Path(made[-1]["output"])
    return folder / name / (output.name if made[-1]["run"] == "train" or output.suffix == ".gguf" else "")


def _chosen_in(name: str | os.PathLike[str]) -> Path | None:
    folder = absolute_path(name)
    # `os.path` does not raise on text that is too long for a name. A model's folder may have any file of the user's.
    if not os.path.isdir(folder) or (folder / "config.json").exists():  # noqa: PTH112
        return None
    if (folder / RUN_FILE).is_file() or _is_pipeline(folder):
        return folder
    if not (folder / SWEEP_RECORDS).is_dir():
        return None
    jobs = sweep_jobs(folder)
    if (folder / SWEEP_RUNNING).exists() or any(job["error"] == STOPPED for job in jobs):
        raise ConfigError(
            f"The sweep in {folder} has not finished. Run it again to finish it, name one of its jobs, "
            "or add --base for the model that it began with."
        )
    if not jobs or not jobs[0]["model"] or len({job["metric"] for job in jobs if job["model"]}) > 1:
        raise ConfigError(f"The sweep in {folder} has no best model. Name one of its jobs, or add --base.")
    return _chosen_in(folder / jobs[0]["folder"])


def _is_pipeline(folder: Path) -> bool:
    """A pipeline and its sweep may share a folder, which then means the one that ran last."""
    own, swept = folder / PIPELINE_FILE, folder / SWEEP_FILE
    return own.is_file() and not (swept.is_file() and swept.stat().st_mtime_ns > own.stat().st_mtime_ns)


def run_of(name: str | None) -> Path | None:
    """Return the run whose `model/`, `adapter/` or checkpoint this is."""
    if name is None or not os.path.isdir(name):  # noqa: PTH112
        return None
    if is_checkpoint(path := absolute_path(name)):
        return path.parents[1]
    path = path.resolve()
    return path.parent if path.name in RESULT_FOLDERS and (path.parent / RUN_FILE).is_file() else None


def run_of_model(model: ModelConfig) -> Path | None:
    """Return the run that made the weights which the section loads last."""
    return run_of(model.checkpoint or model.adapter or model.name_or_path)


def absolute_path(name: str | os.PathLike[str]) -> Path:
    return Path(os.path.abspath(expand_home(name)))  # noqa: PTH100


def sweep_jobs(folder: Path) -> list[dict[str, Any]]:
    """Return the ranked jobs of the sweep in `folder`, or nothing if it has not ranked any."""
    return Repository(str(folder)).read_json(SWEEP_FILE) if (folder / SWEEP_FILE).is_file() else []
