"""The feed-forward half of a block."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from elm.layers.architecture import Architecture
from elm.layers.linear import Linear, project
from elm.ops.runtime import Runtime

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "relu": jax.nn.relu,
    "tanh": jnp.tanh,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_fast": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
}


class Mlp(nnx.Module):
    def __init__(self, architecture: Architecture, runtime: Runtime) -> None:
        hidden, inner = architecture.hidden_size, architecture.mlp_size
        linear = partial(
            Linear,
            runtime=runtime,
            std=architecture.init_std,
            bias=architecture.mlp_bias,
            transposed=architecture.transposed,
        )
        self.runtime = runtime
        self.activation, self.form = architecture.activation, architecture.mlp
        if self.form == "fused":
            self.gate_up_proj = linear(hidden, 2 * inner, ("mlp", "embed"))
        elif self.form == "gated":
            self.gate_proj = linear(hidden, inner, ("mlp", "embed"))
            self.up_proj = linear(hidden, inner, ("mlp", "embed"))
        else:
            self.in_proj = linear(hidden, inner, ("mlp", "embed"))
        self.down_proj = linear(inner, hidden, ("embed", "mlp"))

    def __call__(self, x: Float[Array, "batch seq embed"]) -> Float[Array, "batch seq embed"]:
        activation = ACTIVATIONS[self.activation]
        if self.form == "plain":
            inner = activation(self.in_proj(x).astype(jnp.float32))
        else:
            fused = self.form == "fused"
            gate, up = jnp.split(self.gate_up_proj(x), 2, -1) if fused else project(x, [self.gate_proj, self.up_proj])
            inner = activation(gate.astype(jnp.float32)) * up
        return self.down_proj(self.runtime.layout.constrain(inner, "batch", "seq", "mlp"))
