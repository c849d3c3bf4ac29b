"""An optimizer whose moments stay in host memory. Each step brings them to the device one weight at a time."""

from collections.abc import Mapping
from typing import Any

import jax
import optax

from elm.config import TrainerConfig
from elm.parallel.layout import Axes
from elm.train.optimizer import build_optimizer
from elm.train.state import Weights

HOST = "pinned_host"


def on_host(state: optax.OptState) -> optax.OptState:
    """For an abstract state. Counters stay on the device."""
    return jax.tree.map(lambda x: x.update(sharding=x.sharding.with_memory_kind(HOST)) if x.ndim else x, state)


def offloaded_optimizer(config: TrainerConfig, axes: Mapping[str, Axes]) -> optax.GradientTransformation:
    """Its state has the form of `build_optimizer`'s, so a run may resume with or without it."""

    def is_by_weight(node: Any) -> bool:
        return isinstance(node, dict) and bool(node) and node.keys() <= axes.keys()

    def init(weights: Weights) -> optax.OptState:
        return _move(build_optimizer(config, axes).init(weights), jax.memory.Space.Host)

    def update(gradients: Weights, state: optax.OptState, weights: Any = None) -> tuple[Weights, optax.OptState]:
        directions: Weights = {}
        states: list[optax.OptState] = []
        for name, gradient in gradients.items():
            own = jax.tree.map(lambda x, n=name: {n: x[n]} if is_by_weight(x) else x, state, is_leaf=is_by_weight)
            if states:
                # Otherwise XLA could fetch all moments before it sends any back.
                own, states[-1] = jax.lax.optimization_barrier((own, states[-1]))
            optimizer = build_optimizer(config, {name: axes[name]})
            direction, own = optimizer.update(
                {name: gradient}, _move(own, jax.memory.Space.Device), {name: weights[name]}
            )
            directions |= direction
            states.append(_move(own, jax.memory.Space.Host))
        return directions, jax.tree.map(join, *states, is_leaf=is_by_weight)

    def join(*nodes: Any) -> Any:
        return {name: x for node in nodes for name, x in node.items()} if is_by_weight(nodes[0]) else nodes[0]

    return optax.GradientTransformation(init, update)


def _move(state: optax.OptState, space: Any) -> optax.OptState:
    return jax.tree.map(lambda x: jax.device_put(x, space) if x.ndim else x, state)
