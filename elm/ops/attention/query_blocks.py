"""How a GPU's paged kernel shares out a step: queries in blocks, and the keys of a long block in several tasks."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from elm.ops.attention.kv_cache import KVCache
from elm.ops.attention.spec import Attended, CallSpec
from elm.ops.common import StepHeads, locate_tokens, starts

# Two programs for each of an H100's multiprocessors.
_PROGRAMS = 264
# Tasks begin at multiples of this, which every kernel's block of keys divides.
_KEYS = 64
_LEAST_KEYS = 256
# Joining reads the most tasks that a block may have, for every token.
_MOST_JOINED = 2048


class QueryBlocks:
    """A block has one sequence's tokens, times one group's heads."""

    def __init__(self, spec: CallSpec, cache: KVCache, count: int, rows: int) -> None:
        self._spec, self._cache, self._count, self._rows = spec, cache, count, rows
        self._group = spec.heads // spec.kv_heads
        self._tokens = tokens = rows // self._group
        blocks = jnp.arange(min(count, count // tokens + len(cache.kv_lengths)))
        per_seq = -(-jnp.diff(cache.query_starts) // tokens)
        self._first_block = starts(per_seq)
        seq = (blocks[:, None] >= self._first_block[1:]).sum(-1)
        self._start = cache.query_starts[seq] + (blocks - self._first_block[seq]) * tokens
        end, length = cache.query_starts[seq + 1], cache.kv_lengths[seq]
        used = self._start < end
        position = (length - end + self._start if spec.scoring.causal else length - 1) * used
        positions = position[:, None] + jnp.arange(rows) // self._group * spec.scoring.causal
        self.spans = spec.scoring.first_key(positions).astype(jnp.int32), (positions + 1).astype(jnp.int32)
        """The keys that each row of each block sees."""
        self.tasks = self._split(seq, self.spans[0][:, 0], jnp.minimum(position + tokens, length) * used)
        """Each task's block, sequence, first key, and the key after its last. An idle task has no keys."""

    def _split(self, seq: Array, first: Array, stop: Array) -> Array:
        """Give further tasks to the blocks in proportion to their keys, so that one long sequence fills the card."""
        longest = min(self._cache.page_table.shape[1] * self._cache.pool.shape[2], self._spec.scoring.window)
        spare = -(-_PROGRAMS // self._spec.kv_heads)
        self._most = max(min(spare, longest // _LEAST_KEYS, _MOST_JOINED // self._count), 1)
        origin = first // _KEYS * _KEYS
        keys = stop - origin
        size = jnp.maximum(jnp.maximum(-(-keys.sum() // spare), -(-keys // self._most)), _LEAST_KEYS)
        size += -size % _KEYS
        self._task_counts = -(-keys // size)
        self._first_task = starts(self._task_counts)
        tasks = jnp.arange(min(len(seq) + spare, len(seq) * self._most))
        block = (tasks[:, None] >= self._first_task[1:]).sum(-1)
        begin = origin[block] + (tasks - self._first_task[block]) * size[block]
        span = jnp.maximum(begin, first[block]), jnp.minimum(begin + size[block], stop[block])
        return jnp.stack([block, seq[block], *(key * (begin < stop[block]) for key in span)], 1).astype(jnp.int32)

    def gather(self, q: StepHeads) -> Float[Array, "blocks kv_heads rows dim"]:
        q = q[(self._start[:, None] + jnp.arange(self._tokens)).clip(max=self._count - 1)]
        q = q.reshape(*q.shape[:2], self._spec.kv_heads, self._group, -1).swapaxes(1, 2)
        q = q.reshape(*q.shape[:2], self._tokens * self._group, -1)
        return jnp.pad(q, ((0, 0), (0, 0), (0, self._rows - q.shape[2]), (0, 0)))

    def by_token(self, output: Float[Array, "tasks kv_heads rows dim"], lse: Array) -> Attended:
        """Join each token's tasks by their log-sum-exp. Padding gets zeros, whatever the idle tasks hold."""
        seqs, positions = locate_tokens(self._cache.query_starts, self._cache.kv_lengths, self._count)
        blocks, places = jnp.divmod(jnp.arange(self._count) - self._cache.query_starts[seqs], self._tokens)
        blocks, numbers = self._first_block[seqs] + blocks, jnp.arange(self._most)
        is_real = (positions >= 0)[:, None, None]
        is_used = (numbers < self._task_counts[blocks][:, None])[..., None] & is_real
        tasks = self._first_task[blocks][:, None] + numbers * is_used[..., 0]

        def by_task(x: Array) -> Array:
            x = x[:, :, : self._tokens * self._group].reshape(*x.shape[:2], self._tokens, self._group, -1)
            return x[tasks, :, places[:, None]].reshape(self._count, self._most, self._spec.heads, -1)

        lses = jnp.where(is_used, by_task(lse)[..., 0], -jnp.inf)
        total = jnp.where(is_real, jax.nn.logsumexp(lses, axis=1, keepdims=True), 0)
        parts = jnp.where(is_used[..., None], by_task(output) * jnp.exp(lses - total)[..., None], 0)
        return parts.sum(1).astype(output.dtype), total[:, 0]
