"""Send each token through its chosen experts, wherever they lie."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, Int

from elm.ops.matmul.stored import Indexed, Stored, dividing_shape
from elm.ops.moe.grouped_matmul import grouped_matmul
from elm.ops.residuals import keep
from elm.ops.runtime import Runtime

# (gate, up) -> the input of the down projection
Glu = Callable[[Array, Array], Array]


def mix_experts(
    x: Float[Array, "batch seq embed"],
    choices: Int[Array, "batch seq top_k"],
    shares: Float[Array, "batch seq top_k"],
    weights: Sequence[Stored],
    glu: Glu,
    runtime: Runtime,
    biases: Sequence[Array] = (),
) -> Float[Array, "batch seq embed"]:
    """`weights` are the gate, up and down projections, and `biases` are those of the first two.

    Each device applies its experts to its ep group's tokens.
    """
    layout = runtime.layout
    tokens = layout.spec(("batch", "seq", None), x.shape)
    ep, _, tp = layout.spec(("experts", None, "mlp"), dividing_shape(weights[2]))
    exchanged = ep is not None and tokens[0] is not None

    def mix_shard(x: Array, choices: Array, shares: Array, weights: list[Stored], biases: list[Array]) -> Array:
        if exchanged:
            x, choices, shares = jax.lax.all_gather((x, choices, shares), ep, tiled=True)
        if ep is not None:
            choices -= jax.lax.axis_index(ep) * weights[0].shape[0]
        flat = (part.reshape(-1, part.shape[-1]) for part in (x, choices, shares))
        mixed = _mix(weights, biases, glu, _one_device(runtime), *flat).reshape(x.shape)
        if ep is not None:
            mixed = jax.lax.psum_scatter(mixed, ep, tiled=True) if exchanged else jax.lax.psum(mixed, ep)
        return mixed if tp is None else jax.lax.psum(mixed, tp)

    def spec(split: tuple[Any, ...], part: Array) -> PartitionSpec:
        return PartitionSpec(*[None] * (part.ndim - 3), *split) if part.ndim else PartitionSpec()

    splits = (ep, tp, None), (ep, tp, None), (ep, None, tp)
    parts = [jax.tree.map(partial(spec, split), weight) for split, weight in zip(splits, weights, strict=True)]
    mix = layout.on_shards(mix_shard, (tokens, tokens, tokens, parts, PartitionSpec(ep, tp)), tokens)
    return mix(x.astype(runtime.activation_dtype), choices, shares, list(weights), list(biases))


def _mix(
    weights: Sequence[Stored],
    biases: Sequence[Array],
    glu: Glu,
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
    gate, up = multiply(rows, weights[0]), multiply(rows, weights[1])
    if biases:
        owners = experts[order].clip(max=count - 1)
        gate, up = gate + biases[0][owners], up + biases[1][owners]
    outputs = multiply(glu(gate, up), weights[2])
    return (outputs[jnp.argsort(order)].reshape(*choices.shape, -1) * shares[..., None]).sum(1)


def _one_device(runtime: Runtime) -> Runtime:
    """Within a shard, products are those of a single device."""
    mesh = runtime.layout.mesh
    single = Mesh(mesh.devices[(slice(1),) * mesh.devices.ndim], mesh.axis_names)
    return replace(runtime, layout=replace(runtime.layout, mesh=single))
