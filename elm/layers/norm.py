"""Normalisation. It works in fp32, and so does the residual stream that it reads."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from elm.layers.architecture import Architecture
from elm.layers.weights import declare
from elm.ops.runtime import Runtime


class Norm(nnx.Module):
    def __init__(self, size: int, architecture: Architecture, runtime: Runtime) -> None:
        self.eps = architecture.norm_eps
        self.weight = declare((size,), runtime.param_dtype, (None,), "ones")

    def __call__(self, x: Float[Array, "... size"]) -> Float[Array, "... size"]:
        x = x.astype(jnp.float32)
        return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.eps) * self.weight.get_value()
