"""A run's `save_directory`: what it holds, and whether a config may go on with it."""

import fcntl
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from elm.errors import CheckpointError, ConfigError
from elm.files import write_text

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

    @property
    def record(self) -> dict[str, Any]:
        """What is known of the run that is here. One that saved nothing is no run."""
        file = self.path / _RECORD
        if not file.is_file():
            return {}
        try:
            record = json.loads(file.read_bytes())
        except ValueError as error:
            raise CheckpointError(f"{file} is damaged: {error}.") from error
        if not isinstance(record, dict) or "format_version" not in record:
            raise self._foreign(_RECORD)
        if record["format_version"] > FORMAT_VERSION:
            raise CheckpointError(f"{self.path} was written by a newer elm. Upgrade to resume it.")
        return record if (self.path / "model").exists() or self.saved_step else {}

    @property
    def exported_step(self) -> int:
        return self.record.get("exported_step", 0)

    @property
    def saved_step(self) -> int:
        return max((int(step.name) for step in self.checkpoints.glob("*") if step.name.isdigit()), default=0)

    def is_finished(self, total_steps: int) -> bool:
        return self.exported_step >= max(total_steps, self.saved_step)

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
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise self._refusal("is in use by a run that is still going.") from None
            self.check(identity)
            yield

    def begin(self, settings: RunSettings) -> None:
        self.update(identity=settings.identity, choices=settings.choices)
        write_text(self.path / "config.yaml", settings.yaml)

    def update(self, **facts: Any) -> None:
        record = {**self.record, **facts, "format_version": FORMAT_VERSION}
        write_text(self.path / _RECORD, json.dumps(record, indent=2) + "\n")

    def _foreign(self, name: str) -> ConfigError:
        return self._refusal(f"holds a {name} that no run of elm wrote, and training would overwrite it.")

    def _refusal(self, reason: str) -> ConfigError:
        return ConfigError(f"{self.path} {reason} Choose another folder.", "trainer.save_directory")


def _change(key: str, before: Any, after: Any) -> str:
    if key.endswith(".fingerprint"):
        return f"the content of {key.removesuffix('.fingerprint')} has changed"
    return f"{key} was {json.dumps(before)} and is now {json.dumps(after)}"
