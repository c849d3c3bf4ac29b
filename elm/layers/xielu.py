"""xIELU (Huang and Schlag, 2024): an activation with a learned curvature on each side of zero."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from elm.layers.weights import Buffer, Constant, declare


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
