"""The paged KV cache: how a step writes and reads it, and how a kernel groups the step's queries."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from elm.ops.attention.spec import Attended, CallSpec
from elm.ops.common import StepHeads, locate_tokens
from elm.ops.runtime import Runtime
from elm.quant.format import FORMATS, in_units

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


def quantize_rows(rows: Array, kv_format: str) -> tuple[Array, Array]:
    """Return the rows in the format's dtype, and a scale for each, which puts its largest value on the top level."""
    form, rows = FORMATS[kv_format], rows.astype(jnp.float32)
    scales = jnp.abs(rows).max(-1) / (127 if kv_format == "int8" else float(jnp.finfo(form.code_dtype).max))
    return form.round(in_units(rows, scales[..., None])).view(form.code_dtype), scales


def kv_head_copies(heads: int, kv_heads: int, ways: int) -> int:
    """Return how often to repeat each KV head, so that every device has those of its query heads."""
    return 1 if heads % ways else math.lcm(kv_heads, ways) // kv_heads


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
        rows, scales = quantize_rows(rows, str(cache.format))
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


class QueryBlocks:
    """A step's queries in blocks for a paged kernel. A block has one sequence's tokens, times one group's heads."""

    def __init__(self, spec: CallSpec, cache: KVCache, count: int, rows: int) -> None:
        self._spec, self._cache, self._count, self._rows = spec, cache, count, rows
        self._group = spec.heads // spec.kv_heads
        self._tokens = tokens = rows // self._group
        blocks = jnp.arange(min(count, count // tokens + len(cache.kv_lengths)))
        per_seq = -(-jnp.diff(cache.query_starts) // tokens)
        self._first_block = per_seq.cumsum() - per_seq
        self.seq = (blocks[:, None] >= self._first_block[1:]).sum(-1)
        self._start = cache.query_starts[self.seq] + (blocks - self._first_block[self.seq]) * tokens
        end, length = cache.query_starts[self.seq + 1], cache.kv_lengths[self.seq]
        used = self._start < end
        self.position = (length - end + self._start if spec.scoring.causal else length - 1) * used
        """The position of each block's first token."""
        self.stop = jnp.minimum(self.position + tokens, length) * used
        """The key after the last that a block sees. A block without tokens sees none."""
        positions = self.position[:, None] + jnp.arange(rows) // self._group * spec.scoring.causal
        self.spans = spec.scoring.first_key(positions), positions + 1
        """The keys that each row of each block sees."""

    def gather(self, q: StepHeads) -> Float[Array, "blocks kv_heads rows dim"]:
        q = q[(self._start[:, None] + jnp.arange(self._tokens)).clip(max=self._count - 1)]
        q = q.reshape(*q.shape[:2], self._spec.kv_heads, self._group, -1).swapaxes(1, 2)
        q = q.reshape(*q.shape[:2], self._tokens * self._group, -1)
        return jnp.pad(q, ((0, 0), (0, 0), (0, self._rows - q.shape[2]), (0, 0)))

    def by_token(self, output: Float[Array, "blocks kv_heads rows dim"], lse: Array) -> Attended:
        """Undo `gather`. Padding gets zeros."""
        seqs, positions = locate_tokens(self._cache.query_starts, self._cache.kv_lengths, self._count)
        blocks, places = jnp.divmod(jnp.arange(self._count) - self._cache.query_starts[seqs], self._tokens)

        def undo(x: Array) -> Array:
            x = x[:, :, : self._tokens * self._group].reshape(*x.shape[:2], self._tokens, self._group, -1)
            x = x[self._first_block[seqs] + blocks, :, places].reshape(self._count, self._spec.heads, -1)
            return jnp.where((positions >= 0)[:, None, None], x, 0)

        return undo(output), undo(lse)[..., 0]
