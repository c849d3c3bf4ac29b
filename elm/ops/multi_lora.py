"""LoRA products in which each token has its own adapter. They are for generation, and have no gradient."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from elm.ops.common import contract, starts
from elm.ops.matmul.stored import Indexed, dense
from elm.ops.moe.groups import Groups, Tiling
from elm.ops.native.library import kernel
from elm.ops.runtime import Runtime

# Roughly the token count at which an accelerator's product stops being bound by memory.
_TOKENS_PER_READ = 256
_LARGEST_TILE = 128


class JoinedFactors(NamedTuple):
    """The adapters' rows follow one another, so none is padded to another's rank."""

    a: Indexed
    """[layers, rows, in]"""
    b: Indexed
    """[layers, rows, out], times each adapter's scale."""
    ranks: tuple[int, ...]
    """The rank of each adapter id. It is 0 for the base model, and for an adapter that skips this layer."""

    @property
    def starts(self) -> np.ndarray:
        """Each adapter's first row, and then the end of the last."""
        return np.cumsum((0, *self.ranks), dtype=np.int32)


@jax.named_scope("multi_lora")
def add_adapters(
    y: Float[Array, "... out"],
    x: Float[Array, "... in"],
    ids: Int[Array, "..."],
    factors: JoinedFactors,
    runtime: Runtime,
) -> Float[Array, "... out"]:
    """Add each token's adapter to the fp32 product `y`."""
    ids = ids.ravel()
    if runtime.cpu_kernels and runtime.layout.mesh.size == 1:
        return add_on_cpu(y, x.astype(jnp.float32), ids, factors)
    form = cheaper_form(len(ids), factors.ranks)
    change = form(x.reshape(len(ids), -1).astype(runtime.dtype), ids, factors, runtime.precision)
    return y + change.reshape(y.shape)


def add_on_cpu(y: Array, x: Array, ids: Array, factors: JoinedFactors) -> Array:
    """The kernel reads only the adapters that the tokens name."""
    call = kernel("multi_lora", jax.ShapeDtypeStruct(y.shape, y.dtype), input_output_aliases={6: 0})
    return call(factors.a.stack, factors.b.stack, x, factors.starts, factors.a.layer, ids, y)


def cheaper_form(tokens: int, ranks: tuple[int, ...]) -> Callable[..., Array]:
    """Choose between `tiled` and `masked` by the rows that each reads. A tile's rows are moved three times."""
    tiling = _tiling(tokens, len(ranks))
    tiles = tiling.max_rows(tokens) // tiling.tile
    gathered = tiles * max(ranks) * (1 if tiling.tile == 1 else 3)
    return tiled if gathered < sum(ranks) * max(1, tokens / _TOKENS_PER_READ) else masked


def masked(
    x: Float[Array, "tokens in"], ids: Int[Array, "tokens"], factors: JoinedFactors, precision: str
) -> Float[Array, "tokens out"]:
    """Multiply each token by all adapters, and mask out all but its own."""
    owners = np.repeat(np.arange(len(factors.ranks), dtype=np.int32), factors.ranks)
    inner = contract("ti,ri->tr", x, dense(factors.a), precision)
    inner = jnp.where(ids[:, None] == owners, inner, 0).astype(x.dtype)
    return contract("tr,ro->to", inner, dense(factors.b), precision)


def tiled(
    x: Float[Array, "tokens in"], ids: Int[Array, "tokens"], factors: JoinedFactors, precision: str
) -> Float[Array, "tokens out"]:
    """Tokens are sorted into tiles of one adapter, and each tile gathers its rows."""
    tiling = _tiling(len(x), len(factors.ranks))
    if tiling.tile == 1:
        return _by_tile(x[:, None], ids, factors, precision)[:, 0]
    is_own = (ids[:, None] == jnp.arange(tiling.experts)).astype(jnp.int32)
    groups, rows = Groups(tiling.padded(is_own.sum(0)), tiling), tiling.max_rows(len(x))
    places = starts(groups.sizes)[ids] + (starts(is_own) * is_own).sum(1)
    sources = jnp.zeros(rows, jnp.int32).at[places].set(jnp.arange(len(x)))
    tiles = x[sources].reshape(-1, tiling.tile, x.shape[1])
    owners = groups.owners(rows).clip(max=tiling.experts - 1)
    return _by_tile(tiles, owners, factors, precision).reshape(rows, -1)[places]


def _by_tile(tiles: Float[Array, "tiles tile in"], owners: Array, factors: JoinedFactors, precision: str) -> Array:
    offsets = jnp.arange(max(factors.ranks))
    is_used = offsets < jnp.asarray(factors.ranks)[owners][:, None]
    # Rows past an adapter's rank are all row 0, which stays in cache.
    rows = jnp.where(is_used, jnp.asarray(factors.starts)[owners][:, None] + offsets, 0)
    a, b = (dense(half.stack)[half.layer, rows] for half in (factors.a, factors.b))
    inner = jnp.where(is_used[:, None], contract("nti,nri->ntr", tiles, a, precision), 0)
    return contract("ntr,nro->nto", inner.astype(tiles.dtype), b, precision)


def _tiling(tokens: int, adapters: int) -> Tiling:
    share = -(-tokens // adapters)
    return Tiling(min(1 << (share - 1).bit_length(), _LARGEST_TILE), adapters, tokens)
