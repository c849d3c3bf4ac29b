"""Paged attention on Mosaic GPU. A program keeps a block of queries on the chip, and visits a part of their keys.

The softmax takes longer than the products, so scores are in base 2.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from elm.ops.attention.kv_cache import KVCache, NewRows, write
from elm.ops.attention.query_blocks import QueryBlocks
from elm.ops.attention.spec import MASKED, Attended, CallSpec
from elm.ops.common import Ref, StepHeads
from elm.ops.matmul.unpacking import fp8_as_fp16
from elm.ops.scopes import bytes_scope
from elm.ops.warpgroup import COLUMNS, ROWS, Warpgroup, shared, spread
from elm.parallel.hardware import shared_bytes

# This file needs jax 0.11, but types are checked with 0.10 too.
# mypy: disable-error-code="attr-defined, call-arg"

# The fp32 sums that fit in a program's registers. A wider result takes several passes.
_SUMMED_COLUMNS = 256
_LN_2 = math.log(2)
# The output so far, and each row's sum of weights and largest score.
Softmax = tuple[Array, Array, Array]


def supports(spec: CallSpec) -> bool:
    assert spec.page_size is not None
    gpu = Warpgroup.of_card()
    if spec.dtype.itemsize != 2 or spec.biased or spec.head_size % COLUMNS or not (blocking := _blocking(gpu, spec)):
        return False
    piece = min(spec.page_size, blocking[0])
    whole_tiles = max(spec.page_size, blocking[0]) % piece == 0 and piece % (16 if spec.kv_format else 8) == 0
    # Before Hopper, each of four warps copies whole tiles of 8 rows of 128 bytes.
    even_copies = gpu.capability >= 9 or piece * spec.head_size * (1 if spec.kv_format else 2) % (4 * 8 * 128) == 0
    return whole_tiles and even_copies


def _blocking(gpu: Warpgroup, spec: CallSpec) -> tuple[int, int] | None:
    """Return how many keys a step visits, and how many steps' keys are on the chip at once."""
    room = shared_bytes(gpu.capability) - 2 * ROWS * (spec.head_size + (0 if gpu.has_wgmma else COLUMNS))
    for keys, stages in ((64, 2), (32, 2), (32, 1), (16, 1)):
        # A quantized pool's rows are there in both forms.
        if keys * spec.head_size * (2 - spec.latent) * (stages + 2 if spec.kv_format else 2 * stages) <= room:
            return keys, stages
    return None


