"""One job of a sweep. It is skipped if it finished earlier, and otherwise runs in a process of its own."""

import math
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, ClassVar, Generic, TypeVar, cast

from pydantic import BaseModel, TypeAdapter

from elm.config import dump_config
from elm.config.document import Document, walk
from elm.config.schema.base import PathRole
from elm.config.shapes import Shape
from elm.config.validation import validate
from elm.console import notice
from elm.errors import ElmError, GateError, TrainingError
from elm.files import checksum, lock_file, write_text
from elm.pipeline.contents import code_of, files_of
from elm.process import own_process
from elm.runs.folder import STOPPED, SWEEP_RECORDS

_LONGEST_NAME = 120
Config = TypeVar("Config")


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
        """The value that sweepers minimise."""
        return -self.value if self.higher_is_better else self.value


class Pruned(ElmError):
    """A job was stopped, since it did worse than the others."""


class SweptCommand(ABC, Generic[Config]):
    """A command that `-m` can run. An instance is pickled for each job, so its class must be importable."""

    schema: ClassVar[type[BaseModel]]
    checks_results: ClassVar[bool] = False
    """Whether `run` itself finds out what is up to date, so that a finished job is started too."""

    @abstractmethod
    def compose(self, overrides: Sequence[str]) -> Document:
        """Return one job's settings, not yet validated."""

    def load(self, overrides: Sequence[str]) -> Config:
        return cast(Config, validate(self.compose(overrides), self.schema))

    def fingerprint(self, config: Config) -> str:
        return fingerprint(cast(BaseModel, config), self.inputs(config))

    @abstractmethod
    def root(self, config: Config) -> Path:
        """Return the folder that holds all jobs' folders."""

    @abstractmethod
    def run(self, overrides: Sequence[str], folder: Path) -> JobScore:
        """Run or resume one job, with its results in `folder`."""

    def inputs(self, config: Config) -> list[str]:
        """Return the files and flags that a job's result depends on, but that its settings do not name."""
        return []

    def for_winner(self, config: Config) -> tuple[str, ...]:
        """Return overrides with which the best job runs again, for work that would be wasted on the others."""
        return ()


def fingerprint(config: BaseModel, inputs: Sequence[str] = ()) -> str:
    """Checksum of the settings, the size and time of each local file that they name, and the user's code."""
    text, shape, names = dump_config(config), Shape.of(type(config)), [*inputs]
    for key, value in walk(config.model_dump(mode="json", by_alias=True)):
        if isinstance(value, str) and value.startswith("/") and shape.at(key).marked(PathRole.INPUT):
            names.append(value)
        elif isinstance(value, str) and shape.at(key).marked(PathRole.FUNCTION):
            text += code_of(value)
    for name in names:
        stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files_of(name)]
        text += repr((name, stamps))
    return checksum(text)


@dataclass(frozen=True)
class JobRecord:
    """How a job ended. It lies in the root's `.sweep` folder, since the job's own folder belongs to the command."""

    name: str
    overrides: tuple[str, ...]
    launch: str
    """Distinguishes this launch's jobs from those that earlier sweeps left in the same root."""
    fingerprint: str = ""
    score: JobScore | None = None
    error: str | None = None
    status: int = 1
    seconds: float = 0.0

    @property
    def is_pruned(self) -> bool:
        return self.status == 0 and self.score is None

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
    """Name a job by its swept values, so that a wider sweep finds the jobs that it shares with an earlier one."""
    pairs = sorted(line.lstrip("+").partition("=")[::2] for line in overrides)
    name = "_".join(f"{key.rpartition('.')[2]}-{value}" for key, value in pairs) or "job"
    safe = re.sub(r"[^\w.+-]+", "-", name, flags=re.ASCII)[:_LONGEST_NAME]
    return name if safe == name else f"{safe.strip('-.')}-{checksum(repr(pairs))[:8]}"


