"""Flash attention (Dao, 2023) as Pallas kernels for GPUs. Each query sees a span of keys, and other blocks are skipped.

One kernel gives the output, one dq, and one dk and dv, so that no two programs add to the same place.
The softmax takes longer than the products. So scores are in base 2, and a block that is seen whole is not masked.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jaxtyping import Array, PyTree

from elm.ops.attention.spec import MASKED, Attended, CallSpec, Mask, Scoring, Spans, pad_tokens
from elm.ops.common import Ref, T
from elm.ops.scopes import flops_scope, keep_residual

# A tile is on the chip, in whichever form the back end multiplies.
OnChip = Any
Visited = Callable[[Array], Sequence[Sequence[Ref]]]
"""Maps the number of a step to the tiles to load. Each tile is a stack of pieces."""
SweepStep = Callable[[Array, Sequence[OnChip], Sequence[OnChip], T], T]
"""Takes the number of the step, the kept tiles, the visited tiles and the carry."""
# Every blocking divides this.
_TOKENS = 64
# The fp32 sums that fit in a program's registers. A wider result takes several passes.
_SUMMED_COLUMNS = 256
_LN_2 = math.log(2)
# The output so far, and each row's sum of weights and largest score.
Softmax = tuple[Array, Array, Array]


@dataclass(frozen=True)
class Blocking:
    """A program keeps `rows` tokens of one side on the chip, and visits the other side's `block` at a time."""

    rows: int
    block: int
    stages: int
    """How many blocks are on the chip at once, so that copies overlap with products."""


class Tiles(Protocol):
    """What the kernels need from a Pallas back end for GPUs, so that their arithmetic is written once."""

    def padded_width(self, width: int) -> int:
        """Round a head size up to one that the back end can multiply."""

    def blocking(self, kept_width: int, visited_width: int, dtype: np.dtype) -> Blocking:
        """Choose the blocking for tokens with this many columns on each side."""

    def launch(self, body: Callable[..., None], grid: tuple[int, ...], outputs: Any, blocking: Blocking) -> Any:
        """Return a function of arrays, which calls `body` with the place in the grid, the inputs and the outputs."""

    def sweep(
        self, kept: Sequence[Ref], visited: Visited, steps: Array, step: SweepStep[T], carry: T, blocking: Blocking
    ) -> T:
        """Fold `step` over the tiles that `visited` lists for each step."""

    def scores(self, kept: OnChip, visited: OnChip) -> Array:
        """Return `kept @ visited.T` in fp32."""

    def accumulate(self, total: Array, weights: Array, visited: OnChip, columns: slice) -> Array:
        """Return `total + weights @ visited[:, columns]`."""

    def vector(self, ref: Ref, axis: int) -> Array:
        """Load one number for each index of this axis of the scores."""

    def store(self, ref: Ref, value: Array) -> None: ...

    def full(self, shape: tuple[int, ...], value: float) -> Array:
        """Return a constant in fp32, as a matrix or as one number for each row."""

    def iota(self, shape: tuple[int, ...], axis: int) -> Array: ...


def attend(tiles: Tiles, spec: CallSpec, q: Array, k: Array, v: Array, mask: Mask) -> Attended:
    def padded(x: Array) -> Array:
        extra = tiles.padded_width(x.shape[-1]) - x.shape[-1]
        return jnp.pad(pad_tokens(x.astype(spec.dtype), _TOKENS), [(0, 0)] * 3 + [(0, extra)])

    first, end = (pad_tokens(x.astype(jnp.int32), _TOKENS, "edge") for x in mask.spans)
    output, lse = _attend(tiles, spec, padded(q), padded(k), padded(v), (first, end))
    return output[:, : q.shape[1], :, : v.shape[-1]], lse.swapaxes(1, 2)[:, : q.shape[1]]


def column_passes(width: int) -> list[slice]:
    size = next(size for size in range(min(width, _SUMMED_COLUMNS), 0, -64) if width % size == 0)
    return [slice(start, start + size) for start in range(0, width, size)]


def spread(vector: Array, shape: tuple[int, ...], axis: int = 0) -> Array:
    return jax.lax.broadcast_in_dim(vector, shape, [axis])


def in_base_2(scoring: Scoring, products: Array) -> Array:
    return products * (scoring.scale / _LN_2) if scoring.soft_cap is None else scoring(products) * (1 / _LN_2)


def masked(tiles: Tiles, scores: Array, first_key: Array, spans: Spans, query_axis: int = 0) -> Array:
    first, end = (spread(x - first_key, scores.shape, query_axis) for x in spans)
    keys = tiles.iota(scores.shape, 1 - query_axis)
    return jnp.where((first <= keys) & (keys < end), scores, MASKED)


