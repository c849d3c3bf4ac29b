"""Rounding that makes up for each column's error in the columns after it: GPTQ (Frantar et al., 2023).

It also makes up for what earlier layers' rounding did to the inputs, as in QEP (Arai and Ichikawa, 2025).
Columns are taken block by block, so the result is stored like any other packed weight.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from elm.quant.format import E8M0, in_units
from elm.quant.packed import Packed, Scheme, fp32_scales, from_codes

# Multiples of the format's own scale. Each block is rounded with all of them, and keeps the best.
_TRIALS = (1.0, 0.96, 0.92, 0.88, 0.84, 0.8, 1.04, 1.08)
_DAMPING = 0.01

_dot = partial(jnp.matmul, precision="highest")


class Moments(NamedTuple):
    """The second moments of a layer's inputs."""

    gram: Float[Array, "... in in"]
    drift: Float[Array, "... in in"]
    """The inputs' error against the full-precision model, times the inputs."""
    tokens: Float[Array, "..."]


class Feedback(NamedTuple):
    """How errors pass between columns, in the order in which those are rounded."""

    order: Int[Array, "blocks block"]
    shares: Float[Array, "blocks block in"]
    """For each column, how much it takes on of each earlier column's error."""
    costs: Float[Array, "blocks block"]
    """The cost of each column's remaining squared error."""
    correction: Float[Array, "in in"]
    """The least-squares map from the inputs to their error."""


@partial(jax.jit, static_argnums=1)
def feedback_of(moments: Moments, block_size: int) -> Feedback:
    columns = len(moments.gram)
    gram = jnp.pad(moments.gram, (0, -columns % block_size))
    power = jnp.diag(gram)
    # The strongest inputs go first, while most columns are left to make up for them.
    in_blocks = power.reshape(-1, block_size)
    order = jnp.argsort(-in_blocks) + block_size * jnp.arange(len(in_blocks))[:, None]
    order = order[jnp.argsort(-in_blocks.sum(-1))]
    # Each column is damped by its own power, since a few are a million times the others. Few tokens show chance
    # correlations, and so are trusted less.
    spread = jnp.sqrt(power + 1e-3 * jnp.median(power) + 1e-12 * power.max() + 1e-30)
    damping = _DAMPING + 0.5 * columns / jnp.maximum(moments.tokens, 1)
    correlation = gram / spread / spread[:, None] + damping * jnp.eye(len(gram))
    backwards = order.ravel()[::-1]
    root = (jnp.linalg.cholesky(correlation[backwards][:, backwards]) * spread[backwards, None])[::-1, ::-1]
    drift = jnp.pad(moments.drift, (0, len(gram) - columns))[:, order.ravel()]
    solved = jax.scipy.linalg.cho_solve((root[::-1, ::-1], True), drift.T[::-1])
    correction = solved[jnp.argsort(backwards)].T[:columns, :columns]
    shares = jnp.triu(root / jnp.diag(root), 1).T
    costs = jnp.square(jnp.diag(root)).reshape(order.shape)
    return Feedback(order, shares.reshape(*order.shape, -1), costs, correction)


@partial(jax.jit, static_argnums=2)
def pack_with_feedback(weight: Float[Array, "out in"], feedback: Feedback, scheme: Scheme) -> Packed:
    (rows, columns), (blocks, size) = weight.shape, feedback.order.shape
    weight = weight.astype(jnp.float32)
    ordered = jnp.pad(weight + _dot(weight, feedback.correction), ((0, 0), (0, blocks * size - columns))).T[
        feedback.order
    ]

    def round_block(errors: Array, step: tuple[Array, ...]) -> tuple[Array, tuple]:
        number, block, order, shares, costs = step
        targets = block + _dot(shares, errors)
        within = jax.lax.dynamic_slice_in_dim(shares, number * size, size, axis=1)
        codes, scales, zeros, values = _best_rounding(block, targets, within, costs, order < columns, scheme)
        return jax.lax.dynamic_update_slice_in_dim(errors, block - values, number * size, 0), (codes, scales, zeros)

    steps = jnp.arange(blocks), ordered, feedback.order, feedback.shares, feedback.costs
    _, (codes, scales, zeros) = jax.lax.scan(round_block, jnp.zeros((blocks * size, rows)), steps)
    codes = codes.reshape(-1, rows)[jnp.argsort(feedback.order.ravel())].T
    scales, zeros = jax.tree.map(lambda part: part[jnp.argsort(feedback.order[:, 0])].T, (scales, zeros))
    return from_codes(codes, scales, zeros, scheme, columns)


def _best_rounding(
    block: Float[Array, "block out"],
    targets: Float[Array, "block out"],
    shares: Float[Array, "block block"],
    costs: Float[Array, " block"],
    real: Bool[Array, " block"],
    scheme: Scheme,
) -> tuple[Array, Array, Array | None, Array]:
    """Return the codes, scales, zero points and values. `targets` include the errors of earlier blocks."""
    form = scheme.format
    assert form.encode is not None
    _, base_scales, base_zeros = form.encode(targets.T, real)
    zeros = None if base_zeros is None else base_zeros[:, 0]
    shift = 0 if zeros is None else zeros.astype(jnp.float32)
    scales = base_scales.T
    if scheme.scale_dtype != E8M0 and form.bits < 8:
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
