"""Send each token through its chosen experts, wherever they lie."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, Int

from elm.ops.matmul.stored import Indexed, Stored, dividing_shape
from elm.ops.moe.grouped_matmul import grouped_matmul
from elm.ops.residuals import keep
from elm.ops.runtime import Runtime

# The outputs of the projections before the last -> the input of the last
Activation = Callable[..., Array]


class Experts(NamedTuple):
    weights: list[Stored]
    """The gate projection if there is one, the up projection, and the down projection."""
    biases: list[Array]
    """None, or one for each projection but the last."""


def mix_experts(
    x: Float[Array, "batch seq embed"],
    choices: Int[Array, "batch seq top_k"],
    shares: Float[Array, "batch seq top_k"],
    experts: Experts,
    activation: Activation,
    runtime: Runtime,
    scales_inputs: bool = False,
) -> Float[Array, "batch seq embed"]:
    """Each device applies its experts to its ep group's tokens."""
    weights, biases = experts
    layout = runtime.layout
    tokens = layout.spec(("batch", "seq", None), x.shape)
    ep, _, tp = layout.spec(("experts", None, "mlp"), dividing_shape(weights[-1]))
    exchanged = ep is not None and tokens[0] is not None

    def mix_shard(x: Array, choices: Array, shares: Array, weights: list[Stored], biases: list[Array]) -> Array:
        if exchanged:
            x, choices, shares = jax.lax.all_gather((x, choices, shares), ep, tiled=True)
        if ep is not None:
            choices -= jax.lax.axis_index(ep) * weights[0].shape[0]
        flat = (part.reshape(-1, part.shape[-1]) for part in (x, choices, shares))
        mixed = _mix(weights, biases, activation, scales_inputs, _one_device(runtime), *flat).reshape(x.shape)
        if ep is not None:
            mixed = jax.lax.psum_scatter(mixed, ep, tiled=True) if exchanged else jax.lax.psum(mixed, ep)
        return mixed if tp is None else jax.lax.psum(mixed, tp)

    def spec(split: tuple[Any, ...], part: Array) -> PartitionSpec:
        return PartitionSpec(*[None] * (part.ndim - 3), *split) if part.ndim else PartitionSpec()

    splits = [(ep, tp, None)] * (len(weights) - 1) + [(ep, None, tp)]
    parts = [jax.tree.map(partial(spec, split), weight) for split, weight in zip(splits, weights, strict=True)]
    mix = layout.on_shards(mix_shard, (tokens, tokens, tokens, parts, PartitionSpec(ep, tp)), tokens)
    return mix(x.astype(runtime.activation_dtype), choices, shares, list(weights), list(biases))


def _mix(
    weights: Sequence[Stored],
    biases: Sequence[Array],
    activation: Activation,
    scales_inputs: bool,
    runtime: Runtime,
    x: Float[Array, "tokens embed"],
    choices: Int[Array, "tokens top_k"],
    shares: Float[Array, "tokens top_k"],
) -> Float[Array, "tokens embed"]:
    """A choice outside these experts adds nothing."""
    count = weights[0].shape[0]
    experts = jnp.where(choices < 0, count, choices).clip(max=count).ravel()
    order, sizes = jnp.argsort(experts), jnp.bincount(experts, length=count + 1)[:count]

    def multiply(rows: Array, weight: Stored) -> Array:
        product = grouped_matmul(rows, weight, sizes, runtime)
        return product if isinstance(weight, Indexed) else keep(product, runtime.dtype)

    rows = x[order // choices.shape[1]]
    projected = [multiply(rows, weight) for weight in weights[:-1]]
    if scales_inputs:
        projected = [product * shares.ravel()[order, None] for product in projected]
    if biases:
        owners = experts[order].clip(max=count - 1)
        projected = [product + bias[owners] for product, bias in zip(projected, biases, strict=True)]
    outputs = multiply(activation(*projected), weights[-1])[jnp.argsort(order)].reshape(*choices.shape, -1)
    return (outputs if scales_inputs else outputs * shares[..., None]).sum(1)


def _one_device(runtime: Runtime) -> Runtime:
    """Within a shard, products are those of a single device."""
    mesh = runtime.layout.mesh
    single = Mesh(mesh.devices[(slice(1),) * mesh.devices.ndim], mesh.axis_names)
    return replace(runtime, layout=replace(runtime.layout, mesh=single))
