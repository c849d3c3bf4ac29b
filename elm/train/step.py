"""The training state, and one optimizer step, compiled as one program that reuses the state's buffers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from elm.config import TrainerConfig
from elm.models.base import Model, Weights, with_weights
from elm.ops.scopes import trips_scope
from elm.parallel.mesh import Layout
from elm.train.auxiliary import DeviceBatch
from elm.train.objectives.base import Objective, Terms
from elm.train.optimizer import round_stochastically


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
    """Return the state's shapes and shardings. A moment is sharded like its weight, and the rest is replicated."""

    def place(path: Any, leaf: Any) -> jax.ShapeDtypeStruct:
        weight = weights.get(getattr(path[-1], "key", ""))
        sharding = weight.sharding if weight is not None and weight.shape == leaf.shape else layout.sharding()
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    return jax.tree.map_with_path(place, jax.eval_shape(lambda w: fresh_state(w, optimizer, scaled), weights))


@dataclass(frozen=True)
class Step:
    objective: Objective
    optimizer: optax.GradientTransformation
    config: TrainerConfig

    def train(
        self,
        state: TrainState,
        frozen: Model,
        microbatches: DeviceBatch,
        rate: Array,
        key: Array,
        constants: dict[str, Any],
    ) -> tuple[TrainState, dict[str, Array]]:
        """`frozen` is the model without the weights that train. `constants` join the batch of each microbatch."""
        weight = jax.vmap(self.objective.weight)(microbatches).sum().clip(1)
        scale = 1.0 if state.loss_scale is None else state.loss_scale.value

        # XLA's CPU back end would convert the whole stack of 16-bit gradients, twice, to store each layer's.
        weights = in_fp32(state.weights) if frozen.runtime.layout.platform == "cpu" else state.weights

        def share_of_loss(weights: Weights, batch: DeviceBatch) -> tuple[Array, Terms]:
            model, remat = with_weights(frozen, weights), self.config.gradient_checkpointing is True
            terms = self.objective.with_aux_loss(model, batch | constants, self.config, remat=remat)
            return terms.loss * (scale / weight), terms

        def run_microbatch(batch: DeviceBatch) -> tuple[Weights, Terms]:
            gradients, terms = jax.grad(share_of_loss, has_aux=True)(weights, batch)
            return in_fp32(gradients), terms

        gradients, terms = sum_over_microbatches(run_microbatch, microbatches)
        norm = optax.tree.norm(gradients) / scale
        clipping = 1.0 if self.config.clip_grad is None else (self.config.clip_grad / (norm + 1e-6)).clip(max=1)
        updated = self._update(state, optax.tree.scale(clipping / scale, gradients), rate, key)
        metrics = {name: total / weight for name, total in {"loss": terms.loss, **terms.metrics}.items()}
        metrics |= {"grad_norm": norm, "tokens": jnp.count_nonzero(microbatches["segment_ids"])}
        metrics["positions"] = microbatches["positions"].sum(dtype=jnp.float32)
        if state.loss_scale is not None:
            finite = jnp.isfinite(norm)
            updated = optax.tree.where(finite, updated, state)._replace(loss_scale=state.loss_scale.after(finite))
            metrics["loss_scale"] = state.loss_scale.value
        return updated, metrics

    @jax.named_scope("optimizer")
    def _update(self, state: TrainState, gradients: Weights, rate: Array, key: Array) -> TrainState:
        exact = in_fp32(state.weights)
        direction, optimizer = self.optimizer.update(gradients, state.optimizer, exact)
        weights = {
            name: round_stochastically(exact[name] + rate * direction[name], old.dtype, jax.random.fold_in(key, index))
            for index, (name, old) in enumerate(state.weights.items())
        }
        return TrainState(weights, optimizer, state.loss_scale)


def sum_over_microbatches(function: Callable[[DeviceBatch], Any], microbatches: DeviceBatch) -> Any:
    """Sum `function` over the microbatches. Those that hold only padding, as at an epoch's end, are skipped."""

    def take(index: Array | int) -> DeviceBatch:
        return {name: array[index] for name, array in microbatches.items()}

    if len(microbatches["segment_ids"]) == 1:
        return function(take(0))
    function = jax.jit(function)  # Traced once for both its shapes and the loop.
    zeros = optax.tree.zeros_like(jax.eval_shape(function, take(0)))
    filled = microbatches["segment_ids"].any((1, 2))
    count = jnp.where(filled, jnp.arange(len(filled)) + 1, 0).max()
    with trips_scope(len(filled)):
        return jax.lax.fori_loop(0, count, lambda index, total: optax.tree.add(total, function(take(index))), zeros)
