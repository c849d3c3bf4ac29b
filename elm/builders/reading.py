"""A run of elm 0.1 resumes only if its data are still read as they were then."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from elm.builders.migration import VERSION, VERSION_KEY, version_of
from elm.data import Batches
from elm.data.notes import SINCE_VERSION_3
from elm.errors import ConfigError, DataError
from elm.train.run_directory import RunDirectory

_SPELLED = "data.train.spelled"


def reading_identity(directory: RunDirectory, train: Batches, steps: int) -> dict[str, Any]:
    """What the run's identity holds of how its data are read. It refuses to train further on another reading."""
    version = version_of(directory)
    causes = {cause: place for stats in reversed(train.source_stats) for cause, place in stats.first_rows.items()}
    causes = {cause: place for cause, place in causes.items() if version < (3 if cause in SINCE_VERSION_3 else 2)}
    if not causes:
        return {VERSION_KEY: max(version, 2), _SPELLED: train.rewrites}
    # The fingerprint covers the choice of examples, so it changes where a row now gives none.
    has_same_examples = directory.record["identity"].get("data.train.fingerprint") == train.fingerprint
    if not has_same_examples or steps > max(directory.saved_step, directory.exported_step):
        changes = "; ".join(f"{cause} (first at {place})" for cause, place in causes.items())
        raise ConfigError(
            f"{directory.path} holds a run of elm 0.1, and its data are now read differently: {changes}. "
            f"Choose another folder to train anew.{_how_to_export(directory)}",
            "trainer.save_directory",
        )
    return {key: value for key, value in directory.record["identity"].items() if key in (VERSION_KEY, _SPELLED)}


def spelled_by(directory: RunDirectory) -> list[str]:
    """What the run rewrote for its chat template. elm 0.1 did not record it."""
    return directory.record.get("identity", {}).get(_SPELLED, [])


@contextmanager
def explaining_refusals(directory: RunDirectory) -> Iterator[None]:
    """elm 0.1 trained on some rows that are now refused."""
    try:
        yield
    except DataError as error:
        if version_of(directory) == VERSION:
            raise
        cause = f"{directory.path} holds a run of elm 0.1, which read its data less strictly."
        raise DataError(f"{error} {cause}{_how_to_export(directory)}") from error


def _how_to_export(directory: RunDirectory) -> str:
    if not (step := directory.saved_step):
        return ""
    return f" `elm export {directory.checkpoints / str(step)} --out FOLDER` writes what it has learned."
