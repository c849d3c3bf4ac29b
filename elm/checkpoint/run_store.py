"""A run's Orbax checkpoints. They are written in the background, and appear whole or not at all."""

import errno
import logging
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import jax

from elm.checkpoint.restack import RunLayers, as_stored, restack, stacks_of, version_1_stacks
from elm.checkpoint.steps import commit_step, draft_of_step, remove_drafts
from elm.errors import CheckpointError
from elm.parallel.hosts import is_primary, on_primary
from elm.process import owns_process, without_basic_config

with without_basic_config():  # Orbax logs through absl as it is imported.
    import orbax.checkpoint as ocp

FORMAT_VERSION = 2


class RunStore:
    def __init__(self, folder: Path, keep: int | None) -> None:
        self._folder, self._keep = folder, keep
        self._root = folder.resolve()  # Orbax takes no relative path.
        self._committer = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None
        self._checkpointer = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler())

    def prepare_to_save(self) -> None:
        """Only the run itself may call this, since it clears away any save that is not finished."""
        with self._named_faults():
            self._folder.mkdir(exist_ok=True)
            on_primary(lambda: remove_drafts(self._folder))

    def save(self, step: int, state: Any, runs: RunLayers, files: Mapping[str, bytes], best: int | None) -> None:
        """The step is also the data position, and with the seed it is the random state. `files` lie beside it.

        The step `best` is kept, however old it is.
        """
        items = ocp.args.Composite(
            state=ocp.args.StandardSave(_by_name(state)),
            progress=ocp.args.JsonSave({"format_version": FORMAT_VERSION, "step": step, "layers": dict(runs)}),
        )
        self.wait()
        with self._named_faults():
            self._checkpointer.save(draft_of_step(self._root, step), args=items)
        self._pending = self._committer.submit(self._commit, step, files, best)

    def restore(self, step: int, abstract: Any, runs: RunLayers, *, in_part: bool = False) -> Any:
        """Read the state onto the shardings of `abstract`, whatever mesh and stacking of layers wrote it."""
        names = _by_name(abstract)
        try:
            progress = self._read(step, progress=ocp.args.JsonRestore()).progress
            if progress["format_version"] > FORMAT_VERSION:
                raise CheckpointError(f"{self._folder} was written by a newer elm. Upgrade to resume it.")
            wanted, shapes = stacks_of(names, runs), self._stored_shapes(step)
            if in_part:
                shapes = {name: shape for name, shape in shapes.items() if name.partition(".")[0] in abstract}
            stored = stacks_of(shapes, progress["layers"]) if "layers" in progress else version_1_stacks(shapes, wanted)
            targets = as_stored(names, wanted, stored)
            if in_part:
                state = self._read_part(step, targets)
            else:
                state = dict(self._read(step, state=ocp.args.StandardRestore(targets)).state)
        except CheckpointError:
            raise
        except Exception as error:  # Orbax wraps a failed read in a bare Exception.
            raise CheckpointError(
                f"{self._folder / str(step)} is damaged. Remove it to resume from the one before. ({error})"
            ) from error
        restack(state, names, wanted, stored)
        return jax.tree.unflatten(jax.tree.structure(abstract), [state[name] for name in names])

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            with self._named_faults():
                pending.result()

    def close(self) -> None:
        with self._committer:
            self.wait()
        with self._named_faults():
            self._checkpointer.close()

    def _commit(self, step: int, files: Mapping[str, bytes], best: int | None) -> None:
        self._checkpointer.wait_until_finished()
        if is_primary():
            for name, content in files.items():
                (draft_of_step(self._root, step) / name).write_bytes(content)
            commit_step(self._root, step, self._keep, best)

    def _read(self, step: int, **items: Any) -> Any:
        return self._checkpointer.restore(self._root / str(step), args=ocp.args.Composite(**items))

    def _read_part(self, step: int, targets: dict[str, Any]) -> dict[str, Any]:
        placement = ocp.checkpoint_utils.construct_restore_args(targets)
        args = ocp.args.PyTreeRestore(targets, restore_args=placement, partial_restore=True)
        with closing(ocp.PyTreeCheckpointHandler()) as handler:
            return dict(handler.restore(self._root / str(step) / "state", args=args))

    def _stored_shapes(self, step: int) -> dict[str, Any]:
        with closing(ocp.StandardCheckpointHandler()) as handler:
            return handler.metadata(self._root / str(step) / "state").tree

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
