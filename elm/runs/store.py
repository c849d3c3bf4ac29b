"""A run's Orbax checkpoints. They are written in the background, and appear whole or not at all."""

import errno
import logging
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from elm.config import TrainerConfig
from elm.errors import CheckpointError
from elm.layers.stack import stacked_runs
from elm.models.base import Model, assign, trained_axes, weights_of
from elm.parallel.hosts import is_primary, on_primary
from elm.process import owns_process, without_basic_config
from elm.runs.migration import version_1_layers
from elm.runs.steps import commit_step, draft_of_step, remove_drafts

with without_basic_config():  # Orbax logs through absl as it is imported.
    import orbax.checkpoint as ocp

FORMAT_VERSION = 2
# The layers of each run, by its path in the model, such as `layers.runs.0`.
RunLayers = Mapping[str, Sequence[int]]
# For each array of a block, such as a weight's first moment: the names of its stacks in order, with their layers.
Stacks = dict[tuple[str, str], dict[str, list[int]]]


class RunStore:
    def __init__(self, folder: Path, keep: int | None) -> None:
        self._folder, self._keep = folder, keep
        self._root = folder.resolve()  # Orbax takes no relative path.
        self._committer = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None
        self._checkpointer = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler())

    def prepare_to_save(self) -> None:
        """Create the folder and remove unfinished saves. Only the run itself may call this."""
        with self._translated_errors():
            self._folder.mkdir(exist_ok=True)
            on_primary(lambda: remove_drafts(self._folder))

    def save(self, step: int, state: object, runs: RunLayers, files: Mapping[str, bytes], best: int | None) -> None:
        """Start to save `state`, with `files` beside it. The step `best` is kept, however old it is.

        The step number also gives the data position, and with the seed it gives the random state.
        """
        items = ocp.args.Composite(
            state=ocp.args.StandardSave(_by_name(state)),
            progress=ocp.args.JsonSave({"format_version": FORMAT_VERSION, "step": step, "layers": dict(runs)}),
        )
        self.wait()
        with self._translated_errors():
            self._checkpointer.save(draft_of_step(self._root, step), args=items)
        self._pending = self._committer.submit(self._commit, step, files, best)

    def restore(self, step: int, abstract: Any, runs: RunLayers, *, in_part: bool = False) -> Any:
        """Read the state onto the shardings of `abstract`, whatever mesh and stacking of layers wrote it."""
        names = _by_name(abstract)
        try:
            progress = self._read(step, progress=ocp.args.JsonRestore()).progress
            if progress["format_version"] > FORMAT_VERSION:
                raise CheckpointError(f"{self._folder} was written by a newer elm. Upgrade to resume it.")
            with closing(ocp.StandardCheckpointHandler()) as handler:
                shapes = handler.metadata(self._root / str(step) / "state").tree
            if in_part:
                shapes = {name: shape for name, shape in shapes.items() if name.partition(".")[0] in abstract}
            wanted = _stacks_of(names, runs)
            stored = _stored_stacks(shapes, progress.get("layers"), wanted)
            targets = _restore_targets(names, wanted, stored)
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
        _restack(state, names, wanted, stored)
        return jax.tree.unflatten(jax.tree.structure(abstract), [state[name] for name in names])

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            with self._translated_errors():
                pending.result()

    def close(self) -> None:
        with self._committer:
            self.wait()
        with self._translated_errors():
            self._checkpointer.close()

    def _commit(self, step: int, files: Mapping[str, bytes], best: int | None) -> None:
        self._checkpointer.wait_until_finished()
        if is_primary():
            for name, content in files.items():
                (draft_of_step(self._root, step) / name).write_bytes(content)
            commit_step(self._root, step, self._keep, best)

    def _read(self, step: int, **items: ocp.args.CheckpointArgs) -> ocp.args.Composite:
        return self._checkpointer.restore(self._root / str(step), args=ocp.args.Composite(**items))

    def _read_part(self, step: int, targets: dict[str, Any]) -> dict[str, Any]:
        placement = ocp.checkpoint_utils.construct_restore_args(targets)
        args = ocp.args.PyTreeRestore(targets, restore_args=placement, partial_restore=True)
        with closing(ocp.PyTreeCheckpointHandler()) as handler:
            return dict(handler.restore(self._root / str(step) / "state", args=args))

    @contextmanager
    def _translated_errors(self) -> Iterator[None]:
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
    """Open a store. Leaving the block waits for the last save."""
    with without_basic_config(), _without_repeated_failures(), closing(RunStore(folder, keep)) as store:
        yield store


