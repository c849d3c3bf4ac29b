"""Apply a costly function of single tokens, such as the lm_head, in chunks and only to chosen tokens.

The chosen tokens of each device are moved to the front, and a loop runs over as many chunks as they fill. Shapes stay
fixed while the cost follows the count. Such a loop has no transpose, so the gradients are written out.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jaxtyping import Array, Float, PyTree

from elm.ops.common import Hidden, T, TokenMask
from elm.ops.scopes import trips_scope
from elm.parallel.mesh import Layout

# (weights, hidden [groups, chunk, embed], extras [groups, chunk, ...]) -> [groups, chunk]
TokenFunction = Callable[[PyTree, Array, PyTree], Array]

# Each chunk accumulates a whole gradient of the lm_head, so small chunks are slow. Large ones take more memory.
CHUNK_TOKENS = {"cpu": 256, "gpu": 4096, "tpu": 2048}


@jax.named_scope("loss")
def map_tokens(
    function: TokenFunction, weights: PyTree, hidden: Hidden, extras: PyTree, chosen: TokenMask, layout: Layout
) -> Float[Array, "batch seq"]:
    """Return the function's value at each chosen token, and 0 elsewhere. The backward pass recomputes each chunk."""
    order, size, tokens = _chosen_first((hidden, extras, chosen), chosen, layout)
    values = _map(function, size, weights, *tokens)
    return jnp.take_along_axis(values, jnp.argsort(order), axis=1).reshape(chosen.shape)


@jax.named_scope("loss")
def sum_tokens(
    function: TokenFunction, weights: PyTree, hidden: Hidden, extras: PyTree, chosen: TokenMask, layout: Layout
) -> Float[Array, ""]:
    """Return `map_tokens(...).sum()` a quarter cheaper, by taking each chunk's gradient with its logits at hand."""
    _, size, tokens = _chosen_first((hidden, extras, chosen), chosen, layout)
    return _sum(function, size, weights, *tokens)


def _chosen_first(tokens: PyTree, chosen: Array, layout: Layout) -> tuple[Array, int, PyTree]:
    groups = layout.ways("batch") if len(chosen) % layout.ways("batch") == 0 else 1
    order = jnp.argsort(~chosen.reshape(groups, -1), stable=True)
    size = min(CHUNK_TOKENS[layout.platform], order.shape[1])

    def arrange(x: Array) -> Array:
        x = jax.vmap(lambda group, places: group[places])(x.reshape(*order.shape, *x.shape[2:]), order)
        x = jnp.pad(x, [(0, 0), (0, -order.shape[1] % size)] + [(0, 0)] * (x.ndim - 2))
        return layout.constrain(x, "batch", *[None] * (x.ndim - 1))

    return order, size, jax.tree.map(arrange, tokens)


def _over_chunks(chosen: Array, size: int, visit: Callable[[Array, T], T], start: T) -> T:
    count = -(-chosen.sum(1).max() // size)
    with trips_scope(chosen.shape[1] // size):
        return jax.lax.fori_loop(0, count, visit, start)


def _chunk(tokens: PyTree, index: Array, size: int) -> PyTree:
    return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, index * size, size, axis=1), tokens)


def _values(function: TokenFunction, size: int, weights: PyTree, hidden: Array, extras: PyTree, chosen: Array) -> Array:
    def add_chunk(index: Array, values: Array) -> Array:
        chunk = function(weights, *_chunk((hidden, extras), index, size))
        return jax.lax.dynamic_update_slice_in_dim(values, chunk, index * size, axis=1)

    values = _over_chunks(chosen, size, add_chunk, jnp.zeros(chosen.shape, jnp.float32))
    return jnp.where(chosen, values, 0)


def _split_perturbed(weights: PyTree) -> tuple[PyTree, PyTree]:
    """Return the weights that need a gradient and the others, each with None in the other's places."""
    return (
        jax.tree.map(lambda leaf: leaf.value if leaf.perturbed else None, weights),
        jax.tree.map(lambda leaf: None if leaf.perturbed else leaf.value, weights),
    )


def _gradients(
    function: TokenFunction,
    size: int,
    weights: tuple[PyTree, PyTree],
    tokens: tuple[Array, PyTree, Array],
    cotangent: Array,
) -> tuple[Array, PyTree, Array]:
    """Return the sum of the values times `cotangent`, and its gradients for the perturbed weights and `hidden`."""
    perturbed, frozen = weights
    hidden, extras, chosen = tokens

    def weighted_sum(perturbed: PyTree, hidden: Array, extras: PyTree, chosen: Array, cotangent: Array) -> Array:
        joined = jax.tree.map(lambda a, b: b if a is None else a, perturbed, frozen, is_leaf=lambda x: x is None)
        return jnp.where(chosen, function(joined, hidden, extras) * cotangent, 0).sum()

    def add_chunk(index: Array, sums: tuple[Array, PyTree, Array]) -> tuple[Array, PyTree, Array]:
        chunk = _chunk((hidden, extras, chosen, cotangent), index, size)
        value, (d_weights, d_hidden) = jax.value_and_grad(weighted_sum, (0, 1))(perturbed, *chunk)
        return (
            sums[0] + value,
            jax.tree.map(jnp.add, sums[1], d_weights),
            jax.lax.dynamic_update_slice_in_dim(sums[2], d_hidden, index * size, axis=1),
        )

    zeros = jax.tree.map(jnp.zeros_like, (jnp.float32(0), perturbed, hidden))
    return _over_chunks(chosen, size, add_chunk, zeros)


_map = jax.custom_vjp(_values, nondiff_argnums=(0, 1))


def _map_forward(function: TokenFunction, size: int, weights: PyTree, *tokens: PyTree) -> tuple[Array, PyTree]:
    plain_weights, tokens = custom_vjp_primal_tree_values((weights, tokens))
    return _values(function, size, plain_weights, *tokens), (_split_perturbed(weights), tokens)


def _map_backward(function: TokenFunction, size: int, saved: PyTree, cotangent: Array) -> tuple[PyTree, ...]:
    if isinstance(cotangent, SymbolicZero):
        return None, None, None, None
    weights, tokens = saved
    return *_gradients(function, size, weights, tokens, cotangent)[1:], None, None


_map.defvjp(_map_forward, _map_backward, symbolic_zeros=True)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _sum(function: TokenFunction, size: int, weights: PyTree, *tokens: PyTree) -> Array:
    return _values(function, size, weights, *tokens).sum()


def _sum_forward(function: TokenFunction, size: int, weights: PyTree, *tokens: PyTree) -> tuple[Array, PyTree]:
    hidden, extras, chosen = custom_vjp_primal_tree_values(tokens)
    ones = jnp.ones(chosen.shape, jnp.float32)
    total, *gradients = _gradients(function, size, _split_perturbed(weights), (hidden, extras, chosen), ones)
    return total, gradients


def _sum_backward(function: TokenFunction, size: int, gradients: PyTree, cotangent: Array) -> tuple[PyTree, ...]:
    return *jax.tree.map(lambda gradient: (gradient * cotangent).astype(gradient.dtype), gradients), None, None


_sum.defvjp(_sum_forward, _sum_backward, symbolic_zeros=True)
