"""Experts on a GPU or a TPU. Under `ep`, rows travel to their experts' devices and back.

Each device numbers the rows that it is to get: by expert, then by sender, with each group's padding. A round serves
as many of them as a buffer holds. Skewed routing thus takes more rounds, and neither drops a row nor takes more memory.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jaxtyping import Array, Float, Int

from elm.ops.common import T, starts
from elm.ops.matmul.stored import Indexed, Stored
from elm.ops.moe.grouped_matmul import choose_tiling, grouped_matmul
from elm.ops.moe.groups import Groups, Permutation, Tiling, combine, dispatch, sort_by_expert
from elm.ops.moe.weights import Choices, ExpertWeights, Shares, Tokens
from elm.ops.runtime import Runtime
from elm.ops.scopes import keep, trips_scope

# The buffer's rows, as a multiple of those that balanced routing brings.
CAPACITY_FACTOR = 1.5

Rows = tuple[Array, ...]
Counts = Int[Array, "senders receivers experts"]


class Exchange(NamedTuple):
    axis: tuple[str, ...]
    tiling: Tiling
    apply: Callable[[Rows, ExpertWeights, Groups], Array]
    """Applies one device's experts. Its result is shaped like the first of the rows."""

    @property
    def capacity(self) -> int:
        return self.tiling.max_rows(round(CAPACITY_FACTOR * self.tiling.balanced_rows))


class _Round(NamedTuple):
    axis: tuple[str, ...]
    capacity: int
    groups: Groups
    sizes: Counts
    at_sender: Counts
    at_receiver: Counts

    def send(self, rows: Array) -> Array:
        buffer = jnp.zeros((self.capacity, rows.shape[1]), rows.dtype)
        return self._move(rows, buffer, self.at_sender, self.at_receiver, self.sizes)

    def send_back(self, rows: Array, buffer: Array) -> Array:
        return self._move(
            rows, buffer, *(part.swapaxes(0, 1) for part in (self.at_receiver, self.at_sender, self.sizes))
        )

    @jax.named_scope("all_to_all")
    def _move(self, rows: Array, buffer: Array, sources: Array, targets: Array, sizes: Array) -> Array:
        device = jax.lax.axis_index(self.axis)
        slices = (part.ravel() for part in (sources[device], sizes[device], targets[device], sizes[:, device]))
        return jax.lax.ragged_all_to_all(rows, buffer, *slices, axis_name=self.axis)


def apply_remotely(exchange: Exchange, rows: Rows, experts: ExpertWeights, sizes: Int[Array, "all_experts"]) -> Array:
    """`rows` are sorted by expert, with `sizes` of them for each."""
    counts = jax.lax.all_gather(sizes.reshape(-1, experts.count), exchange.axis)
    return _in_rounds(exchange, rows, experts, counts)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _in_rounds(exchange: Exchange, rows: Rows, experts: ExpertWeights, counts: Counts) -> Array:
    def serve(round_: _Round, outputs: Array) -> Array:
        received = tuple(map(round_.send, rows))
        return round_.send_back(exchange.apply(received, experts, round_.groups), outputs)

    return _each_round(serve, exchange, counts, jnp.zeros_like(rows[0]))


def _forward(exchange: Exchange, rows: Any, experts: Any, counts: Any) -> tuple[Array, tuple]:
    trained = {index: leaf.value for index, leaf in enumerate(jax.tree.leaves(experts)) if leaf.perturbed}
    arguments = custom_vjp_primal_tree_values((rows, experts, counts))
    return _in_rounds.fun(exchange, *arguments), (*arguments, trained)


def _backward(exchange: Exchange, saved: tuple, cotangent: Array) -> tuple[Rows | None, ExpertWeights | None, None]:
    """The number of rounds is dynamic, so no residuals are saved and each round is recomputed."""
    rows, experts, counts, trained = saved
    if isinstance(cotangent, SymbolicZero):
        return None, None, None
    leaves, structure = jax.tree.flatten(experts)

    def serve(round_: _Round, sums: tuple[Rows, dict[int, Array]]) -> tuple[Rows, dict[int, Array]]:
        @partial(jax.checkpoint, prevent_cse=False)
        def apply(received: Rows, trained: dict[int, Array]) -> Array:
            whole = jax.tree.unflatten(structure, [trained.get(index, leaf) for index, leaf in enumerate(leaves)])
            return exchange.apply(received, whole, round_.groups)

        _, back = jax.vjp(apply, tuple(map(round_.send, rows)), trained)
        d_received, d_trained = back(round_.send(cotangent))
        return tuple(map(round_.send_back, d_received, sums[0])), jax.tree.map(jnp.add, sums[1], d_trained)

    d_rows, d_trained = _each_round(serve, exchange, counts, jax.tree.map(jnp.zeros_like, (rows, trained)))
    return d_rows, jax.tree.unflatten(structure, map(d_trained.get, range(len(leaves)))), None


