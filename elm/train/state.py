"""What changes during training, apart from what does not."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from elm.models.weights import Weights
from elm.parallel.mesh import Layout


class LossScale(NamedTuple):
    """Keeps small fp16 gradients from vanishing. It halves on an overflow, and doubles after 2,000 finite steps."""

    value: Array
    calm_steps: Array

    def after(self, finite: Array) -> "LossScale":
        grow = finite & (self.calm_steps + 1 == 2000)
        value = jnp.where(finite, jnp.where(grow, self.value * 2, self.value), self.value / 2)
        return LossScale(value, jnp.where(finite & ~grow, self.calm_steps + 1, 0))


class TrainState(NamedTuple):
    weights: Weights
    optimizer: optax.OptState
    loss_scale: LossScale | None


def in_fp32(weights: Weights) -> Weights:
    return {name: weight.astype(jnp.float32) for name, weight in weights.items()}


def fresh_state(weights: Weights, optimizer: optax.GradientTransformation, scaled: bool) -> TrainState:
    loss_scale = LossScale(jnp.float32(2**16), jnp.int32(0)) if scaled else None
    return TrainState(weights, optimizer.init(in_fp32(weights)), loss_scale)


def abstract_state(
    weights: Weights, optimizer: optax.GradientTransformation, scaled: bool, layout: Layout
) -> TrainState:
    """Shapes and shardings. An optimizer's moment lives where its weight does; the small rest is replicated."""

    def place(path: Any, leaf: Any) -> jax.ShapeDtypeStruct:
        weight = weights.get(getattr(path[-1], "key", ""))
        sharding = weight.sharding if weight is not None and weight.shape == leaf.shape else layout.sharding()
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    return jax.tree.map_with_path(place, jax.eval_shape(lambda w: fresh_state(w, optimizer, scaled), weights))
