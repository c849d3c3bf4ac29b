"""A run's `save_directory`: what it holds, and whether a config may resume it."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from elm.config import TrainerConfig
from elm.config.runs import SWEEP_FILE
from elm.console import notice
from elm.errors import CheckpointError, ConfigError
from elm.files import changed_files, lock_file, write_text
from elm.outputs import keep_copy
from elm.provenance import RUN_FILE
from elm.report.metrics import read_metrics
from elm.runs.steps import saved_steps

FORMAT_VERSION = 1
_OUTPUTS = ("config.yaml", "metrics.jsonl", "checkpoints", "model", "adapter", "samples.json", "report.html")


@dataclass(frozen=True)
class RunSettings:
    identity: dict[str, Any]
    """Every setting and fingerprint that decides the weights, by dotted key."""
    choices: dict[str, Any]
    """The values of the keys that may be `auto`, for a resumed run to reuse."""
    yaml: str
    commits: dict[str, Any]
    """Where each hub model's revision pointed when the run began."""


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
        file = self.path / RUN_FILE
        if not file.is_file():
            return {}
        try:
            record = json.loads(file.read_bytes())
        except ValueError as error:
            raise CheckpointError(f"{file} is damaged: {error}.") from error
        if not isinstance(record, dict) or not record.keys() & {"format_version", "identity"}:
            raise self._foreign(RUN_FILE)
        if isinstance(version := record.get("format_version"), int) and version > FORMAT_VERSION:
            raise CheckpointError(f"{file} was written by a newer elm. Upgrade to resume it.")
        # Records of the first release have no checksum.
        checksum = record.pop("checksum", None)
        if version != FORMAT_VERSION or checksum not in (None, _checksum(record)):
            raise CheckpointError(f"{file} is damaged. If you edited it on purpose, remove its checksum.")
        return record if self.saved_step or any((self.path / name).exists() for name in ("model", "adapter")) else {}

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

    def writes_model(self, config: TrainerConfig) -> bool:
        """Whether the run has a `model/`. Once it has, that must not fall behind its adapter."""
        return config.lora is None or config.save_merged or any((self.path / "model").glob("*.safetensors"))

    def missing_results(self, config: TrainerConfig) -> list[Path]:
        """The exported folders whose weights have gone, or were not asked for until now."""
        names = [*(["model"] if self.writes_model(config) else []), *(["adapter"] if config.lora else [])]
        weights = [self.path / name for name in self.result_checksums if name.endswith(".safetensors")]
        gone = {file.relative_to(self.path).parts[0] for file in weights if not file.exists()}
        lacking = (name for name in names if name in gone or not any((self.path / name).glob("*.safetensors")))
        return [self.path / name for name in lacking] if self.exported_step else []

    def is_finished(self, config: TrainerConfig, total_steps: int) -> bool:
        # Without a checkpoint nothing can be exported again, and what is left stays the result.
        exports_again = self.missing_results(config) and self.saved_step
        return self.exported_step >= max(total_steps, self.saved_step) and not exports_again

    def check(self, identity: Mapping[str, Any]) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise self._refusal("is a file.")
        outputs = [name for name in _OUTPUTS if name != "report.html" or not (self.path / SWEEP_FILE).exists()]
        if not (self.path / RUN_FILE).exists() and (found := [name for name in outputs if (self.path / name).exists()]):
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
        """A run rewrites its own files, so a copy is kept of those that the user has edited."""
        results, config = self.result_checksums, self.path / "config.yaml"
        own = {name: checksum for name, checksum in results.items() if "/" not in name}
        for file in filter(Path.exists, changed_files(self.path, own)):
            notice(f"{file} was edited, and the run writes it anew. Yours is kept as {keep_copy(file).name}.")
        kept = {name: checksum for name, checksum in results.items() if name not in own}
        kept[config.name] = hashlib.sha256(settings.yaml.encode()).hexdigest()
        self.update(identity=settings.identity, choices=settings.choices, commits=settings.commits, results=kept)
        write_text(config, settings.yaml)

    def update(self, **facts: Any) -> None:
        record = {**self.record, **facts, "format_version": FORMAT_VERSION}
        write_text(self.path / RUN_FILE, json.dumps(record | {"checksum": _checksum(record)}, indent=2) + "\n")

    def _foreign(self, name: str) -> ConfigError:
        lost = "" if name == RUN_FILE else f" If a run did write it, its {RUN_FILE} has gone."
        return self._refusal(f"holds a {name} that no run of elm wrote, and training would overwrite it.{lost}")

    def _refusal(self, reason: str) -> ConfigError:
        return ConfigError(f"{self.path} {reason} Choose another folder.", "trainer.save_directory")


def _checksum(record: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()


def _change(key: str, before: Any, after: Any) -> str:
    if key.endswith(".fingerprint"):
        return f"the content of {key.removesuffix('.fingerprint')} has changed"
    return f"{key} was {json.dumps(before)} and is now {json.dumps(after)}"
