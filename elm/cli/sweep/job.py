"""One job of a sweep, as the launcher sees it: skipped if it is finished, else run in a process of its own."""

import glob
import hashlib
import math
import os
import pickle
import re
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from importlib.machinery import PathFinder
from pathlib import Path
from typing import IO, Any, ClassVar

from pydantic import BaseModel, TypeAdapter

from elm.config import dump_config
from elm.config.document import Document, walk
from elm.config.schema.base import PathRole
from elm.config.shapes import Shape
from elm.config.validation import validate
from elm.console import notice
from elm.errors import ElmError
from elm.files import lock_file, write_text
from elm.runs.folder import STOPPED, SWEEP_RECORDS


@dataclass(frozen=True)
class JobScore:
    metric: str
    value: float
    higher_is_better: bool = False
    model: str | None = None
    """The folder of the model that the job made, if it made one."""
    tiebreak: float = 0.0
    """Among equal values, the highest wins."""

    @property
    def cost(self) -> float:
        """What sweepers minimise."""
        return -self.value if self.higher_is_better else self.value


class Task(ABC):
    """An instance is pickled into each job's process, so its class must be importable."""

    schema: ClassVar[type[BaseModel]]

    @abstractmethod
    def compose(self, overrides: Sequence[str]) -> Document:
        """The settings of one job, not yet validated."""

    @abstractmethod
    def root(self, config: BaseModel) -> Path:
        """The folder that holds the folders of all jobs."""

    @abstractmethod
    def run(self, overrides: Sequence[str], folder: Path) -> JobScore:
        """Do one job, or finish it, with its results in `folder`."""

    def inputs(self, config: BaseModel) -> list[str]:
        """Files and flags that a job's result depends on, and that its settings do not name."""
        return []

    def for_winner(self, config: BaseModel) -> tuple[str, ...]:
        """Overrides with which the best job runs once more, for work that would be wasted on the others."""
        return ()


def fingerprint(config: BaseModel, inputs: Sequence[str] = ()) -> str:
    """Changes with the settings, and with the size or time of any local file or function that they name."""
    digest, shape, names = hashlib.sha256(dump_config(config).encode()), Shape.of(type(config)), [*inputs]
    for key, value in walk(config.model_dump(mode="json", by_alias=True)):
        if isinstance(value, str) and value.startswith("/") and shape.at(key).marked(PathRole.INPUT):
            names.append(value)
        elif isinstance(value, str) and shape.at(key).marked(PathRole.FUNCTION):
            names.append(_source_of(value.rpartition(":")[0]))
    for name in names:
        stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in _files(name)]
        digest.update(repr((name, stamps)).encode())
    return digest.hexdigest()


def _source_of(module: str) -> str:
    """The file of a function, or the folder of its package. Nothing is imported."""
    if module.endswith(".py"):
        return module
    spec = PathFinder.find_spec(module.partition(".")[0], [str(Path.cwd()), *sys.path])
    return next(iter(spec.submodule_search_locations or [spec.origin or module])) if spec else module


def _files(name: str) -> list[Path]:
    pattern = f"{glob.escape(name)}/**" if Path(name).is_dir() else glob.escape(name) if Path(name).exists() else name
    found = map(Path, glob.iglob(pattern, recursive=True))  # noqa: PTH207 (the pattern is absolute)
    return sorted(file for file in found if file.is_file() and file.suffix != ".pyc")


_LONGEST_NAME = 120


@dataclass(frozen=True)
class JobRecord:
    """How a job ended. It lies in the root's `.sweep` folder, since the job's own folder belongs to the task."""

    name: str
    overrides: tuple[str, ...]
    launch: str
    """Tells the jobs of this launch from those that earlier sweeps left in the same root."""
    fingerprint: str = ""
    score: JobScore | None = None
    error: str | None = None
    status: int = 1
    seconds: float = 0.0

    @classmethod
    def read(cls, path: Path) -> "JobRecord":
        try:
            return TypeAdapter(cls).validate_json(path.read_bytes())
        except ValueError as error:
            raise ElmError(f"{path} is damaged. Remove it, and its job runs again.") from error

    def path(self, root: Path) -> Path:
        return root / SWEEP_RECORDS / f"{self.name}.json"

    def write(self, root: Path) -> None:
        write_text(self.path(root), TypeAdapter(JobRecord).dump_json(self, indent=2).decode())


