"""What a command provides in order to be swept."""

import glob
import hashlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from typing import ClassVar

from pydantic import BaseModel

from elm.config import dump_config
from elm.config.document import Document, walk
from elm.config.schema.base import PathRole
from elm.config.shapes import Shape


@dataclass(frozen=True)
class Score:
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
    def run(self, overrides: Sequence[str], folder: Path) -> Score:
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
