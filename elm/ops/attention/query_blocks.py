"""A step's queries in blocks for a paged kernel. A block has one sequence's tokens, times the heads of one group."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from elm.ops.attention.kv_cache import KVCache
from elm.ops.attention.spec import Attended, CallSpec
from elm.ops.ragged import locate_tokens


class QueryBlocks:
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
        """Of each block's first token."""
        self.stop = jnp.minimum(self.position + tokens, length) * used
        """The key after the last that a block sees. A block without tokens sees none."""
        positions = self.position[:, None] + jnp.arange(rows) // self._group * spec.scoring.causal
        self.spans = spec.scoring.first_key(positions), positions + 1
        """For each row of each block."""

    def gather(self, q: Float[Array, "tokens heads dim"]) -> Float[Array, "blocks kv_heads rows dim"]:
        q = q[(self._start[:, None] + jnp.arange(self._tokens)).clip(max=self._count - 1)]
        q = q.reshape(*q.shape[:2], self._spec.kv_heads, self._group, -1).swapaxes(1, 2)
        q = q.reshape(*q.shape[:2], self._tokens * self._group, -1)
        return jnp.pad(q, ((0, 0), (0, 0), (0, self._rows - q.shape[2]), (0, 0)))

    def by_token(self, output: Float[Array, "blocks kv_heads rows dim"], lse: Array) -> Attended:
        """Undoes `gather`. Padding gets zeros."""
        seqs, positions = locate_tokens(self._cache.query_starts, self._cache.kv_lengths, self._count)
        blocks, places = jnp.divmod(jnp.arange(self._count) - self._cache.query_starts[seqs], self._tokens)

        def undo(x: Array) -> Array:
            x = x[:, :, : self._tokens * self._group].reshape(*x.shape[:2], self._tokens, self._group, -1)
            x = x[self._first_block[seqs] + blocks, :, places].reshape(self._count, self._spec.heads, -1)
            return jnp.where((positions >= 0)[:, None, None], x, 0)

        return undo(output), undo(lse)[..., 0]