def attend(
    spec: CallSpec, q: StepHeads, new: NewRows, cache: KVCache, layer: Array, bias: None
) -> tuple[Attended, KVCache]:
    gpu, cache = Warpgroup.of_card(), write(cache, layer, new, spec.dtype)
    # A group with more heads than a program has rows takes several programs.
    parts = -(-spec.heads // spec.kv_heads // ROWS)
    blocks = QueryBlocks(spec, cache, len(q), parts * ROWS)
    queries, tasks = blocks.gather(q.astype(spec.dtype)), len(blocks.tasks)
    output = jax.ShapeDtypeStruct((tasks, *queries.shape[1:]), spec.dtype)
    shapes = [output, jax.ShapeDtypeStruct(output.shape[:-1], jnp.float32)]
    call = gpu.launch("paged_attention", partial(_kernel, gpu, spec), (tasks, spec.kv_heads, parts), shapes)
    # Treat all layers as one pool, since slicing one out would copy it.
    pool = cache.pool.reshape(-1, spec.page_size, cache.pool.shape[3] * spec.head_size)
    scales = None if cache.scales is None else cache.scales.reshape(-1, *cache.scales.shape[2:])
    first_page = jnp.int32(layer * cache.pool.shape[1])
    # What it reads of the pool depends on the sequences' lengths.
    with bytes_scope(4 * output.size):
        results = call(queries, pool, scales, first_page[None], blocks.tasks, *blocks.spans, cache.page_table)
    return blocks.by_token(*results), cache


def _kernel(gpu: Warpgroup, spec: CallSpec, place: list[Array], *refs: Ref) -> None:
    q, pool, scales, layer_start, tasks, first, end, table, output_ref, lse_ref = refs
    (task, head, part), size, page_size = place, spec.head_size, pool.shape[1]
    keys, stages = _blocking(gpu, spec) or (0, 0)
    block, seq, first_key, stop = (tasks[task, column] for column in range(4))
    first_page, its_rows = layer_start[0], pl.ds(part * ROWS, ROWS)
    spans = [gpu.vector(ref.at[block, its_rows], 0) for ref in (first, end)]
    first_step, piece = jax.lax.div(first_key, keys), min(page_size, keys)
    rows = [0] if spec.latent else [2 * head, 2 * head + 1]
    # With fewer rows than a product has, the warps share out the columns.
    by_piece = plgpu.Layout.MMA_ACC(spec.dtype, m_warps=max(piece // 16, 1))

    def pieces(index: Array) -> list[tuple[Array, Any]]:
        places = []
        for start in range(0, keys, piece):
            key = (first_step + index) * keys + start
            # The table has no page for a key outside the span, so the nearest one takes its place.
            known = jnp.maximum(jnp.minimum(key, stop - 1), first_key)
            page = first_page + table[seq, jax.lax.div(known, page_size)]
            places.append((page, pl.ds(jax.lax.rem(key, page_size), piece)))
        return places

    def visited(index: Array) -> list[list[Ref]]:
        places = pieces(index)
        return [[pool.at[*place, pl.ds(row * size, size)] for place in places] for row in rows]

    def scales_of(index: Array) -> Any:
        places = [] if scales is None else pieces(index)
        return [[gpu.vector(scales.at[*place, row], 0, by_piece) for place in places] for row in rows]

    def copy_span(source: Ref, target: Ref, key: Array, scale: Array | None = None) -> None:
        """Outside the span a page holds anything, and a weight of 0 would not cancel a NaN."""
        layout = plgpu.Layout.MMA_ACC(spec.dtype, m_warps=source.shape[0] // 16)
        width = math.gcd(size, 2 * COLUMNS)
        for columns in (pl.ds(start, width) for start in range(0, size, width)):
            values = plgpu.load(source.at[:, columns], layout=layout, optimized=scale is None)
            if scale is not None:
                values = (_as_fp32(gpu, values) * spread(scale, values.shape)).astype(spec.dtype)
            places = gpu.iota(values.shape, 0, layout)
            target[:, columns] = jnp.where((first_key - key <= places) & (places < stop - key), values, 0)

    def step(columns: slice, index: Array, tiles: Any, loaded: Any, sums: Softmax) -> Softmax:
        key, (queries, *stored) = (first_step + index) * keys, tiles

        def add(*tiles: Ref) -> Softmax:
            products = gpu.multiply(None, queries, tiles[0], transposed=True)
            return _add_keys(gpu, _scores(gpu, spec, products, key, spans), tiles[-1].at[:, columns], sums)

        def dequantize_and_add(*buffers: Ref) -> Softmax:
            for tile, buffer, its_scales in zip(stored, buffers, loaded, strict=True):
                for start, scale in zip(range(0, keys, piece), its_scales, strict=True):
                    copy_span(tile.at[pl.ds(start, piece)], buffer.at[pl.ds(start, piece)], key + start, scale)
            gpu.commit()
            return add(*buffers)

        if scales is not None:
            return pl.run_scoped(dequantize_and_add, *[shared((keys, size), spec.dtype)] * len(rows))

        @pl.when((key < first_key) | (stop < key + keys))
        def _() -> None:
            copy_span(stored[-1], stored[-1], key)
            gpu.commit()

        return add(*stored)

    steps, kept = pl.cdiv(stop, keys) - first_step, [q.at[block, head, its_rows]]
    width = next(width for width in range(min(size, _SUMMED_COLUMNS), 0, -COLUMNS) if size % width == 0)

    @pl.when(steps > 0)
    def _() -> None:
        for columns in (slice(start, start + width) for start in range(0, size, width)):
            start = gpu.full((ROWS, width), 0), gpu.full((ROWS,), 0), gpu.full((ROWS,), MASKED)
            output, total, peak = gpu.sweep(steps, partial(step, columns), start, visited, stages, kept, scales_of)
            gpu.store(output_ref.at[task, head, its_rows, columns], output * spread(1 / total, output.shape))
        gpu.store(lse_ref.at[task, head, its_rows], peak * _LN_2 + jnp.log(total))


def _as_fp32(gpu: Warpgroup, values: Array) -> Array:
    if values.dtype == jnp.int8 or gpu.capability >= 8.9:
        return values.astype(jnp.float32)
    # Ampere has no instruction for FP8.
    return 256 * fp8_as_fp16(values.view(jnp.uint8).astype(jnp.uint16) << 8).view(jnp.float16).astype(jnp.float32)


def _scores(gpu: Warpgroup, spec: CallSpec, products: Array, first_key: Array, spans: list[Array]) -> Array:
    scoring = spec.scoring
    scores = products * (scoring.scale / _LN_2) if scoring.soft_cap is None else scoring(products) * (1 / _LN_2)
    first, end = (spread(x - first_key, scores.shape) for x in spans)
    keys = gpu.iota(scores.shape, 1)
    return jnp.where((first <= keys) & (keys < end), scores, MASKED)


def _add_keys(gpu: Warpgroup, scores: Array, values: Ref, sums: Softmax) -> Softmax:
    output, total, peak = sums
    new_peak = jnp.maximum(peak, scores.max(1))
    weights, decay = jnp.exp2(scores - spread(new_peak, scores.shape)), jnp.exp2(peak - new_peak)
    output = gpu.multiply(output * spread(decay, output.shape), weights.astype(values.dtype), values)
    return output, total * decay + weights.sum(1), new_peak
