"""Normalisation. It works in fp32, and so does the residual stream that it reads."""

from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from elm.layers.weights import declare
from elm.ops.runtime import Runtime


@dataclass(frozen=True)
class NormSpec:
    eps: float
    kind: Literal["rms", "rms_plus_one", "layer"] = "rms"
    groups: int = 1
    """So many equal parts of the features are each scaled by their own root mean square."""

    def build(self, size: int, runtime: Runtime) -> "Norm":
        return Norm(self, size, runtime)


class Norm(nnx.Module):
    def __init__(self, spec: NormSpec, size: int, runtime: Runtime) -> None:
        self.spec = spec
        self.weight = declare((size,), runtime.param_dtype, (None,), "zeros" if spec.kind == "rms_plus_one" else "ones")
        self.bias = nnx.data(declare((size,), runtime.param_dtype, (None,), "zeros") if spec.kind == "layer" else None)

    def __call__(self, x: Float[Array, "... size"]) -> Float[Array, "... size"]:
        x, weight = x.astype(jnp.float32), self.weight.get_value()
        if self.bias is not None:
            x -= x.mean(-1, keepdims=True)
        groups = self.spec.groups
        x = unit_rms(x if groups == 1 else x.reshape(*x.shape[:-1], groups, -1), self.spec.eps).reshape(x.shape)
        x *= weight.astype(jnp.float32) + 1 if self.spec.kind == "rms_plus_one" else weight
        return x if self.bias is None else x + self.bias.get_value()


def unit_rms(x: Float[Array, "... size"], eps: float) -> Float[Array, "... size"]:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps)


def optional_norm(spec: NormSpec | None, size: int, runtime: Runtime) -> Any:
    return nnx.data(spec and spec.build(size, runtime))


def normed(x: Array, norm: Norm | None) -> Array:
    return x if norm is None else norm(x)
