"""Products with a stack of weights on a GPU, which read each weight where it lies and unpack it in registers.

Each tile of tokens has its own matrix in the stack, so one kernel serves a layer and a mixture's experts. The weight is
the left operand, of 64 rows, because only the right one may be as narrow as a decode step's few tokens.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from elm.ops.common import Ref
from elm.ops.matmul import unpacking
from elm.ops.matmul.fp8 import FP8_BLOCK, round_to_fp8
from elm.ops.scopes import bytes_scope
from elm.ops.warpgroup import COLUMNS, ROWS, Warpgroup, spread
from elm.parallel.hardware import compute_capability, shared_bytes
from elm.quant.packed import Packed, Scheme, fp32_scales, fp32_zeros

# This gives each of an H100's multiprocessors four programs to run.
_PROGRAMS = 528
# This many tiles of tokens run side by side, and share their weights in the L2 cache.
_BAND = 8
_LARGEST_TILE = 128


class _Place(NamedTuple):
    """A program's share of the work."""

    tokens: Any
    rows: tuple[Array, Any]
    """The matrix in the stack, and its rows."""
    first_step: Array
    steps: Array


def tile_size(tokens: float) -> int:
    # Before Hopper, each of four warps copies whole tiles of 8 tokens.
    return min(max(pl.next_power_of_2(math.ceil(tokens)), 8 if compute_capability() >= 9 else 32), _LARGEST_TILE)


def supports(weight: Array | Packed, dtype: np.dtype) -> bool:
    rows, columns = weight.shape[-2:]
    if dtype.itemsize != 2 or rows < ROWS:
        return False
    if not isinstance(weight, Packed):
        return weight.dtype == dtype and rows % ROWS == columns % COLUMNS == 0
    block, depth, per_word = weight.scheme.block_size, _depth(weight, 0), 32 // weight.scheme.format.bits
    in_step = depth % block == 0 and block >= 2 * per_word
    across_steps = block % depth == 0 or weight.scales.shape[-1] == 1
    whole_words = (columns + weight.padding) % (2 * per_word) == 0 and depth >= max(8 * per_word, COLUMNS)
    return whole_words and (in_step or across_steps) and weight.order is None