@dataclass(frozen=True)
class JobRunner:
    command: SweptCommand
    fixed: tuple[str, ...]
    root: Path
    launch: str
    shows_output: bool
    """False for parallel jobs, which write to log files so that their progress bars do not mix."""

    def __call__(self, overrides: list[str]) -> float:
        record = JobRecord(job_name(overrides), tuple(overrides), self.launch)
        with record.path(self.root).with_suffix(".lock").open("w") as lock:
            lock_file(lock, wait=True)  # A search may propose the same values twice at once.
            record = self._run_unless_finished(record, lock)
            record.write(self.root)
        if record.score is None:
            notice(f"Job {record.name} {'was pruned' if record.is_pruned else 'failed'}. The sweep goes on.")
            return math.inf
        return record.score.cost

    def finish_winner(self, record: JobRecord) -> None:
        """Run the best job again with `SweptCommand.for_winner`'s overrides. Its record keeps its fingerprint."""
        overrides = [*self.fixed, *record.overrides]
        more = self.command.for_winner(self.command.load(overrides))
        if not more or (record.score and Path(record.score.model or "").name == "model"):
            return
        with record.path(self.root).with_suffix(".lock").open("w") as lock:
            lock_file(lock, wait=True)
            notice(f"Job {record.name} is the best, so it runs again with {' '.join(more)}.")
            self._spawn((self.command, [*overrides, *more], self.root, record), record, lock)
            ended = JobRecord.read(record.path(self.root))
            if ended.error is None:
                record = replace(record, score=ended.score)
            else:
                notice(f"That failed, and the job's earlier result stays: {ended.error}")
            record.write(self.root)

    def _run_unless_finished(self, record: JobRecord, lock: IO[str]) -> JobRecord:
        overrides = [*self.fixed, *record.overrides]
        try:
            config = self.command.load(overrides)
        except ElmError as error:
            return replace(record, error=str(error), status=2)
        record = replace(record, fingerprint=self.command.fingerprint(config))
        path = record.path(self.root)
        earlier = JobRecord.read(path) if path.exists() else None
        if earlier and earlier.fingerprint == record.fingerprint and self._has_result(earlier):
            notice(f"Job {record.name} finished earlier, and is skipped.")
            return replace(earlier, launch=self.launch)
        unfinished = replace(record, error=STOPPED)
        unfinished.write(self.root)
        started = time.monotonic()
        status = self._spawn((self.command, overrides, self.root, record), record, lock)
        ended = JobRecord.read(path)
        if ended == unfinished:
            ending = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
            return replace(record, error=f"Its process {ending}.", seconds=time.monotonic() - started)
        # A pipeline that found all of its stages up to date has not become faster.
        is_same = earlier and (earlier.fingerprint, earlier.score) == (ended.fingerprint, ended.score)
        return replace(ended, seconds=max(earlier.seconds, ended.seconds)) if earlier and is_same else ended

    def _has_result(self, earlier: JobRecord) -> bool:
        if earlier.is_pruned or self.command.checks_results:
            return earlier.is_pruned
        return earlier.score is not None and Path(earlier.score.model or self.root / earlier.name).exists()

    def _spawn(self, message: object, record: JobRecord, lock: IO[str]) -> int:
        log = record.path(self.root).with_suffix(".log")
        notice(f"Job {record.name} starts." + ("" if self.shows_output else f" Its output goes to {log}."))
        with ExitStack() as stack:
            output = sys.__stderr__ if self.shows_output else stack.enter_context(log.open("a"))
            # Jobs side by side may share a card, and the first would take nearly all of it.
            sharing = {} if self.shows_output else {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
            # In a new session, Ctrl-C reaches the job only once, when its stdin closes.
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", "from elm.cli.sweep.job import job_main; job_main()"],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env={"WANDB_RUN_GROUP": self.root.name, **sharing, **os.environ},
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


def _stop_when_input_ends() -> None:
    """The pipe closes when the sweep is interrupted or dies."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


def job_main() -> None:
    """Run one job in this process, so that JAX's devices, caches and memory start fresh and end with it."""
    own_process()
    # The sweep that started this process wrote the pickle.
    command, overrides, root, record = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_stop_when_input_ends, daemon=True).start()
    started = time.monotonic()
    try:
        score = command.run(overrides, root / record.name)
        if not math.isfinite(score.value):
            raise TrainingError(f"Its {score.metric} is {score.value}.")
        record = replace(record, score=score, status=0)
    except ElmError as error:
        notice(str(error))
        status = 0 if isinstance(error, Pruned) else 3 if isinstance(error, GateError) else 2
        record = replace(record, error=str(error), status=status)
    except KeyboardInterrupt:
        record = replace(record, error=STOPPED)
    except Exception as error:
        traceback.print_exc()
        record = replace(record, error=f"{type(error).__name__}: {error}")
    replace(record, seconds=time.monotonic() - started).write(root)
