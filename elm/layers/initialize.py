"""Random values for the weights that no checkpoint fills."""

import re
import zlib
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from types import EllipsisType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from elm.layers.stack import LayerStack, stacked_runs
from elm.layers.weights import Constant, Start, named_weights, weight_sharding
from elm.parallel.mesh import Layout


class _Draw(NamedTuple):
    name: str
    shape: tuple[int, ...]
    rows: np.ndarray | EllipsisType = ...


def initialize(module: nnx.Module, layout: Layout, seed: int) -> None:
    """Fill the abstract weights. Values depend on the seed, the name and the layer, but not on the mesh."""
    runs = stacked_runs(module)
    for name, weight in named_weights(module):
        if not isinstance(value := weight.get_value(), jax.ShapeDtypeStruct):
            continue
        draws = [_Draw(name, value.shape)]
        if inside := re.fullmatch(r"((.*\.runs)\.\d+)\.(.*)", name):
            run, stack_path, inner_path = inside.groups()
            draws = _draws_by_layer(f"{stack_path}.{{}}.{inner_path}", value.shape[1:], *runs[run])
        keys = [jax.random.fold_in(jax.random.key(seed), zlib.crc32(draw.name.encode())) for draw in draws]
        fill = partial(_fill, draws=draws, dtype=value.dtype, start=weight.start)
        weight.set_value(jax.jit(fill, out_shardings=weight_sharding(weight, layout))(keys))


def _draws_by_layer(template: str, shape: tuple[int, ...], stack: LayerStack, layers: tuple[int, ...]) -> list[_Draw]:
    draws = []
    for number, (start, stop) in enumerate(pairwise([*sorted(stack.seed_starts), len(stack.blocks)])):
        if rows := [layer - start for layer in layers if start <= layer < stop]:
            whole = len(rows) == stop - start
            draws.append(_Draw(template.format(number), (stop - start, *shape), ... if whole else np.array(rows)))
    return draws


def _fill(keys: Sequence[jax.Array], draws: Sequence[_Draw], dtype: DTypeLike, start: Start) -> jax.Array:
    parts = [_random(key, draw.shape, start)[draw.rows].astype(dtype) for key, draw in zip(keys, draws, strict=True)]
    return jnp.concatenate(parts)


def _random(key: jax.Array, shape: tuple[int, ...], start: Start) -> jax.Array:
    if start == "fan_in":
        return jax.random.uniform(key, shape, minval=-1) * shape[-1] ** -0.5
    if start == "log_rates":
        return jnp.log(jax.random.uniform(key, shape, minval=1, maxval=16))
    if isinstance(start, Constant):
        return jnp.full(shape, start.value, jnp.float32)
    if isinstance(start, str):
        return jnp.full(shape, start == "ones", jnp.float32)
    return jax.random.normal(key, shape) * start
