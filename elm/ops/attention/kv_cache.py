"""The paged KV cache, and how a step writes and reads it."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from elm.ops.common import StepHeads, locate_tokens
from elm.ops.runtime import Runtime
from elm.quant.format import FORMATS, quantize_rows

# What a step adds to the pool: keys and values, a latent alone, or nothing where another layer has written.
NewRows = tuple[Float[Array, "tokens kv_heads dim"], ...]


class KVCache(NamedTuple):
    """The KV pool and the page table of one step. The sequences in use come first."""

    pool: Array
    """[layers, pages, page_size, rows, head_size]. Head h has its keys in row 2h and its values in row 2h + 1.

    A pool of latents has one row.
    """
    scales: Float[Array, "layers pages page_size rows"] | None
    """Each row's scale, if the pool is quantized."""
    page_table: Int[Array, "seqs max_pages"]
    kv_lengths: Int[Array, "seqs"]
    """Each sequence's length, with this step's tokens. It is 0 for an unused slot."""
    query_starts: Int[Array, "seqs+1"]
    """The offset of each sequence's tokens in the step. Tokens from the last entry on are padding."""

    @property
    def format(self) -> str | None:
        return None if self.scales is None else "int8" if self.pool.dtype == jnp.int8 else "fp8"


def pool_dtype(runtime: Runtime, kv_format: str | None) -> np.dtype:
    dtype = np.dtype(FORMATS[kv_format].code_dtype) if kv_format else runtime.dtype
    # XLA's CPU back end would convert a whole buffer of narrow floats to fp32 around each update.
    as_bits = runtime.layout.platform == "cpu" and dtype.itemsize < 4 and kv_format != "int8"
    return np.dtype(f"u{dtype.itemsize}") if as_bits else dtype


def kv_head_copies(heads: int, kv_heads: int, ways: int) -> int:
    """Return how often to repeat each KV head, so that every device has those of its query heads."""
    return 1 if heads % ways else math.lcm(kv_heads, ways) // kv_heads


def stored_heads(platform: str, kv_heads: int, size: int) -> tuple[int, int]:
    """Return the count and the size of one device's heads in the pool.

    Kernels need heads of a multiple of 64 on a GPU, and of 128 on a TPU, so other sizes share a wider head. A TPU's
    also needs 1, 2, 4 or a multiple of 8 of them.
    """
    unit = {"gpu": 64, "tpu": 128}.get(platform, 1)
    widths = range(size + -size % unit, max(size + unit, 257), unit) if size % unit else [size]

    def count_at(width: int) -> int:
        count = -(-kv_heads // (width // size))
        return count + -count % min(1 << (count - 1).bit_length(), 8) if platform == "tpu" else count

    width = min(widths, key=lambda width: count_at(width) * width)
    return count_at(width), width


class StoredHeads(NamedTuple):
    """Converts between a model's heads and those that `stored_heads` gives. Each query is zero outside its own part."""

    kv_heads: int
    size: int
    places: int
    width: int

    def rows(self, x: Float[Array, "tokens kv_heads size"]) -> Float[Array, "tokens places width"]:
        joined = self.padded(x, 1).reshape(len(x), self.places, -1)
        return jnp.pad(joined, ((0, 0), (0, 0), (0, self.width - joined.shape[2])))

    def queries(self, q: StepHeads) -> StepHeads:
        padded = self.padded(q, 1)
        parts = (padded[:, :, None] * self._is_own(padded)).reshape(*padded.shape[:2], -1)
        return jnp.pad(parts, ((0, 0), (0, 0), (0, self.width - parts.shape[2])))

    def outputs(self, output: StepHeads) -> StepHeads:
        parts = output[..., : self.width // self.size * self.size].reshape(*output.shape[:2], -1, self.size)
        return jnp.where(self._is_own(output), parts, 0).sum(2)

    def padded(self, x: Array, axis: int) -> Array:
        """Add zeros for the heads that fill the pool's last places."""
        extra = x.shape[axis] // self.kv_heads * (self.places * (self.width // self.size) - self.kv_heads)
        return jnp.pad(x, [(0, extra * (index == axis)) for index in range(x.ndim)])

    def _is_own(self, padded: StepHeads) -> np.ndarray:
        together = self.width // self.size
        group = padded.shape[1] // (self.places * together)
        return (np.arange(padded.shape[1])[:, None] // group % together == np.arange(together))[..., None]


def write(cache: KVCache, layer: Int[Array, ""], new: NewRows, dtype: np.dtype) -> KVCache:
    """Write a step's new rows. Pages past the pool's end are dropped."""
    if not new:
        return cache
    pages, page_size = cache.pool.shape[1:3]
    seqs, positions = locate_tokens(cache.query_starts, cache.kv_lengths, len(new[0]))
    place = (
        layer,
        jnp.where(positions < 0, pages, cache.page_table[seqs, positions // page_size]),
        positions % page_size,
    )
    rows = jnp.stack(new, axis=2).reshape(len(seqs), *cache.pool.shape[3:]).astype(dtype)
    if cache.scales is not None:
        rows, scales = quantize_rows(rows, FORMATS[str(cache.format)])
        cache = cache._replace(scales=cache.scales.at[place].set(scales, mode="drop"))
    rows = jax.lax.bitcast_convert_type(rows, cache.pool.dtype)
    return cache._replace(pool=cache.pool.at[place].set(rows, mode="drop"))


def read(cache: KVCache, layer: Array, pages: Int[Array, "pages"], dtype: np.dtype) -> Float[Array, "keys rows dim"]:
    rows = gather(cache, (layer, pages), dtype, mode="promise_in_bounds")
    return rows.reshape(-1, *rows.shape[2:])


def gather(cache: KVCache, index: tuple[Array, ...], dtype: np.dtype, mode: str | None = None) -> Array:
    """Return `pool[index]` as floats."""
    rows = cache.pool.at[index].get(mode=mode)
    if cache.scales is None:
        return jax.lax.bitcast_convert_type(rows, dtype)
    return (FORMATS[str(cache.format)].decode(rows) * cache.scales[index][..., None]).astype(dtype)
