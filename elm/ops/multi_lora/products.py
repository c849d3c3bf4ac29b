"""Add each token's adapter to a layer's product. It is for generation, and has no gradient."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from elm.ops.multi_lora import cpu, xla
from elm.ops.multi_lora.factors import JoinedFactors
from elm.ops.runtime import Runtime


@jax.named_scope("multi_lora")
def add_adapters(
    y: Float[Array, "... out"],
    x: Float[Array, "... in"],
    ids: Int[Array, "..."],
    factors: JoinedFactors,
    runtime: Runtime,
) -> Float[Array, "... out"]:
    """`y` is in fp32."""
    ids = ids.ravel()
    if runtime.cpu_kernels and runtime.layout.mesh.size == 1:
        return cpu.add(y, x.astype(jnp.float32), ids, factors)
    form = xla.cheaper_form(len(ids), factors.ranks)
    change = form(x.reshape(len(ids), -1).astype(runtime.dtype), ids, factors, runtime.precision)
    return y + change.reshape(y.shape)
