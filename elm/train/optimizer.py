"""Optimizers. The rate is applied outside the optimizer, so a sweep of it compiles only once."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from elm.config import TrainerConfig
from elm.models.base import Weights
from elm.parallel.mesh import Axes
from elm.train.adam_8bit import scale_by_adam_8bit

HOST = "pinned_host"


def build_optimizer(config: TrainerConfig, axes: Mapping[str, Axes]) -> optax.GradientTransformation:
    """Return the update for a learning rate of 1. `axes` are each weight's, without the axis of stacked layers."""
    # Experts are stacked as layers are, so that axis does not make a matrix of their biases.
    stacked = "experts" if config.conventions.biases_are_vectors else ""
    matrices = {name: sum(axis != stacked for axis in names) > 1 for name, names in axes.items()}
    match config.optimizer:
        case "adamw":
            direction = optax.scale_by_adam(config.adam_beta1, config.adam_beta2, config.adam_epsilon)
        case "adamw_8bit":
            direction = scale_by_adam_8bit(config.adam_beta1, config.adam_beta2, config.adam_epsilon, axes)
        case "lion":
            direction = optax.scale_by_lion(b1=0.9, b2=0.99)
        case "adafactor":
            direction = optax.chain(optax.scale_by_factored_rms(), _clip_each_layer(axes))
        case "muon":
            direction = _muon(config, {name: matrices[name] and "vocab" not in names for name, names in axes.items()})
    decay = optax.add_decayed_weights(config.weight_decay, matrices) if config.weight_decay else optax.identity()
    return optax.chain(direction, decay, optax.scale(-1.0))


def _clip_each_layer(axes: Mapping[str, Axes]) -> optax.GradientTransformation:
    """Clip updates as Adafactor does. Optax's clipping would treat a stack of layers as one tensor."""

    def clip(name: str, update: Array) -> Array:
        within_layer = tuple(range(-len(axes[name]), 0))
        return update / jnp.sqrt(jnp.square(update).mean(within_layer, keepdims=True)).clip(1)

    return optax.stateless(lambda updates, _: {name: clip(name, update) for name, update in updates.items()})


def _muon(config: TrainerConfig, orthogonalized: Mapping[str, bool]) -> optax.GradientTransformation:
    last_two = optax.contrib.MuonDimensionNumbers(reduction_axis=-1, output_axis=-2)
    dimensions = {name: last_two if chosen else None for name, chosen in orthogonalized.items()}
    # Updates as large as AdamW's let both share a rate. Optax negates by the rate, which -1 undoes.
    return optax.contrib.muon(
        -1.0,
        adam_b1=config.adam_beta1,
        adam_b2=config.adam_beta2,
        eps=config.adam_epsilon,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=lambda _: dimensions,
    )


def round_stochastically(value: Array, dtype: jnp.dtype, key: Array) -> Array:
    """Round from fp32 without bias, so that updates smaller than a 16-bit ulp are not lost."""
    if dtype == jnp.float32:
        return value
    dropped = jnp.uint32(2 ** (jnp.finfo(jnp.float32).nmant - jnp.finfo(dtype).nmant) - 1)
    noisy = value.view(jnp.uint32) + (jax.random.bits(key, value.shape) & dropped)
    return (noisy & ~dropped).view(jnp.float32).astype(dtype)


def on_host(state: optax.OptState) -> optax.OptState:
    """Place an abstract optimizer state in host memory. Counters stay on the device."""
    return jax.tree.map(lambda x: x.update(sharding=x.sharding.with_memory_kind(HOST)) if x.ndim else x, state)


def offloaded_optimizer(config: TrainerConfig, axes: Mapping[str, Axes]) -> optax.GradientTransformation:
    """Keep the optimizer state in host memory. It has the usual form, so a run may resume without offloading."""

    def is_by_weight(node: Any) -> bool:
        return isinstance(node, dict) and bool(node) and node.keys() <= axes.keys()

    def init(weights: Weights) -> optax.OptState:
        return _moved_state(build_optimizer(config, axes).init(weights), jax.memory.Space.Host)

    def update(gradients: Weights, state: optax.OptState, weights: Any = None) -> tuple[Weights, optax.OptState]:
        directions: Weights = {}
        states: list[optax.OptState] = []
        for name, gradient in gradients.items():
            part = jax.tree.map(lambda x, n=name: {n: x[n]} if is_by_weight(x) else x, state, is_leaf=is_by_weight)
            if states:
                # Otherwise XLA could fetch all moments before it sends any back.
                part, states[-1] = jax.lax.optimization_barrier((part, states[-1]))
            optimizer = build_optimizer(config, {name: axes[name]})
            part = _moved_state(part, jax.memory.Space.Device)
            direction, part = optimizer.update({name: gradient}, part, {name: weights[name]})
            directions |= direction
            states.append(_moved_state(part, jax.memory.Space.Host))
        return directions, jax.tree.map(join, *states, is_leaf=is_by_weight)

    def join(*nodes: Any) -> Any:
        return {name: x for node in nodes for name, x in node.items()} if is_by_weight(nodes[0]) else nodes[0]

    return optax.GradientTransformation(init, update)


def _moved_state(state: optax.OptState, space: Any) -> optax.OptState:
    return jax.tree.map(lambda x: jax.device_put(x, space) if x.ndim else x, state)
