"""A model in training: its optimizer's state, and the compiled program that advances it."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from elm.config import TrainerConfig
from elm.data import Batch
from elm.layers.stack import stacked_runs
from elm.models.base import Model
from elm.parallel.compilation import training_options
from elm.runs.store import RunLayers, RunStore
from elm.train.dropout import dropout_keys
from elm.train.microbatches import to_devices
from elm.train.objectives.base import DeviceBatch, Objective
from elm.train.offload import offloaded_optimizer, on_host
from elm.train.optimizer import build_optimizer
from elm.train.state import TrainState, abstract_state, assign, fresh_state, weights_of, with_weights
from elm.train.step import Step
from elm.train.trainable import trained_axes


class Learner:
    """`model` always holds the newest weights; each step donates the buffers of the old ones."""

    def __init__(
        self, model: Model, objective: Objective, config: TrainerConfig, constants: dict[str, Any] | None = None
    ) -> None:
        self.model = model
        self._objective = objective
        self._config = config
        self._constants = constants or {}
        self._axes = trained_axes(model, config)
        self._runs = _run_layers(model)
        self._frozen = with_weights(model, dict.fromkeys(self._axes))
        optimizer, scaled = build_optimizer(config, self._axes), model.runtime.dtype == jnp.float16
        self.abstract = abstract_state(self._weights(), optimizer, scaled, model.runtime.layout)
        if "optimizer" in config.offload and model.runtime.layout.platform != "cpu":
            optimizer = offloaded_optimizer(config, self._axes)
            self.abstract = self.abstract._replace(optimizer=on_host(self.abstract.optimizer))
        shardings = jax.tree.map(lambda leaf: leaf.sharding, self.abstract)
        step = Step(objective, optimizer, config)
        start = partial(fresh_state, optimizer=optimizer, scaled=scaled)
        options = training_options(model.runtime.layout)
        self._start = jax.jit(start, out_shardings=shardings)
        self._train = jax.jit(step.train, donate_argnums=0, out_shardings=(shardings, None), compiler_options=options)
        self.state: TrainState

    def start(self) -> None:
        self._set_state(self._start(self._weights()))

    def save(self, store: RunStore, step: int, files: Mapping[str, bytes], best: int | None = None) -> None:
        store.save(step, self.state, self._runs, files, best)

    def restore(self, store: RunStore, step: int) -> None:
        assign(self.model, self.abstract.weights)  # Frees the starting weights first.
        self._set_state(store.restore(step, self.abstract, self._runs))

    def train(self, batch: Batch, step: int, rate: float) -> dict[str, jax.Array]:
        key = jax.random.fold_in(jax.random.key(self._config.seed), step)
        microbatches = self._microbatches(batch | dropout_keys(self._config, batch, step))
        state, metrics = self._train(self.state, self._frozen, microbatches, np.float32(rate), key, self._constants)
        self._set_state(state)
        return metrics

    def compile(self, batch: Batch) -> Any:
        """The program that `train` would run. The weights may be abstract."""
        microbatches = self._microbatches(batch | dropout_keys(self._config, batch, 0))
        inputs = microbatches, np.float32(0), jax.eval_shape(jax.random.key, 0), self._constants
        return self._train.lower(self.abstract, self._frozen, *inputs).compile()

    def is_finite(self) -> bool:
        return bool(_all_finite(self.state.weights))

    def _weights(self) -> dict[str, jax.Array]:
        return {name: weight for name, weight in weights_of(self.model).items() if name in self._axes}

    def _microbatches(self, batch: Batch) -> DeviceBatch:
        return to_devices(batch, self._objective.packs_step, self._config, self.model)

    def _set_state(self, state: TrainState) -> None:
        self.state = state
        assign(self.model, state.weights)


def restore_weights(model: Model, config: TrainerConfig, store: RunStore, step: int) -> None:
    """Give the model a checkpoint's weights in place of those that train. The optimizer's state is not read."""
    names = trained_axes(model, config)
    abstract = {
        name: jax.ShapeDtypeStruct(weight.shape, weight.dtype, sharding=weight.sharding)
        for name, weight in weights_of(model).items()
        if name in names
    }
    assign(model, abstract)  # Frees the present ones first.
    assign(model, store.restore(step, {"weights": abstract}, _run_layers(model), in_part=True)["weights"])


def _run_layers(model: Model) -> RunLayers:
    return {path: layers for path, (_, layers) in stacked_runs(model).items()}


@jax.jit
def _all_finite(weights: dict[str, jax.Array]) -> jax.Array:
    return jnp.stack([jnp.isfinite(weight).all() for weight in weights.values()]).all()
