"""Rounding that needs only a few hundred inputs, and is far cheaper than GPTQ.

The inputs' second moments are modelled as a diagonal plus a few strong directions, such as their mean and the massive
activations of a sequence's first token. The diagonal weights the search for each block's scale. Each block also makes
up for the error of the blocks before it along those directions, which is GPTQ by blocks with a low-rank Hessian.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from elm.quant.format import in_units
from elm.quant.packed import Packed, Scheme, from_codes

_RANK = 16
# A few tokens miss inputs that other text excites, so each input gains this share of the median power.
_FLOOR = 0.5
# The share of an input's power that is never taken to be explained by the directions.
_DAMPING = 0.1
# The trials of an int4 block: how many steps its range spans, and how far the grid is from its middle.
_TRIALS = np.stack([np.linspace(14.6, 16.6, 8), [0, -0.3, 0.2, -0.1, 0.4, 0.1, -0.2, 0.3]], 1, dtype=np.float32)

_dot = partial(jnp.matmul, precision="highest")


class Sketch(NamedTuple):
    """How errors pass between blocks. All but `order` are in the order in which the blocks are rounded."""

    order: Int[Array, " blocks"]
    directions: Float[Array, "blocks rank block"]
    shares: Float[Array, "blocks rank block"]
    """How much each column takes on of the earlier blocks' error along each direction."""
    costs: Float[Array, "blocks block"]
    """The cost of each column's squared error, after later blocks have made up for what they can."""


def _strongest(gram: Float[Array, "tokens tokens"]) -> Float[Array, "tokens rank"]:
    """Return an orthonormal basis near the top eigenvectors, by subspace iteration, which is faster than `eigh`."""
    start = jnp.asarray(np.random.default_rng(0).standard_normal((len(gram), min(_RANK, len(gram))), np.float32))
    return jax.lax.fori_loop(0, 4, lambda _, basis: jnp.linalg.qr(_dot(gram, basis))[0], start)


@partial(jax.jit, static_argnums=1)
def sketch_of(inputs: Float[Array, "tokens in"], block_size: int) -> Sketch:
    x = inputs / jnp.maximum(jnp.abs(inputs).max(), 1e-30)
    power = jnp.square(x).sum(0)
    power += _FLOOR * jnp.median(power) + 1e-8
    directions = _dot(_strongest(_dot(x, x.T)).T, x)
    rest = (power - jnp.square(directions).sum(0)).clip(min=0) + _DAMPING * power

    def in_blocks(array: Array) -> Array:
        padded = jnp.pad(array, ((0, 0), (0, -len(power) % block_size)))
        return padded.reshape(len(array), -1, block_size).swapaxes(0, 1)

    # The strongest inputs go first, while most blocks are left to make up for them.
    order = jnp.argsort(-in_blocks(power[None]).sum((1, 2)))
    directions, eased, rest = (in_blocks(part)[order] for part in (directions, directions / rest, rest[None]))
    # By Woodbury's identity, the blocks from each one on need only a solve of the rank's size.
    own = _dot(eased, directions.mT)
    onward = jax.lax.cumsum(jnp.concatenate([own, jnp.eye(len(own[0]))[None]]), reverse=True)
    inverse = jnp.linalg.inv(onward)
    costs = rest[:, 0] + (directions * _dot(inverse[1:], directions)).sum(1).clip(min=0)
    return Sketch(order, directions, _dot(inverse[:-1], eased), costs)


@partial(jax.jit, static_argnums=2)
def pack_with_sketch(weight: Float[Array, "out in"], sketch: Sketch, scheme: Scheme) -> Packed:
    """`scheme` must be int4, with its zero points in sixteenths."""
    (rows, columns), size = weight.shape, scheme.block_size
    blocks = jnp.pad(weight, ((0, 0), (0, -columns % size))).T.reshape(-1, size, rows)

    def round_block(errors: Float[Array, "rank out"], step: Sketch) -> tuple[Array, tuple[Array, ...]]:
        block = blocks[step.order].astype(jnp.float32)
        target = block + _dot(step.shares.T, errors)
        scales, zeros = weighted_int4(target, step.costs)
        codes = jnp.round(in_units(target, scales) + zeros).clip(0, 15)
        errors += _dot(step.directions, block - (codes - zeros) * scales)
        return errors, (codes.astype(jnp.uint8), scales.astype(jnp.bfloat16), zeros)

    _, parts = jax.lax.scan(round_block, jnp.zeros((sketch.shares.shape[1], rows)), sketch)
    codes, scales, zeros = (part[jnp.argsort(sketch.order)].reshape(-1, rows).T for part in parts)
    return from_codes(codes, scales, zeros, scheme, columns)


def weighted_int4(block: Float[Array, "block out"], costs: Float[Array, " block"]) -> tuple[Array, Array]:
    """Return the scales, and the zero points in whole sixteenths, of the least weighted squared error.

    A zero point between two levels lets the grid meet a costly weight exactly, however small that weight is.
    """
    low, high = block.min(0).clip(max=0), block.max(0).clip(min=0)
    span, mean = high - low, partial(_dot, costs / costs.sum().clip(min=1e-30))
    units, middle = block * in_units(jnp.ones_like(span), span), in_units((high + low) / 2, span)

    def attempt(best: tuple[Array, ...], trial: Array) -> tuple[tuple[Array, ...], None]:
        steps, zeros = trial[0], 7.5 - middle * trial[0] + trial[1]
        levels = jnp.round(units * steps + zeros).clip(0, 15) - zeros
        # The line is fitted to what rounding leaves, which keeps its digits when one column has nearly all the cost.
        left = units * steps - levels
        level, miss, norm, overlap, error = map(mean, (levels, left, levels * levels, levels * left, left * left))
        slope = (overlap - level * miss) / (norm - level * level + 1e-4)
        moved = jnp.round(16 * (zeros - (miss - slope * level) / (1 + slope))).clip(0, 255) / 16
        # The scale is fitted again, to the zero point as it is stored.
        by = moved - zeros
        overlap, error = overlap + by * (level - miss - by), error + by * (2 * miss + by)
        slope = overlap / (norm - by * (2 * level - by) + 1e-6)
        tried = (error - slope * overlap) / steps**2, (1 + slope) / steps, moved
        return tuple(jnp.where(tried[0] < best[0], new, old) for new, old in zip(tried, best, strict=True)), None

    start: tuple[Array, ...] = jnp.full_like(span, jnp.inf), jnp.zeros_like(span), jnp.zeros_like(span)
    (_, fitted, zeros), _ = jax.lax.scan(attempt, start, jnp.asarray(_TRIALS))
    return jax.lax.reduce_precision(fitted * span, exponent_bits=8, mantissa_bits=7), zeros