@contextmanager
def _without_repeated_failures() -> Iterator[None]:
    """Silence Orbax, which logs a failure before raising it, and closes its event loop while writes are pending."""
    logger = logging.getLogger("absl")
    level, hook = logger.level, sys.unraisablehook

    def ignore_closed_loop(unraisable: "sys.UnraisableHookArgs") -> None:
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


def _by_name(tree: object) -> dict[str, Any]:
    """Flatten a tree to plain names, so that the format does not depend on the classes that hold the state."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def restore_weights(model: Model, config: TrainerConfig, store: RunStore, step: int) -> None:
    """Replace the model's trainable weights by a checkpoint's. The optimizer state is not read."""
    names = trained_axes(model, config)
    abstract = {
        name: jax.ShapeDtypeStruct(weight.shape, weight.dtype, sharding=weight.sharding)
        for name, weight in weights_of(model).items()
        if name in names
    }
    assign(model, abstract)  # Frees the present ones first.
    assign(model, store.restore(step, {"weights": abstract}, run_layers(model), in_part=True)["weights"])


def run_layers(model: Model) -> RunLayers:
    return {path: layers for path, (_, layers) in stacked_runs(model).items()}


def _stacks_of(arrays: Iterable[str], runs: RunLayers) -> Stacks:
    def layers(name: str) -> list[int]:
        return next(list(layers) for run, layers in runs.items() if f".{run}." in name)

    return {key: {name: layers(name) for name in names} for key, names in _by_array(arrays).items()}


def _stored_stacks(shapes: Mapping[str, jax.ShapeDtypeStruct], runs: RunLayers | None, wanted: Stacks) -> Stacks:
    """`runs` is None in version 1, which did not record the layers' numbers."""
    if runs is not None:
        return _stacks_of(shapes, runs)
    return {
        key: version_1_layers({name: shapes[name].shape[0] for name in names}, chain(*wanted[key].values()))
        for key, names in _by_array(shapes).items()
    }


def _restore_targets(abstract: Mapping[str, jax.ShapeDtypeStruct], wanted: Stacks, stored: Stacks) -> dict[str, Any]:
    """Return the arrays to restore: the stored stacks, sharded like the model's except along the layer axis."""
    targets = dict(abstract)
    for key in [key for key in wanted if wanted[key] != stored[key]]:
        like, *_ = [targets.pop(name) for name in wanted[key]]
        sharding = NamedSharding(like.sharding.mesh, PartitionSpec(None, *like.sharding.spec[1:]))
        for name, layers in stored[key].items():
            shape = like.shape if _is_placeholder(like) else (len(layers), *like.shape[1:])
            targets[name] = jax.ShapeDtypeStruct(shape, like.dtype, sharding=sharding)
    return targets


def _restack(
    arrays: dict[str, jax.Array], abstract: Mapping[str, jax.ShapeDtypeStruct], wanted: Stacks, stored: Stacks
) -> None:
    """Restack the layers as `wanted`, in place and one array at a time, so that the state is never held twice."""
    for key in [key for key in wanted if wanted[key] != stored[key]]:
        parts = [arrays.pop(name) for name in stored[key]]
        held = [layer for layers in stored[key].values() for layer in layers]
        for name, layers in wanted[key].items():
            rows = (0,) if _is_placeholder(abstract[name]) else tuple(map(held.index, layers))
            arrays[name] = jax.jit(partial(_take, rows), out_shardings=abstract[name].sharding)(parts)


def _take(rows: tuple[int, ...], parts: list[jax.Array]) -> jax.Array:
    return jnp.concatenate(parts)[np.array(rows)]


def _is_placeholder(array: jax.ShapeDtypeStruct) -> bool:
    """Whether it is the one number that Adafactor keeps for a statistic that a weight does not have."""
    return len(array.shape) == 1


def _by_array(arrays: Iterable[str]) -> dict[tuple[str, str], list[str]]:
    numbered = defaultdict(list)
    for name in arrays:
        if found := re.fullmatch(r"(.*\.runs)\.(\d+)\.(.*)", name):
            numbered[found[1], found[3]].append((int(found[2]), name))
    return {key: [name for _, name in sorted(names)] for key, names in numbered.items()}
