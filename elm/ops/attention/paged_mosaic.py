"""Paged attention on Mosaic GPU. A program takes a block of one sequence's queries and one KV head."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from elm.ops.attention.flash import Softmax, add_keys, column_passes, finish_softmax, in_base_2, masked, start_softmax
from elm.ops.attention.kv_cache import KVCache, NewRows, write
from elm.ops.attention.query_blocks import QueryBlocks
from elm.ops.attention.spec import Attended, CallSpec
from elm.ops.attention.tiles import Blocking, Ref
from elm.ops.attention.tiles_mosaic import ROWS, MosaicTiles


def attend(
    tiles: MosaicTiles,
    spec: CallSpec,
    q: Float[Array, "tokens heads dim"],
    new: NewRows,
    cache: KVCache,
    layer: Array,
    bias: None,
) -> tuple[Attended, KVCache]:
    cache, size = write(cache, layer, new, spec.dtype), spec.head_size
    # A group with more heads than a program has rows takes several programs.
    parts = -(-spec.heads // spec.kv_heads // ROWS)
    blocks = QueryBlocks(spec, cache, len(q), parts * ROWS)
    queries = blocks.gather(q.astype(spec.dtype))
    blocking = tiles.blocking(size, size if spec.latent else 2 * size, spec.dtype)
    facts = jnp.broadcast_arrays(blocks.seq, blocks.spans[0][:, 0], blocks.stop, layer * cache.pool.shape[1])
    tables = (x.astype(jnp.int32) for x in (jnp.stack(facts, axis=-1), *blocks.spans, cache.page_table))
    shapes = [jax.ShapeDtypeStruct(queries.shape, spec.dtype), jax.ShapeDtypeStruct(queries.shape[:-1], jnp.float32)]
    call = tiles.launch(partial(_kernel, tiles, spec, blocking), (len(queries), spec.kv_heads, parts), shapes, blocking)
    # All layers as one pool, since slicing one out would copy it.
    pool = cache.pool.reshape(-1, spec.page_size, cache.pool.shape[3] * size)
    return blocks.by_token(*call(queries, pool, *tables)), cache


def _kernel(tiles: MosaicTiles, spec: CallSpec, blocking: Blocking, place: list[Array], *refs: Ref) -> None:
    q, pool, facts, first, end, table, output_ref, lse_ref = refs
    (block, head, part), size, page_size = place, spec.head_size, pool.shape[1]
    own = block, head, pl.ds(part * ROWS, ROWS)
    seq, first_key, stop, first_page = (facts[block, column] for column in range(4))
    spans: Any = [tiles.vector(ref.at[block, own[2]], 0) for ref in (first, end)]
    first_block = jax.lax.div(first_key, blocking.block)
    steps = pl.cdiv(stop, blocking.block) - first_block
    piece = min(page_size, blocking.block)

    def visited(index: Array) -> list[list[Ref]]:
        places = []
        for start in range(0, blocking.block, piece):
            key = (first_block + index) * blocking.block + start
            # The table has no page for a key outside the span, so the nearest one takes its place.
            known = jnp.maximum(jnp.minimum(key, stop - 1), first_key)
            page = first_page + table[seq, jax.lax.div(known, page_size)]
            places.append((page, pl.ds(jax.lax.rem(key, page_size), piece)))
        rows = [0] if spec.latent else [2 * head, 2 * head + 1]
        return [[pool.at[*place, pl.ds(row * size, size)] for place in places] for row in rows]

    def step(columns: slice, index: Array, kept: Any, tile: Any, sums: Softmax) -> Softmax:
        key = (first_block + index) * blocking.block
        scores = in_base_2(spec.scoring, tiles.scores(kept[0], tile[0]))

        # Outside the span a page holds anything, and a weight of 0 would not cancel a NaN.
        @pl.when((key < first_key) | (stop < key + blocking.block))
        def _() -> None:
            tiles.keep_rows(tile[-1], columns, first_key - key, stop - key)

        return add_keys(tiles, masked(tiles, scores, key, spans), tile[-1], columns, sums)

    for columns in column_passes(size):
        start = start_softmax(tiles, ROWS, columns)
        output, lse = finish_softmax(tiles.sweep([q.at[own]], visited, steps, partial(step, columns), start, blocking))
        tiles.store(output_ref.at[*own, columns], output)
    tiles.store(lse_ref.at[own], lse)
