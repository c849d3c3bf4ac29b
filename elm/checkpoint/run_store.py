"""A run's Orbax checkpoints. They are written in the background, and appear whole or not at all."""

import errno
import logging
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import jax

from elm.checkpoint.restack import RunLayers, as_stored, restack, stacks_of, version_1_stacks
from elm.errors import CheckpointError
from elm.process import owns_process, without_basic_config

with without_basic_config():  # Orbax logs through absl as it is imported.
    import orbax.checkpoint as ocp

FORMAT_VERSION = 2


class RunStore:
    def __init__(self, folder: Path, keep: int | None) -> None:
        self._folder = folder
        options = ocp.CheckpointManagerOptions(max_to_keep=keep, cleanup_tmp_directories=True)
        with self._named_faults():
            self._manager = ocp.CheckpointManager(folder.resolve(), options=options)

    def latest_step(self) -> int | None:
        return self._manager.latest_step()

    def save(self, step: int, state: Any, runs: RunLayers) -> None:
        """The step is also the data position, and with the seed it is the random state."""
        items = ocp.args.Composite(
            state=ocp.args.StandardSave(_by_name(state)),
            progress=ocp.args.JsonSave({"format_version": FORMAT_VERSION, "step": step, "layers": dict(runs)}),
        )
        with self._named_faults():
            self._manager.save(step, args=items, force=True)

    def restore(self, step: int, abstract: Any, runs: RunLayers) -> Any:
        """Read the state onto the shardings of `abstract`, whatever mesh and stacking of layers wrote it."""
        names = _by_name(abstract)
        try:
            progress = self._manager.restore(step, args=ocp.args.Composite(progress=ocp.args.JsonRestore())).progress
            if progress["format_version"] > FORMAT_VERSION:
                raise CheckpointError(f"{self._folder} was written by a newer elm. Upgrade to resume it.")
            wanted, shapes = stacks_of(names, runs), self._stored_shapes(step)
            stored = stacks_of(shapes, progress["layers"]) if "layers" in progress else version_1_stacks(shapes, wanted)
            targets = ocp.args.StandardRestore(as_stored(names, wanted, stored))
            state = dict(self._manager.restore(step, args=ocp.args.Composite(state=targets)).state)
        except CheckpointError:
            raise
        except Exception as error:  # Orbax wraps a failed read in a bare Exception.
            raise CheckpointError(
                f"{self._folder / str(step)} is damaged. Remove it to resume from the one before. ({error})"
            ) from error
        restack(state, names, wanted, stored)
        return jax.tree.unflatten(jax.tree.structure(abstract), [state[name] for name in names])

    def wait(self) -> None:
        with self._named_faults():
            self._manager.wait_until_finished()

    def close(self) -> None:
        with self._named_faults():
            self._manager.close()

    def _stored_shapes(self, step: int) -> dict[str, Any]:
        with closing(ocp.StandardCheckpointHandler()) as handler:
            return handler.metadata(self._manager.directory / str(step) / "state").tree

    @contextmanager
    def _named_faults(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports system errors as ValueError.
            full = getattr(error, "errno", None) == errno.ENOSPC or "No space left" in str(error)
            cause = "the disk is full" if full else str(error).partition(" [")[0]
            raise CheckpointError(
                f"Could not save a checkpoint in {self._folder}: {cause}. The last good one stays."
            ) from error


@contextmanager
def open_store(folder: Path, keep: int | None) -> Iterator[RunStore]:
    """Leaving the block waits for the last save."""
    with without_basic_config(), _without_repeated_failures(), closing(RunStore(folder, keep)) as store:
        yield store


@contextmanager
def _without_repeated_failures() -> Iterator[None]:
    """Orbax logs a failure before it raises it, and closes its event loop while other writes are still to call back."""
    logger = logging.getLogger("absl")
    level, hook = logger.level, sys.unraisablehook

    def ignore_closed_loop(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            hook(unraisable)

    logger.setLevel(logging.CRITICAL)
    sys.unraisablehook = ignore_closed_loop
    try:
        yield
    finally:
        # A failed save may call back after the store is closed, so a command keeps both settings.
        if not owns_process():
            logger.setLevel(level)
            sys.unraisablehook = hook


def _by_name(tree: Any) -> dict[str, Any]:
    """Plain names keep the format apart from the classes that hold the state."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
