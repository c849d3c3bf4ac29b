"""Experts on a GPU or a TPU: sort the rows into groups, multiply each group, and sum each token's rows."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from elm.ops.matmul.stored import Indexed, Stored
from elm.ops.moe.all_to_all import Exchange, Rows, apply_remotely
from elm.ops.moe.grouped_matmul import choose_tiling, grouped_matmul
from elm.ops.moe.groups import Groups, Tiling
from elm.ops.moe.permute import Permutation, combine, dispatch, sort_by_expert
from elm.ops.moe.weights import ExpertWeights
from elm.ops.residuals import keep
from elm.ops.runtime import Runtime


def mix(
    x: Float[Array, "tokens embed"],
    choices: Int[Array, "tokens top_k"],
    shares: Float[Array, "tokens top_k"],
    experts: ExpertWeights,
    runtime: Runtime,
    ways: int,
) -> Float[Array, "tokens embed"]:
    """These experts are one of `ways` shares of all. A choice outside them adds nothing."""
    tiling = choose_tiling(experts.matrices, choices.size / ways, runtime)
    permutation, sizes = sort_by_expert(choices, tiling)
    groups = Groups(tiling.padded(sizes), tiling)
    return combine(_apply(runtime, _rows(x, shares, permutation), experts, groups), permutation)


def mix_across(
    x: Array, choices: Array, shares: Array, experts: ExpertWeights, runtime: Runtime, axis: tuple[str, ...]
) -> Array:
    """As `mix`, where each device along `axis` has tokens and experts of its own."""
    unpadded = Tiling(1, experts.count * jax.lax.axis_size(axis), choices.size)
    permutation, sizes = sort_by_expert(choices, unpadded)
    exchange = Exchange(axis, choose_tiling(experts.matrices, choices.size, runtime), partial(_apply, runtime))
    return combine(apply_remotely(exchange, _rows(x, shares, permutation), experts, sizes), permutation)


def _rows(x: Array, shares: Array, permutation: Permutation) -> Rows:
    return dispatch(x, permutation), dispatch(shares.reshape(-1, 1), permutation.by_choice())


def _apply(runtime: Runtime, rows: Rows, experts: ExpertWeights, groups: Groups) -> Array:
    x, shares = rows

    def multiply(rows: Array, weight: Stored) -> Array:
        return grouped_matmul(rows, weight, groups, runtime)

    def multiply_and_keep(rows: Array, weight: Stored) -> Array:
        product = multiply(rows, weight)
        return product if isinstance(weight, Indexed) else keep(product, runtime.dtype)

    with jax.named_scope("gate_up"):
        products = experts.project(multiply_and_keep, x)
    projected = []
    for at, product in enumerate(products):
        product = product.astype(jnp.float32) * (shares if experts.scales_inputs else 1)
        projected.append(_with_bias(product, experts.biases[at], groups) if experts.biases else product)
    # Scaled before the last product, whose result the backward pass then does not need.
    inner = experts.activation(*projected) * (1 if experts.scales_inputs else shares)
    with jax.named_scope("down"):
        return experts.project_down(multiply, inner.astype(x.dtype))


def _with_bias(rows: Array, biases: Float[Array, "experts out"], groups: Groups) -> Array:
    """Tiles past the last group get none, so what they hold stays out of the gradient."""
    own = biases.astype(rows.dtype).at[groups.owners(len(rows))].get(mode="fill", fill_value=0)
    return (rows.reshape(len(own), -1, rows.shape[1]) + own[:, None]).reshape(rows.shape)
