"""Rounding that makes up for each column's error in the columns after it: GPTQ (Frantar et al., 2023).

It also makes up for part of what earlier layers' rounding did to the inputs, as in QEP (Arai and Ichikawa, 2025).
Columns are taken block by block, so the result is stored like any other packed weight.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from elm.quant.format import E8M0, in_units
from elm.quant.packed import Packed, Scheme, fp32_scales, from_codes
from elm.quant.sketch import weighted_int4

# Multiples of the format's own scale. A block with no zero point is rounded with all of them, and keeps the best.
_TRIALS = (1.0, 0.97, 0.94, 0.91, 0.88, 1.03, 1.06, 1.09)
_DAMPING = 0.05
# The samples miss inputs that other text excites, so each input gains this share of the median power.
_FLOOR = 0.25
# A block is rounded for at most this many rows at a time, so that their errors in all trials stay in a CPU's cache.
_ROWS = 256

_dot = partial(jnp.matmul, precision="highest")


class Moments(NamedTuple):
    """The second moments of a layer's inputs."""

    gram: Float[Array, "... in in"]
    drift: Float[Array, "... lost in"]
    """The inputs' error against the full-precision model, times the inputs.

    For a matrix with fewer outputs than inputs it may hold the error that this causes in the outputs, which is smaller.
    """
    tokens: Float[Array, "..."]


class Feedback(NamedTuple):
    """How errors pass between columns, in the order in which those are rounded."""

    order: Int[Array, "blocks block"]
    shares: Float[Array, "blocks block in"]
    """For each column, how much it takes on of each earlier column's error."""
    costs: Float[Array, "blocks block"]
    """The cost of each column's remaining squared error."""
    correction: Float[Array, "lost in"]
    """The shrunk least-squares map from the inputs to the error that `Moments.drift` holds."""


@partial(jax.jit, static_argnums=1)
def feedback_of(moments: Moments, block_size: int) -> Feedback:
    columns = len(moments.gram)
    gram = jnp.pad(moments.gram, (0, -columns % block_size))
    gram += _FLOOR * jnp.median(jnp.diag(moments.gram)) * jnp.eye(len(gram))
    power = jnp.diag(gram)
    # The strongest inputs go first, while most columns are left to make up for them.
    in_blocks = power.reshape(-1, block_size)
    order = jnp.argsort(-in_blocks) + block_size * jnp.arange(len(in_blocks))[:, None]
    order = order[jnp.argsort(-in_blocks.sum(-1))]
    # Each column is damped by its own power, since a few are a million times the others. Few tokens show chance
    # correlations, and so are trusted less.
    spread = jnp.sqrt(power + 1e-12 * power.max() + 1e-30)
    damping = _DAMPING + 1.5 * columns / jnp.maximum(moments.tokens, 1)
    correlation = gram / spread / spread[:, None] + damping * jnp.eye(len(gram))
    backwards = order.ravel()[::-1]
    root = (jnp.linalg.cholesky(correlation[backwards][:, backwards]) * spread[backwards, None])[::-1, ::-1]
    drift = jnp.pad(moments.drift, ((0, 0), (0, len(gram) - columns)))[:, order.ravel()]
    solved = jax.scipy.linalg.cho_solve((root[::-1, ::-1], True), drift.T[::-1])
    # A full correction fits the samples' noise, which harms other text. So half of it is made, or less on few tokens.
    correction = solved[jnp.argsort(backwards)].T[:, :columns] * 0.5 * moments.tokens / (moments.tokens + columns)
    shares = jnp.triu(root / jnp.diag(root), 1).T
    costs = jnp.square(jnp.diag(root)).reshape(order.shape)
    return Feedback(order, shares.reshape(*order.shape, -1), costs, correction)


@partial(jax.jit, static_argnums=2)
def pack_with_feedback(weight: Float[Array, "out in"], feedback: Feedback, scheme: Scheme) -> Packed:
    (rows, columns), (blocks, size) = weight.shape, feedback.order.shape
    weight = weight.astype(jnp.float32)
    weight += _dot(weight, feedback.correction) if len(feedback.correction) == columns else feedback.correction
    parts = -(-rows // _ROWS)
    ordered = jnp.pad(weight, ((0, -rows % parts), (0, blocks * size - columns))).T[feedback.order]

    def round_block(errors: Array, step: tuple[Array, ...]) -> tuple[Array, tuple]:
        number, block, order, shares, costs = step
        targets = block + _dot(shares, errors)
        within = jax.lax.dynamic_slice_in_dim(shares, number * size, size, axis=1)
        costs = jnp.where(order < columns, costs / costs.max(), 0)
        split = [array.reshape(size, parts, -1).swapaxes(0, 1) for array in (block, targets)]
        rounded = jax.lax.map(lambda part: _best_rounding(part[0], part[1], within, costs, scheme), split)
        codes, scales, zeros, values = jax.tree.map(_side_by_side, rounded)
        return jax.lax.dynamic_update_slice_in_dim(errors, block - values, number * size, 0), (codes, scales, zeros)

    steps = jnp.arange(blocks), ordered, feedback.order, feedback.shares, feedback.costs
    _, (codes, scales, zeros) = jax.lax.scan(round_block, jnp.zeros((blocks * size, ordered.shape[-1])), steps)
    codes = codes.reshape(blocks * size, -1)[jnp.argsort(feedback.order.ravel()), :rows].T
    scales, zeros = jax.tree.map(lambda part: part[jnp.argsort(feedback.order[:, 0]), :rows].T, (scales, zeros))
    return from_codes(codes, scales, zeros, scheme, columns)


def _side_by_side(parts: Array) -> Array:
    return jnp.moveaxis(parts, 0, -2).reshape(*parts.shape[1:-1], -1)


def _best_rounding(
    block: Float[Array, "block out"],
    targets: Float[Array, "block out"],
    shares: Float[Array, "block block"],
    costs: Float[Array, " block"],
    scheme: Scheme,
) -> tuple[Array, Array, Array | None, Array]:
    """Return the codes, scales, zero points and values. `targets` include the errors of earlier blocks.

    Padding has no cost.
    """
    form = scheme.format
    assert form.encode is not None
    if form.name == "int4":
        scales, shift = weighted_int4(targets, costs)
        scales, zeros = scales[None], shift
    else:
        scales, zeros, shift = form.encode(targets.T, costs > 0).scales.T, None, jnp.zeros(())
    if zeros is None and scheme.scale_dtype != E8M0 and form.bits < 8:
        kept = jnp.finfo(scheme.scale_dtype)
        scales = jax.lax.reduce_precision(scales * jnp.array(_TRIALS)[:, None], kept.nexp, kept.nmant)
    scales = scales.astype(scheme.scale_dtype)
    steps = fp32_scales(scales)

    def round_column(carry: tuple[Array, Array], column: Array) -> tuple[tuple[Array, Array], Array]:
        errors, loss = carry
        target = targets[column] + _dot(shares[column], errors).reshape(steps.shape)
        codes = form.round(in_units(target, steps) + shift)
        values = (form.decode(codes) - shift) * steps
        errors = errors.at[column].set((block[column] - values).ravel())
        return (errors, loss + costs[column] * jnp.square(target - values)), codes

    start = jnp.zeros((len(block), steps.size)), jnp.zeros(steps.shape)
    (errors, loss), codes = jax.lax.scan(round_column, start, jnp.arange(len(block)))
    best = loss.argmin(0), jnp.arange(block.shape[1])
    return codes[:, *best], scales[best], zeros, block - errors.reshape(codes.shape)[:, *best]
