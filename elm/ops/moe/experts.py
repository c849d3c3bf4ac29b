"""Send each token through its chosen experts, on whichever devices hold them."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, Int, PyTree

from elm.ops.common import Hidden
from elm.ops.matmul.stored import Indexed, Stored, dividing_shape, is_stored, one_layer
from elm.ops.moe import accelerator, cpu
from elm.ops.moe.weights import ExpertWeights, Factors
from elm.ops.runtime import Runtime
from elm.parallel.mesh import MeshAxes


@jax.named_scope("experts")
def mix_experts(
    x: Hidden,
    choices: Int[Array, "batch seq top_k"],
    shares: Float[Array, "batch seq top_k"],
    experts: ExpertWeights,
    runtime: Runtime,
) -> Hidden:
    """Each device applies its experts to its ep group's tokens."""
    layout, on_cpu = runtime.layout, runtime.layout.platform == "cpu"
    tokens = layout.spec(("batch", "seq", None), x.shape)
    ep, _, tp = layout.spec(("experts", None, "mlp"), dividing_shape(experts.weights[-1]))
    # Otherwise every device of the group has all its tokens.
    exchanged = ep is not None and tokens[0] is not None
    fsdp = layout.spec(("embed",), x.shape[-1:])[0] if layout.shard_weights and not on_cpu else None
    weights = experts.weights if on_cpu else [_to_exchange(weight, fsdp, runtime) for weight in experts.weights]
    embed_axes = [2] * (len(weights) - 1) + [1]

    adapters = (
        experts.adapters if on_cpu else jax.tree.map(partial(_narrowed, runtime), experts.adapters, is_leaf=is_stored)
    )

    def mix_shard(
        x: Array,
        choices: Array,
        shares: Array,
        weights: list[Stored],
        biases: list[Array],
        adapters: dict[int, Factors],
    ) -> Array:
        weights = list(map(partial(_gathered, fsdp), weights, embed_axes))
        local = replace(experts, weights=weights, biases=biases, adapters=adapters)
        mixed = _mix_in_group(x, choices, shares, local, _one_device(runtime), ep, exchanged)
        return mixed if tp is None else jax.lax.psum(mixed, tp)

    def specs(weight: Stored, embed_axis: int) -> PyTree:
        embed = None if is_stored(weight) else fsdp
        split = (ep, tp, embed) if embed_axis == 2 else (ep, embed, tp)
        return jax.tree.map(partial(_spec, split), weight)

    def factor_specs(index: int, factors: Factors) -> Factors:
        inputs, outputs = (None, tp) if embed_axes[index] == 2 else (tp, None)
        a = jax.tree.map(partial(_spec, (ep, None, inputs)), factors.a)
        return replace(factors, a=a, b=jax.tree.map(partial(_spec, (ep, outputs, None)), factors.b))

    adapter_specs = {index: factor_specs(index, factors) for index, factors in adapters.items()}
    in_specs = tokens, tokens, tokens, list(map(specs, weights, embed_axes)), PartitionSpec(ep, tp), adapter_specs
    x = x.astype(runtime.activation_dtype if on_cpu else runtime.exchange_dtype)
    mixed = layout.on_shards(mix_shard, in_specs, tokens)(x, choices, shares, weights, experts.biases, adapters)
    return mixed.astype(jnp.float32)


def _spec(split: tuple[MeshAxes, ...], part: Array) -> PartitionSpec:
    return PartitionSpec(*[None] * (part.ndim - 3), *split) if part.ndim else PartitionSpec()


def _to_exchange(weight: Stored, fsdp: MeshAxes, runtime: Runtime) -> Stored:
    """Prepare a weight for the all-gather. If fsdp has split a stack, only this layer is gathered."""
    weight = one_layer(weight) if fsdp and isinstance(weight, Indexed) else weight
    return _narrowed(runtime, weight)


def _narrowed(runtime: Runtime, weight: Stored) -> Stored:
    return weight.astype(runtime.exchange_dtype) if isinstance(weight, Array) else weight


def _gathered(fsdp: MeshAxes, weight: Stored, axis: int) -> Stored:
    """All-gather over fsdp explicitly, so that the gradient is a reduce-scatter."""
    if not fsdp or not isinstance(weight, Array):
        return weight
    # Gather along a new first axis. For any other, XLA makes a transposed copy of every layer's weights.
    parts = jnp.moveaxis(jax.lax.all_gather(weight, fsdp), 0, axis)
    return jax.lax.collapse(parts, axis, axis + 2)


def _mix_in_group(
    x: Array, choices: Array, shares: Array, experts: ExpertWeights, runtime: Runtime, ep: MeshAxes, exchanged: bool
) -> Array:
    on_cpu = runtime.layout.platform == "cpu"
    if ep is not None and exchanged and not on_cpu:
        return accelerator.mix_across(*_by_token(x, choices, shares), experts, runtime, ep).reshape(x.shape)
    if exchanged:  # A CPU has no ragged all-to-all.
        x, choices, shares = jax.lax.all_gather((x, choices, shares), ep, tiled=True)
    if ep is not None:
        choices -= jax.lax.axis_index(ep) * experts.count
    if on_cpu:
        mixed = cpu.mix(*_by_token(x, choices, shares), experts, runtime)
    else:
        mixed = accelerator.mix(*_by_token(x, choices, shares), experts, runtime, jax.lax.axis_size(ep) if ep else 1)
    mixed = mixed.reshape(x.shape)
    if ep is None:
        return mixed
    return jax.lax.psum_scatter(mixed, ep, tiled=True) if exchanged else jax.lax.psum(mixed, ep)


def _by_token(x: Array, choices: Array, shares: Array) -> tuple[Array, Array, Array]:
    top_k = choices.shape[-1]
    return x.reshape(-1, x.shape[-1]), choices.reshape(-1, top_k), shares.reshape(-1, top_k)


def _one_device(runtime: Runtime) -> Runtime:
    """Within a shard, products are those of a single device."""
    mesh = runtime.layout.mesh
    single = Mesh(mesh.devices[(slice(1),) * mesh.devices.ndim], mesh.axis_names)
    return replace(runtime, layout=replace(runtime.layout, mesh=single))
