"""What a command provides in order to be swept."""

import glob
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Protocol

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

    @property
    def cost(self) -> float:
        """What sweepers minimise."""
        return -self.value if self.higher_is_better else self.value


class Task(Protocol):
    """An instance is pickled into each job's process, so its class must be importable."""

    schema: ClassVar[type[BaseModel]]

    def compose(self, overrides: Sequence[str]) -> Document:
        """The settings of one job, not yet validated."""

    def root(self, config: BaseModel) -> Path:
        """The folder that holds the folders of all jobs."""

    def run(self, overrides: Sequence[str], folder: Path) -> Score:
        """Do one job, or finish it, with its results in `folder`."""


def fingerprint(config: BaseModel) -> str:
    """Changes with the settings, and with the size or time of any local file that they name."""
    digest, shape = hashlib.sha256(dump_config(config).encode()), Shape.of(type(config))
    for key, value in walk(config.model_dump(mode="json", by_alias=True)):
        if isinstance(value, str) and value.startswith("/") and shape.at(key).marked(PathRole.INPUT):
            for path in _files(value):
                digest.update(repr((str(path), path.stat().st_size, path.stat().st_mtime_ns)).encode())
    return digest.hexdigest()


def _files(name: str) -> list[Path]:
    path = Path(name)
    matches = map(Path, glob.iglob(name, recursive=True))  # noqa: PTH207 (the pattern is absolute)
    found = path.iterdir() if path.is_dir() else [path] if path.exists() else matches
    return sorted(file for file in found if file.is_file())