_in_rounds.defvjp(_forward, _backward, symbolic_zeros=True)


def _each_round(serve: Callable[[_Round, T], T], exchange: Exchange, counts: Counts, state: T) -> T:
    """All devices have all `counts`, and so agree on the rounds."""
    axis, tiling, capacity = exchange.axis, exchange.tiling, exchange.capacity
    group_sizes = tiling.padded(counts.sum(0))
    group_starts = starts(group_sizes, axis=1)
    at_sender = starts(counts.reshape(len(counts), -1), axis=1).reshape(counts.shape)
    at_receiver = group_starts + starts(counts)

    def serve_round(number: Array, state: T) -> T:
        def within(first: Array, size: Array) -> tuple[Array, Array]:
            """Return the offset and size of the part of a run of rows that falls in this round's buffer."""
            start, end = ((edge - number * capacity).clip(0, capacity) for edge in (first, first + size))
            return start, end - start

        offsets, sizes = within(at_receiver, counts)
        sent_before = (number * capacity - at_receiver).clip(0, counts)
        groups = Groups(within(group_starts, group_sizes)[1][jax.lax.axis_index(axis)], tiling)
        return serve(_Round(axis, capacity, groups, sizes, at_sender + sent_before, offsets), state)

    rounds = -(-group_sizes.sum(1).max() // capacity)
    with trips_scope(1):
        return jax.lax.fori_loop(0, rounds, serve_round, state)


def mix(x: Tokens, choices: Choices, shares: Shares, experts: ExpertWeights, runtime: Runtime, ways: int) -> Tokens:
    """These experts are one of `ways` shares of all. A choice outside them adds nothing."""
    tiling = choose_tiling(experts.matrices, choices.size / ways, runtime)
    permutation, sizes = sort_by_expert(choices, tiling)
    groups = Groups(tiling.padded(sizes), tiling)
    return combine(_apply_experts(runtime, _rows(x, shares, permutation), experts, groups), permutation)


def mix_across(
    x: Array, choices: Array, shares: Array, experts: ExpertWeights, runtime: Runtime, axis: tuple[str, ...]
) -> Array:
    """Do as `mix` does, where each device along `axis` has its own tokens and experts."""
    unpadded = Tiling(1, experts.count * jax.lax.axis_size(axis), choices.size)
    permutation, sizes = sort_by_expert(choices, unpadded)
    exchange = Exchange(axis, choose_tiling(experts.matrices, choices.size, runtime), partial(_apply_experts, runtime))
    return combine(apply_remotely(exchange, _rows(x, shares, permutation), experts, sizes), permutation)


def _rows(x: Array, shares: Array, permutation: Permutation) -> Rows:
    return dispatch(x, permutation), dispatch(shares.reshape(-1, 1), permutation.by_choice())


def _apply_experts(runtime: Runtime, rows: Rows, experts: ExpertWeights, groups: Groups) -> Array:
    x, shares = rows

    def multiply(rows: Array, weight: Stored) -> Array:
        return grouped_matmul(rows, weight, groups, runtime)

    def multiply_and_keep(rows: Array, weight: Stored) -> Array:
        product = multiply(rows, weight)
        return product if isinstance(weight, Indexed) else keep(product, runtime.dtype)

    with jax.named_scope("gate_up"):
        products = experts.project(multiply_and_keep, x)
    projected = []
    for index, product in enumerate(products):
        product = product.astype(jnp.float32) * (shares if experts.scales_inputs else 1)
        projected.append(_with_bias(product, experts.biases[index], groups) if experts.biases else product)
    # Scale before the last product, so that the backward pass does not need that product's result.
    inner = experts.activation(*projected) * (1 if experts.scales_inputs else shares)
    with jax.named_scope("down"):
        return experts.project_down(multiply, inner.astype(x.dtype))


def _with_bias(rows: Array, biases: Float[Array, "experts out"], groups: Groups) -> Array:
    """Add the biases. Tiles past the last group get none, so their content stays out of the gradient."""
    by_tile = biases.astype(rows.dtype).at[groups.owners(len(rows))].get(mode="fill", fill_value=0)
    return (rows.reshape(len(by_tile), -1, rows.shape[1]) + by_tile[:, None]).reshape(rows.shape)