def product(
    x: Float[Array, "tokens in"],
    stack: Array | Packed,
    owners: Int[Array, "tiles"],
    used: Int[Array, ""],
    *,
    in_fp8: bool = False,
    dtype: Any = jnp.float32,
) -> Float[Array, "tokens out"]:
    """Multiply each tile of `x` by `stack[owners[tile]]`. Past the `used` tiles, the result holds anything."""
    tiles, tile, rows = len(owners), len(x) // len(owners), stack.shape[1]
    gpu = Warpgroup.of_card()
    operands: tuple[Any, ...]
    kernel: Callable[..., Array]
    if not isinstance(stack, Packed):
        depth = math.gcd(x.shape[1], 2 * COLUMNS if tile <= 32 else COLUMNS)
        kernel, operands = _plain_sums, (x, stack)
    elif in_fp8:
        x, x_scales = round_to_fp8(x, stack.scheme.block_size)
        depth, kernel, operands = FP8_BLOCK, _fp8_sums, (x, x_scales.T, stack.codes.view(x.dtype), stack.scales)
    else:
        depth = _depth(stack, tile)
        x = _in_planes(jnp.pad(x, ((0, 0), (0, stack.padding))), depth, 32 // stack.scheme.format.bits)
        kernel, operands = partial(_unpacked_sums, stack.scheme), (x, stack.codes, stack.scales, stack.zeros)

    # A matrix has too few rows to fill a card, so its columns are split too (split-K).
    steps, blocks, band = x.shape[1] // depth, pl.cdiv(rows, ROWS), min(tiles, _BAND)
    per_split = max(pl.cdiv(steps, max(_PROGRAMS // (tiles * blocks), 1)), min(steps, 2))
    splits = pl.cdiv(steps, per_split)

    def body(place: list[Array], used: Ref, owners: Ref, *refs: Ref) -> None:
        which_band, block, split, in_band = place
        number, first_step = which_band * band + in_band, split * per_split
        # The last block of rows may overlap the one before.
        its_rows = pl.ds(block * ROWS if rows % ROWS == 0 else jnp.minimum(block * ROWS, rows - ROWS), ROWS)

        @pl.when(number < used[0])
        def _() -> None:
            its_steps = jnp.minimum(per_split, steps - first_step)
            share = _Place(pl.ds(number * tile, tile), (owners[number], its_rows), first_step, its_steps)
            gpu.store(refs[-1].at[split, number, pl.ds(block * ROWS, ROWS)], kernel(gpu, depth, share, *refs[:-1]))

    # Eight 16-bit sums are too narrow for a swizzle.
    sums = jax.ShapeDtypeStruct((splits, tiles, blocks * ROWS, tile), jnp.float32 if splits > 1 or tile == 8 else dtype)
    call = gpu.launch("stack_product", body, (pl.cdiv(tiles, band), blocks, splits, band), sums)
    # At most, each tile reads a matrix of its own.
    with bytes_scope(tiles * stack.nbytes / stack.shape[0] + x.nbytes + sums.size * sums.dtype.itemsize):
        parts = call(used.astype(jnp.int32)[None], owners.astype(jnp.int32), *operands)
    products, whole = parts.sum(0).swapaxes(1, 2).reshape(tiles * tile, -1).astype(dtype), rows // ROWS * ROWS
    return jnp.concatenate([products[:, :whole], products[:, whole + -rows % ROWS :]], axis=1)


def _stages(gpu: Warpgroup, depth: int, *tiles: tuple[int, Ref]) -> int:
    """Each tile is a count of rows of an array. Leave room for three programs on a multiprocessor."""
    size = sum(rows * depth * ref.dtype.itemsize for rows, ref in tiles)
    fitting = shared_bytes(gpu.capability) // size
    return min(max(fitting // 4, 2), fitting, 4)


def _sweep_both(gpu: Warpgroup, depth: int, place: _Place, x: Ref, stack: Ref, step: Any, **more: Any) -> Array:
    def visited(index: Array) -> list[list[Ref]]:
        columns = pl.ds((place.first_step + index) * depth, depth)
        return [[stack.at[*place.rows, columns]], [x.at[place.tokens, columns]]]

    stages = _stages(gpu, depth, (ROWS, stack), (place.tokens.size, x))
    return gpu.sweep(place.steps, step, gpu.full((ROWS, place.tokens.size), 0), visited, stages, **more)


def _plain_sums(gpu: Warpgroup, depth: int, place: _Place, x: Ref, stack: Ref) -> Array:
    def step(_: Array, tiles: Any, __: None, total: Array) -> Array:
        return gpu.multiply(total, tiles[0], tiles[1], transposed=True)

    return _sweep_both(gpu, depth, place, x, stack, step)


def _fp8_sums(gpu: Warpgroup, depth: int, place: _Place, x: Ref, x_scales: Ref, codes: Ref, scales: Ref) -> Array:
    """The tensor cores sum FP8 products coarsely, so each step's sum is scaled and added in fp32."""
    shape, steps_per_block = (ROWS, place.tokens.size), codes.shape[2] // scales.shape[2] // depth

    def scales_of(index: Array) -> tuple[Array, Array]:
        block = jax.lax.div(place.first_step + index, steps_per_block)
        return gpu.vector(scales.at[*place.rows, block], 0), gpu.vector(x_scales.at[block, place.tokens], 1)

    def step(_: Array, tiles: Any, loaded: tuple[Array, Array], total: Array) -> Array:
        sums = gpu.multiply(None, tiles[0], tiles[1], transposed=True)
        return total + sums * spread(fp32_scales(loaded[0]), shape) * spread(loaded[1], shape, 1)

    return _sweep_both(gpu, depth, place, x, codes, step, load=scales_of)


def _depth(weight: Packed, tile: int) -> int:
    """Return the columns of one step: up to 128 bytes of each row, with fewer where many tokens fill shared memory."""
    bits, columns = weight.scheme.format.bits, weight.shape[-1] + weight.padding
    wanted = max(128 if bits == 8 or tile > 32 else 256, 256 // bits)
    return min(wanted, 1 << (columns.bit_length() - 1))


def _in_planes(x: Array, depth: int, per_word: int) -> Array:
    """Order each step's inputs as its codes are unpacked: first those that meet each word's first code, and so on.

    The last step overlaps the one before it, and gets zeros there.
    """
    whole, overlap = x.shape[1] // depth * depth, -x.shape[1] % depth
    x = jnp.concatenate([x[:, :whole], jnp.zeros((len(x), overlap), x.dtype), x[:, whole:]], axis=1)
    return x.reshape(len(x), -1, depth // per_word, per_word).swapaxes(2, 3).reshape(x.shape)


def _unpacked_sums(
    scheme: Scheme, gpu: Warpgroup, depth: int, place: _Place, x: Ref, codes: Ref, scales: Ref, zeros: Ref
) -> Array:
    bits, block = scheme.format.bits, scheme.block_size
    width, last = depth * bits // 8, codes.shape[2] * 8 // bits - depth
    blocks = 1 if scales.shape[2] == 1 else max(depth // block, 1)

    def load(index: Array) -> Any:
        """Codes and scales go straight to registers, since the TMA needs rows of a multiple of 16 bytes."""
        column = jnp.minimum((place.first_step + index) * depth, last)
        start, first_block = pl.multiple_of(jax.lax.div(column, 8 // bits), 8), jax.lax.div(column, block)
        by_block = [
            [gpu.vector(ref.at[*place.rows, first_block + number], 0) for number in range(blocks)]
            for ref in (scales, zeros)
            if ref is not None
        ]
        return unpacking.as_words(unpacking.load_bytes(codes.at[*place.rows, pl.ds(start, width)])), by_block

    def by_word(by_block: list[Array]) -> Array:
        """A layout's tiles are 8 columns wide, so narrower blocks share one."""
        words = width // 4 // blocks
        shape = ROWS, max(words, 8)
        parts: list[Array] = []
        for number, vector in enumerate(by_block):
            if offset := number * words % 8:
                parts[-1] = jnp.where(gpu.iota(shape, 1) < offset, parts[-1], spread(vector, shape))
            else:
                parts.append(spread(vector, shape))
        return jnp.concatenate(parts, axis=1)

    def step(_: Array, tiles: Any, loaded: Any, total: Array) -> Array:
        words, (its_scales, *its_zeros) = loaded
        planes, offset = unpacking.levels_of(scheme.format, words)
        scale = by_word(list(map(fp32_scales, its_scales)))
        zero = by_word([fp32_zeros(zero) + offset for zero in its_zeros[0]]) if its_zeros else offset
        centred = [plane - zero for plane in planes] if its_zeros or offset else planes
        values = jnp.concatenate([(plane * scale).astype(x.dtype) for plane in centred], axis=1)
        return gpu.multiply(total, values, tiles[0], transposed=True)

    def visited(index: Array) -> list[list[Ref]]:
        return [[x.at[place.tokens, pl.ds((place.first_step + index) * depth, depth)]]]

    stages = _stages(gpu, depth, (place.tokens.size, x))
    return gpu.sweep(place.steps, step, gpu.full((ROWS, place.tokens.size), 0), visited, stages, load=load)