def job_name(overrides: list[str]) -> str:
    """Made of the swept values, so that a sweep with more values finds the jobs that it shares with an earlier one."""
    pairs = sorted(line.lstrip("+").partition("=")[::2] for line in overrides)
    name = "_".join(f"{key.rpartition('.')[2]}-{value}" for key, value in pairs) or "job"
    safe = re.sub(r"[^\w.+-]+", "-", name, flags=re.ASCII)[:_LONGEST_NAME]
    return name if safe == name else f"{safe.strip('-.')}-{hashlib.sha256(repr(pairs).encode()).hexdigest()[:8]}"


@dataclass(frozen=True)
class JobRunner:
    task: Task
    fixed: tuple[str, ...]
    root: Path
    launch: str
    shows_output: bool
    """Jobs that run side by side write to log files, where their progress bars cannot mix."""

    def __call__(self, overrides: list[str]) -> float:
        record = JobRecord(job_name(overrides), tuple(overrides), self.launch)
        with record.path(self.root).with_suffix(".lock").open("w") as lock:
            # A search may propose the same values twice at once.
            lock_file(lock, wait=True)
            record = self._run_unless_finished(record, lock)
            record.write(self.root)
        if record.score is None:
            notice(f"Job {record.name} failed. The sweep goes on.")
            return math.inf
        return record.score.cost

    def finish_winner(self, record: JobRecord) -> None:
        """The record stays the job's own, with the score and the fingerprint that it had."""
        overrides = [*self.fixed, *record.overrides]
        more = self.task.for_winner(validate(self.task.compose(overrides), self.task.schema))
        if not more or (record.score and Path(record.score.model or "").name == "model"):
            return
        with record.path(self.root).with_suffix(".lock").open("w") as lock:
            lock_file(lock, wait=True)
            notice(f"Job {record.name} is the best, so it runs again with {' '.join(more)}.")
            self._spawn((self.task, [*overrides, *more], self.root, record), record, lock)
            ended = JobRecord.read(record.path(self.root))
            if ended.error is None:
                record = replace(record, score=ended.score)
            else:
                notice(f"That failed, and the job's earlier result stays: {ended.error}")
            record.write(self.root)

    def _run_unless_finished(self, record: JobRecord, lock: IO[str]) -> JobRecord:
        overrides = [*self.fixed, *record.overrides]
        try:
            config = validate(self.task.compose(overrides), self.task.schema)
        except ElmError as error:
            return replace(record, error=str(error), status=2)
        record, path = (
            replace(record, fingerprint=fingerprint(config, self.task.inputs(config))),
            record.path(self.root),
        )
        earlier = JobRecord.read(path) if path.exists() else None
        if earlier and earlier.fingerprint == record.fingerprint and self._has_result(earlier):
            notice(f"Job {record.name} finished earlier, and is skipped.")
            return replace(earlier, launch=self.launch)
        unfinished = replace(record, error=STOPPED)
        unfinished.write(self.root)
        started = time.monotonic()
        status = self._spawn((self.task, overrides, self.root, record), record, lock)
        ended = JobRecord.read(path)
        if ended == unfinished:
            ending = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
            return replace(record, error=f"Its process {ending}.", seconds=time.monotonic() - started)
        return ended

    def _has_result(self, earlier: JobRecord) -> bool:
        return earlier.score is not None and Path(earlier.score.model or self.root / earlier.name).exists()

    def _spawn(self, message: Any, record: JobRecord, lock: IO[str]) -> int:
        log = record.path(self.root).with_suffix(".log")
        notice(f"Job {record.name} starts." + ("" if self.shows_output else f" Its output goes to {log}."))
        with ExitStack() as stack:
            output = sys.__stderr__ if self.shows_output else stack.enter_context(log.open("a"))
            # In a session of its own, Ctrl-C reaches it only once: as the end of its input.
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "elm.cli.sweep.worker"],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env={"WANDB_RUN_GROUP": self.root.name, **os.environ},
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )
            assert process.stdin
            stack.callback(process.kill)
            stack.callback(process.wait)
            with process.stdin:
                pickle.dump(message, process.stdin)
                process.stdin.flush()
                return process.wait()
