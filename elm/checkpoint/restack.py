"""Read a run's state whose layers were stacked in other runs than the model's are now.

Version 1 stacked consecutive layers, and recorded none of their numbers. Later versions record them.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

# The layers of each run, by its path in the model, such as `layers.runs.0`.
RunLayers = Mapping[str, Sequence[int]]
# For each array of a block, such as a weight's first moment: the names of its stacks in order, with their layers.
Stacks = dict[tuple[str, str], dict[str, list[int]]]


def stacks_of(arrays: Mapping[str, Any], runs: RunLayers) -> Stacks:
    def layers(name: str) -> list[int]:
        return next(list(layers) for run, layers in runs.items() if f".{run}." in name)

    return {key: {name: layers(name) for name in names} for key, names in _by_array(arrays).items()}


def version_1_stacks(stored: Mapping[str, Any], wanted: Stacks) -> Stacks:
    """Taken in order, the stored stacks of an array hold the layers that have it."""
    stacks: Stacks = {}
    for key, names in _by_array(stored).items():
        layers = sorted(layer for own in wanted[key].values() for layer in own)
        ends = np.cumsum([stored[name].shape[0] for name in names])
        stacks[key] = {name: part.tolist() for name, part in zip(names, np.split(layers, ends), strict=False)}
    return stacks


def as_stored(abstract: Mapping[str, Any], wanted: Stacks, stored: Stacks) -> dict[str, Any]:
    """The arrays to restore: the stored stacks, sharded like the model's, except along the layer axis."""
    targets = dict(abstract)
    for key in _changed(wanted, stored):
        like, *_ = [targets.pop(name) for name in wanted[key]]
        sharding = NamedSharding(like.sharding.mesh, PartitionSpec(None, *like.sharding.spec[1:]))
        for name, layers in stored[key].items():
            shape = like.shape if _is_placeholder(like) else (len(layers), *like.shape[1:])
            targets[name] = jax.ShapeDtypeStruct(shape, like.dtype, sharding=sharding)
    return targets


def restack(arrays: dict[str, Any], abstract: Mapping[str, Any], wanted: Stacks, stored: Stacks) -> None:
    """In place and an array at a time, so that the state is never held twice."""
    for key in _changed(wanted, stored):
        parts = [arrays.pop(name) for name in stored[key]]
        held = [layer for layers in stored[key].values() for layer in layers]
        for name, layers in wanted[key].items():
            rows = (0,) if _is_placeholder(abstract[name]) else tuple(map(held.index, layers))
            arrays[name] = jax.jit(partial(_take, rows), out_shardings=abstract[name].sharding)(parts)


def _take(rows: tuple[int, ...], parts: list[jax.Array]) -> jax.Array:
    return jnp.concatenate(parts)[np.array(rows)]


def _is_placeholder(array: Any) -> bool:
    """Adafactor keeps one number in place of each statistic that a weight does not have."""
    return len(array.shape) == 1


def _changed(wanted: Stacks, stored: Stacks) -> list[tuple[str, str]]:
    return [key for key in wanted if wanted[key] != stored[key]]


def _by_array(arrays: Mapping[str, Any]) -> dict[tuple[str, str], list[str]]:
    numbered = defaultdict(list)
    for name in arrays:
        if found := re.fullmatch(r"(.*\.runs)\.(\d+)\.(.*)", name):
            numbered[found[1], found[3]].append((int(found[2]), name))
    return {key: [name for _, name in sorted(names)] for key, names in numbered.items()}
