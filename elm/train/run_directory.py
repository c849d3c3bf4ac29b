"""A run's `save_directory`: what it holds, and whether a config may resume it."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from elm.checkpoint.steps import saved_steps
from elm.errors import CheckpointError, ConfigError
from elm.files import lock_file, write_text
from elm.report.metrics import read_metrics

FORMAT_VERSION = 1
_RECORD = "run.json"
_OUTPUTS = ("config.yaml", "metrics.jsonl", "checkpoints", "model", "adapter", "samples.json", "report.html")


@dataclass(frozen=True)
class RunSettings:
    identity: dict[str, Any]
    """Every setting and fingerprint that decides the weights, by dotted key."""
    choices: dict[str, Any]
    """The values of the keys that may be `auto`, for a resumed run to reuse."""
    yaml: str


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.metrics = path / "metrics.jsonl"

    @classmethod
    def of_checkpoint(cls, checkpoint: str | Path) -> "RunDirectory":
        return cls(Path(checkpoint).parent.parent)

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(self.record.get("identity", {}).get("labels", ()))

    @property
    def record(self) -> dict[str, Any]:
        """The content of `run.json`. Empty if there is no run here, or it has saved nothing."""
        file = self.path / _RECORD
        if not file.is_file():
            return {}
        try:
            record = json.loads(file.read_bytes())
        except ValueError as error:
            raise CheckpointError(f"{file} is damaged: {error}.") from error
        if not isinstance(record, dict) or not record.keys() & {"format_version", "identity"}:
            raise self._foreign(_RECORD)
        if isinstance(version := record.get("format_version"), int) and version > FORMAT_VERSION:
            raise CheckpointError(f"{file} was written by a newer elm. Upgrade to resume it.")
        # Records of the first release have no checksum.
        checksum = record.pop("checksum", None)
        if version != FORMAT_VERSION or checksum not in (None, _checksum(record)):
            raise CheckpointError(f"{file} is damaged. If you edited it on purpose, remove its checksum.")
        return record if (self.path / "model").exists() or self.saved_step else {}

    @property
    def exported_step(self) -> int:
        return self.record.get("exported_step", 0)

    @property
    def saved_step(self) -> int:
        return max(saved_steps(self.checkpoints), default=0)

    @property
    def history(self) -> list[dict[str, Any]]:
        """What was logged up to the last checkpoint. That holds a copy, which users do not edit."""
        step = self.saved_step or self.exported_step
        copy = self.checkpoints / str(step) / self.metrics.name
        return read_metrics(copy if copy.exists() else self.metrics, step) if step else []

    @property
    def result_checksums(self) -> dict[str, str]:
        return self.record.get("results", {})

    @property
    def missing_results(self) -> list[Path]:
        """The exported folders that have gone."""
        has_adapter = self.record.get("identity", {}).get("trainer.lora")
        folders = [self.path / "model", *([self.path / "adapter"] if has_adapter else [])]
        return [folder for folder in folders if not any(folder.glob("*"))] if self.exported_step else []

    def is_finished(self, total_steps: int) -> bool:
        # Without a checkpoint nothing can be exported again, and what is left stays the result.
        exports_again = self.missing_results and self.saved_step
        return self.exported_step >= max(total_steps, self.saved_step) and not exports_again

    def check(self, identity: Mapping[str, Any]) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise self._refusal("is a file.")
        outputs = [name for name in _OUTPUTS if name != "report.html" or not (self.path / "sweep.json").exists()]
        if not (self.path / _RECORD).exists() and (found := [name for name in outputs if (self.path / name).exists()]):
            raise self._foreign(found[0])
        # Settings that were added to elm since the run began are absent from its record, and are not compared.
        stored = self.record.get("identity", {})
        changes = [
            _change(key, stored[key], value) for key, value in identity.items() if stored.get(key, value) != value
        ]
        if changes:
            raise self._refusal(f"holds a different run: {'; '.join(changes)}.")

    @contextmanager
    def claimed(self, identity: Mapping[str, Any]) -> Iterator[None]:
        """Keep other processes out. The lock ends with the process, however that ends."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("w")
        except OSError as error:
            raise self._refusal(f"cannot be written: {error.strerror}.") from error
        with lock:
            if not lock_file(lock, wait=False):
                raise self._refusal("is in use by a run that is still going.")
            self.check(identity)
            yield

    def begin(self, settings: RunSettings) -> None:
        self.update(identity=settings.identity, choices=settings.choices)
        write_text(self.path / "config.yaml", settings.yaml)

    def update(self, **facts: Any) -> None:
        record = {**self.record, **facts, "format_version": FORMAT_VERSION}
        write_text(self.path / _RECORD, json.dumps(record | {"checksum": _checksum(record)}, indent=2) + "\n")

    def _foreign(self, name: str) -> ConfigError:
        lost = "" if name == _RECORD else f" If a run did write it, its {_RECORD} has gone."
        return self._refusal(f"holds a {name} that no run of elm wrote, and training would overwrite it.{lost}")

    def _refusal(self, reason: str) -> ConfigError:
        return ConfigError(f"{self.path} {reason} Choose another folder.", "trainer.save_directory")


def _checksum(record: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()


def _change(key: str, before: Any, after: Any) -> str:
    if key.endswith(".fingerprint"):
        return f"the content of {key.removesuffix('.fingerprint')} has changed"
    return f"{key} was {json.dumps(before)} and is now {json.dumps(after)}"