def _masked_at_edges(
    tiles: Tiles, scores: Array, first_key: Array, common: Any, spans: Callable[[], Any], query_axis: int = 0
) -> Array:
    """`common` is the span that all of these queries see."""
    whole = (common[0] <= first_key) & (first_key + scores.shape[1 - query_axis] <= common[1])
    return jax.lax.cond(whole, lambda: scores, lambda: masked(tiles, scores, first_key, spans(), query_axis))


def start_softmax(tiles: Tiles, rows: int, columns: slice) -> Softmax:
    return tiles.full((rows, columns.stop - columns.start), 0), tiles.full((rows,), 0), tiles.full((rows,), MASKED)


def add_keys(tiles: Tiles, scores: Array, values: OnChip, columns: slice, sums: Softmax) -> Softmax:
    output, total, peak = sums
    new_peak = jnp.maximum(peak, scores.max(1))
    weights, decay = jnp.exp2(scores - spread(new_peak, scores.shape)), jnp.exp2(peak - new_peak)
    output = tiles.accumulate(output * spread(decay, output.shape), weights, values, columns)
    return output, total * decay + weights.sum(1), new_peak


def finish_softmax(sums: Softmax) -> tuple[Array, Array]:
    output, total, peak = sums
    # The largest weight is 1, unless there were no keys.
    total = jnp.maximum(total, 1.0)
    return output * spread(1 / total, output.shape), peak * _LN_2 + jnp.log(total)


def _key_blocks(spans: Spans, queries: int, keys: int) -> Spans:
    """Return the span of key blocks that each block of `queries` sees."""
    first, end = (x.reshape(len(x), -1, queries) for x in spans)
    return first.min(-1) // keys, -(-end.max(-1) // keys)


def _common_keys(spans: Spans, queries: int) -> Spans:
    """Return the span of keys that all queries of a block see."""
    first, end = (x.reshape(len(x), -1, queries) for x in spans)
    return first.max(-1), end.min(-1)


