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
        self.plus_one = architecture.norm == "rms_plus_one"
        self.weight = declare((size,), runtime.param_dtype, (None,), "zeros" if self.plus_one else "ones")
        centred = architecture.norm == "layer"
        self.bias = nnx.data(declare((size,), runtime.param_dtype, (None,), "zeros") if centred else None)

    def __call__(self, x: Float[Array, "... size"]) -> Float[Array, "... size"]:
        x, weight = x.astype(jnp.float32), self.weight.get_value()
        if self.bias is not None:
            x -= x.mean(-1, keepdims=True)
        x *= jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.eps)
        x *= weight.astype(jnp.float32) + 1 if self.plus_one else weight
        return x if self.bias is None else x + self.bias.get_value()
