"""Norms. They work in fp32, as does the residual stream that they read."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from elm.layers.weights import declare
from elm.ops.runtime import Runtime

NormKind = Literal["rms", "rms_plus_one", "rms_no_weight", "layer", "layer_plus_one", "layer_no_bias"]


@dataclass(frozen=True)
class NormSpec:
    eps: float
    kind: NormKind = "rms"
    """`layer` takes the mean away first, and adds a bias last. `plus_one` scales by 1 + weight."""
    groups: int = 1
    """Grouped RMSNorm: the number of equal parts of the features that are normalised separately."""

    def build(self, size: int, runtime: Runtime) -> "Norm":
        return Norm(self, size, runtime)


class Norm(nnx.Module):
    def __init__(self, spec: NormSpec, size: int, runtime: Runtime) -> None:
        self.spec = spec
        vector = partial(declare, (size,), runtime.param_dtype, (None,))
        if spec.kind != "rms_no_weight":
            self.weight = vector("zeros" if spec.kind.endswith("plus_one") else "ones")
        self.bias = nnx.data(vector("zeros") if spec.kind in ("layer", "layer_plus_one") else None)

    @jax.named_scope("norm")
    def __call__(self, x: Float[Array, "... size"]) -> Float[Array, "... size"]:
        x, kind, groups = x.astype(jnp.float32), self.spec.kind, self.spec.groups
        if kind.startswith("layer"):
            x -= x.mean(-1, keepdims=True)
        x = unit_rms(x if groups == 1 else x.reshape(*x.shape[:-1], groups, -1), self.spec.eps).reshape(x.shape)
        if kind == "rms_no_weight":
            return x
        weight = self.weight.get_value()
        x *= weight.astype(jnp.float32) + 1 if kind.endswith("plus_one") else weight
        return x if self.bias is None else x + self.bias.get_value()


def unit_rms(x: Float[Array, "... size"], eps: float) -> Float[Array, "... size"]:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps)


def optional_norm(spec: NormSpec | None, size: int, runtime: Runtime) -> Any:
    return nnx.data(spec and spec.build(size, runtime))


def normed(x: Array, norm: Norm | None) -> Array:
    return x if norm is None else norm(x)