def _query_blocks(spans: Spans, queries: int, keys: int, length: int) -> Spans:
    """Return the span of query blocks that see each block of `keys`."""
    first, end = (x[:, None] for x in _key_blocks(spans, queries, keys))
    blocks = jnp.arange(length // keys)[:, None]
    seen, places = (first <= blocks) & (blocks < end), jnp.arange(first.shape[-1])
    end = jnp.where(seen, places + 1, 0).max(-1)
    return jnp.where(seen, places, end[..., None]).min(-1), end


class _Heads(NamedTuple):
    """[rows, tokens, heads, size], with the heads side by side. Ampere copies tiles only from the last two axes."""

    ref: Ref
    shape: tuple[int, ...]

    def tile(self, row: Array, tokens: Any, head: Array, columns: slice = slice(None)) -> Ref:
        start, stop, _ = columns.indices(self.shape[3])
        return self.ref.at[row, tokens, pl.ds(head * self.shape[3] + start, stop - start)]


def _launch(
    kernel: Callable[..., None],
    tiles: Tiles,
    spec: CallSpec,
    blocking: Blocking,
    columns: int,
    outputs: list[Any],
    *inputs: Array,
) -> list[Array]:
    """Run a program for each block and head of the first output. Each query-key pair multiplies `columns`."""

    def flat(x: Any) -> tuple[int, ...]:
        return (*x.shape[:2], x.shape[2] * x.shape[3]) if x.ndim == 4 else x.shape

    def body(place: list[Array], *refs: Ref) -> None:
        pairs = zip(refs, (*inputs, *outputs), strict=True)
        kernel(
            tiles, spec.scoring, blocking, place, *(_Heads(ref, x.shape) if x.ndim == 4 else ref for ref, x in pairs)
        )

    rows, length, heads, _ = outputs[0].shape
    shapes = [jax.ShapeDtypeStruct(flat(x), x.dtype) for x in outputs]
    call = tiles.launch(body, (length // blocking.rows, heads, rows), shapes, blocking)
    with flops_scope(2 * columns * spec.scores()):
        results = call(*(x.reshape(flat(x)) for x in inputs))
    return [result.reshape(x.shape) for result, x in zip(results, outputs, strict=True)]


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(tiles: Tiles, spec: CallSpec, q: Array, k: Array, v: Array, spans: Spans) -> tuple[Array, Array]:
    return _forward(tiles, spec, q, k, v, spans)[0]


def _forward(tiles: Tiles, spec: CallSpec, q: Array, k: Array, v: Array, spans: Spans) -> tuple[tuple, tuple]:
    (rows, length, heads, size), value_size = q.shape, v.shape[-1]
    blocking = tiles.blocking(size, size + value_size, q.dtype)
    shapes = [
        jax.ShapeDtypeStruct((rows, length, heads, value_size), q.dtype),
        jax.ShapeDtypeStruct((rows, heads, length), jnp.float32),
    ]
    columns = size * len(column_passes(value_size)) + value_size
    blocks = *_key_blocks(spans, blocking.rows, blocking.block), *_common_keys(spans, blocking.rows)
    results = _launch(_output_kernel, tiles, spec, blocking, columns, shapes, q, k, v, *spans, *blocks)
    output, lse = (keep_residual(x, x.dtype) for x in results)
    return (output, lse), (q, k, v, spans, output, lse)


def _backward(tiles: Tiles, spec: CallSpec, saved: tuple, cotangents: tuple) -> tuple[Array, Array, Array, None]:
    q, k, v, spans, output, lse = saved
    d_output, d_lse = cotangents
    delta = (d_output.astype(jnp.float32) * output).sum(-1).swapaxes(1, 2) - d_lse
    inputs = q, k, v, d_output, lse / _LN_2, delta, *spans
    size, both = q.shape[-1], q.shape[-1] + v.shape[-1]
    blocking = tiles.blocking(both, both, q.dtype)

    blocks = *_key_blocks(spans, blocking.rows, blocking.block), *_common_keys(spans, blocking.rows)
    columns = both * len(column_passes(size)) + size
    (dq,) = _launch(_dq_kernel, tiles, spec, blocking, columns, [q], *inputs, *blocks)

    blocks = *_query_blocks(spans, blocking.block, blocking.rows, k.shape[1]), *_common_keys(spans, blocking.block)
    columns = both + sum(both if "k" in wanted else size for wanted in _dkv_passes(size, v.shape[-1]))
    dk, dv = _launch(_dkv_kernel, tiles, spec, blocking, columns, [k, v], *inputs, *blocks)
    return dq, dk, dv, None


_attend.defvjp(_forward, _backward)


class _QueryProgram:
    """The place of a program that keeps a block of one head's queries, and visits their keys."""

    def __init__(self, place: list[Array], blocking: Blocking, q: Ref, k: Ref, v: Ref, blocks: list[Ref]) -> None:
        block, self.head, self.row = place
        # Late queries see the most keys, so they start first.
        block = q.shape[1] // blocking.rows - 1 - block
        self.tokens = pl.ds(block * blocking.rows, blocking.rows)
        self.first_block, end_block, *self.common = (ref[self.row, block] for ref in blocks)
        self.steps = end_block - self.first_block
        self.kv_head = jax.lax.div(self.head, q.shape[2] // k.shape[2])
        self.block, self.keys_values = blocking.block, (k, v)

    def first_key(self, index: Array) -> Array:
        return (self.first_block + index) * self.block

    def visited(self, index: Array) -> list[list[Ref]]:
        keys = pl.ds(self.first_key(index), self.block)
        return [[ref.tile(self.row, keys, self.kv_head)] for ref in self.keys_values]


def _output_kernel(tiles: Tiles, scoring: Scoring, blocking: Blocking, place: list[Array], *refs: Ref) -> None:
    q, k, v, first, end, *blocks, output_ref, lse_ref = refs
    program = _QueryProgram(place, blocking, q, k, v, blocks)
    spans: Any = [tiles.vector(ref.at[program.row, program.tokens], 0) for ref in (first, end)]

    def step(columns: slice, index: Array, kept: Sequence[OnChip], visited: Sequence[OnChip], sums: Softmax) -> Softmax:
        scores = in_base_2(scoring, tiles.scores(kept[0], visited[0]))
        scores = _masked_at_edges(tiles, scores, program.first_key(index), program.common, lambda: spans)
        return add_keys(tiles, scores, visited[1], columns, sums)

    kept = [q.tile(program.row, program.tokens, program.head)]
    for columns in column_passes(v.shape[-1]):
        start = start_softmax(tiles, blocking.rows, columns)
        sums = tiles.sweep(kept, program.visited, program.steps, partial(step, columns), start, blocking)
        output, lse = finish_softmax(sums)
        tiles.store(output_ref.tile(program.row, program.tokens, program.head, columns), output)
    tiles.store(lse_ref.at[program.row, program.head, program.tokens], lse)


def _d_products(scoring: Scoring, scores: Array, d_scores: Array) -> Array:
    """Take the gradient through the soft cap. The scale is left out, since it multiplies the finished sums."""
    if scoring.soft_cap is None:
        return d_scores
    return d_scores * (1 - scores * scores * (_LN_2 / scoring.soft_cap) ** 2)


def _dq_kernel(tiles: Tiles, scoring: Scoring, blocking: Blocking, place: list[Array], *refs: Ref) -> None:
    q, k, v, d_output, lse_ref, delta_ref, first, end, *blocks, dq_ref = refs
    program = _QueryProgram(place, blocking, q, k, v, blocks)
    spans: Any = [tiles.vector(ref.at[program.row, program.tokens], 0) for ref in (first, end)]
    lse, delta = (tiles.vector(ref.at[program.row, program.head, program.tokens], 0) for ref in (lse_ref, delta_ref))
    shape = blocking.rows, blocking.block

    def step(columns: slice, index: Array, kept: Sequence[OnChip], visited: Sequence[OnChip], dq: Array) -> Array:
        scores = in_base_2(scoring, tiles.scores(kept[0], visited[0]))
        seen = _masked_at_edges(tiles, scores, program.first_key(index), program.common, lambda: spans)
        weights = jnp.exp2(seen - spread(lse, shape))
        d_scores = weights * (tiles.scores(kept[1], visited[1]) - spread(delta, shape))
        return tiles.accumulate(dq, _d_products(scoring, scores, d_scores), visited[0], columns)

    kept = [ref.tile(program.row, program.tokens, program.head) for ref in (q, d_output)]
    for columns in column_passes(q.shape[-1]):
        start = tiles.full((blocking.rows, columns.stop - columns.start), 0)
        dq = tiles.sweep(kept, program.visited, program.steps, partial(step, columns), start, blocking)
        tiles.store(dq_ref.tile(program.row, program.tokens, program.head, columns), dq * scoring.scale)


def _dkv_passes(size: int, value_size: int) -> list[dict[str, slice]]:
    """Return the columns of dk and of dv that each pass sums."""
    if size + value_size <= _SUMMED_COLUMNS:
        return [{"k": slice(0, size), "v": slice(0, value_size)}]
    return [{name: columns} for name, width in (("k", size), ("v", value_size)) for columns in column_passes(width)]


def _dkv_kernel(tiles: Tiles, scoring: Scoring, blocking: Blocking, place: list[Array], *refs: Ref) -> None:
    """Keep a block of keys, and visit the queries of every head in their group. Scores are [keys, queries]."""
    q, k, v, d_output, lse_ref, delta_ref, first, end, first_blocks, end_blocks, *common_refs, dk_ref, dv_ref = refs
    block, kv_head, row = place
    group, shape = q.shape[2] // k.shape[2], (blocking.rows, blocking.block)
    kv_tile = row, pl.ds(block * blocking.rows, blocking.rows), kv_head
    first_block = first_blocks[row, block]
    steps = (end_blocks[row, block] - first_block) * group

    def locate(index: Array) -> tuple[Any, Array]:
        start = (first_block + jax.lax.div(index, group)) * blocking.block
        return pl.ds(start, blocking.block), kv_head * group + jax.lax.rem(index, group)

    def visited(index: Array) -> list[list[Ref]]:
        return [[ref.tile(row, *locate(index))] for ref in (q, d_output)]

    def step(wanted: dict[str, slice], index: Array, kept: Any, visited: Any, sums: dict[str, Array]) -> PyTree:
        tokens, head = locate(index)
        common = [ref[row, first_block + jax.lax.div(index, group)] for ref in common_refs]
        # These are loaded first, so that they arrive during the product.
        lse, delta = (tiles.vector(ref.at[row, head, tokens], 1) for ref in (lse_ref, delta_ref))

        def spans() -> list[Array]:
            return [tiles.vector(ref.at[row, tokens], 1) for ref in (first, end)]

        scores = in_base_2(scoring, tiles.scores(kept[0], visited[0]))
        seen = _masked_at_edges(tiles, scores, block * blocking.rows, common, spans, query_axis=1)
        weights = jnp.exp2(seen - spread(lse, shape, 1))
        added = {}
        if "v" in wanted:
            added["v"] = tiles.accumulate(sums["v"], weights, visited[1], wanted["v"])
        if "k" in wanted:
            d_scores = weights * (tiles.scores(kept[1], visited[1]) - spread(delta, shape, 1))
            added["k"] = tiles.accumulate(sums["k"], _d_products(scoring, scores, d_scores), visited[0], wanted["k"])
        return added

    for wanted in _dkv_passes(k.shape[-1], v.shape[-1]):
        start = {name: tiles.full((blocking.rows, part.stop - part.start), 0) for name, part in wanted.items()}
        sums = tiles.sweep([k.tile(*kv_tile), v.tile(*kv_tile)], visited, steps, partial(step, wanted), start, blocking)
        for name, columns in wanted.items():
            ref, total = (dk_ref, sums[name] * scoring.scale) if name == "k" else (dv_ref, sums[name])
            tiles.store(ref.tile(*kv_tile, columns), total)
