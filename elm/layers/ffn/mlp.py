"""The dense MLP, and the interface of a block's feed-forward part."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from elm.errors import CheckpointError
from elm.layers.cost import Cost
from elm.layers.dropout import Dropout
from elm.layers.linear import Linear, project, scaled
from elm.layers.weights import Buffer, Constant, declare
from elm.ops.common import Hidden, Ids
from elm.ops.runtime import Runtime

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "relu": jax.nn.relu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
    "tanh": jnp.tanh,
    # jax.nn.gelu uses erfc, which is several times slower on a CPU.
    "gelu": lambda x: 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5)),
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "gelu_new": jax.nn.gelu,
    "gelu_fast": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
}


def _before_softplus(value: float) -> Constant:
    return Constant(math.log(math.expm1(value)))


class Xielu(nnx.Module):
    def __init__(self) -> None:
        self.alpha_p = declare((1,), jnp.float32, (None,), _before_softplus(0.8))
        self.alpha_n = declare((1,), jnp.float32, (None,), _before_softplus(0.3))
        self.beta = declare((), jnp.float32, (), Constant(0.5), Buffer)
        self.eps = declare((), jnp.float32, (), Constant(-1e-6), Buffer)

    def __call__(self, x: Array) -> Array:
        beta, eps = self.beta.get_value(), self.eps.get_value()
        positive = jax.nn.softplus(self.alpha_p.get_value()) * x * x
        negative = (beta + jax.nn.softplus(self.alpha_n.get_value())) * (jnp.expm1(jnp.minimum(x, eps)) - x)
        return jnp.where(x > 0, positive, negative) + beta * x


def check_activation(name: str) -> None:
    if name not in ACTIVATIONS:
        raise CheckpointError(f"its activation {name!r} is not one of {', '.join(ACTIVATIONS)}.")


class FeedForwardSpec(ABC):
    """A feed-forward part. Its module maps `(x, segment_ids)` to the output and the experts' load, or None."""

    hidden_size: int

    @property
    def moe(self) -> Any:
        """The spec of its experts, or None."""
        return None

    @abstractmethod
    def cost(self) -> Cost: ...

    @abstractmethod
    def build(self, runtime: Runtime, init_std: float) -> nnx.Module: ...


@dataclass(frozen=True, kw_only=True)
class MlpSpec(FeedForwardSpec):
    hidden_size: int
    size: int
    activation: str
    form: Literal["gated", "fused", "plain"] = "gated"
    bias: bool = False
    gate_scale: float = 1
    output_scale: float = 1

    def __post_init__(self) -> None:
        if self.activation != "xielu":
            check_activation(self.activation)

    def cost(self) -> Cost:
        matrices = 2 if self.form == "plain" else 3
        return Cost(flops=2 * matrices * self.hidden_size * self.size, kept=2 * self.size, working=5 * self.size)

    def build(self, runtime: Runtime, init_std: float) -> "Mlp":
        return Mlp(self, runtime, init_std)


class Mlp(nnx.Module):
    def __init__(self, spec: MlpSpec, runtime: Runtime, init_std: float) -> None:
        hidden, inner = spec.hidden_size, spec.size
        linear = partial(Linear, runtime=runtime, std=init_std, bias=spec.bias)
        self.spec, self.runtime = spec, runtime
        if spec.form == "fused":
            self.gate_up_proj = linear(hidden, 2 * inner, ("mlp", "embed"))
        elif spec.form == "gated":
            self.gate_proj = linear(hidden, inner, ("mlp", "embed"))
            self.up_proj = linear(hidden, inner, ("mlp", "embed"))
        else:
            self.in_proj = linear(hidden, inner, ("mlp", "embed"))
        self.act_fn: Xielu | None = nnx.data(Xielu() if spec.activation == "xielu" else None)
        self.down_proj = linear(inner, hidden, ("embed", "mlp"))

    def __call__(self, x: Hidden, segment_ids: Ids, dropout: Dropout | None = None) -> tuple[Hidden, None]:
        activation = self.act_fn or ACTIVATIONS[self.spec.activation]
        if self.spec.form == "plain":
            inner = activation(self.in_proj(x).astype(jnp.float32))
        else:
            fused = self.spec.form == "fused"
            gate, up = jnp.split(self.gate_up_proj(x), 2, -1) if fused else project(x, [self.gate_proj, self.up_proj])
            inner = activation(scaled(gate.astype(jnp.float32), self.spec.gate_scale)) * up
        if dropout is not None:
            inner = dropout("activation", inner)
        output = self.down_proj(self.runtime.layout.constrain(inner, "batch", "seq", "mlp"))
        return scaled(output, self.spec.output_scale), None
