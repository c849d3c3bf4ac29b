"""A model in training: its optimizer's state, and the compiled programs that advance and score it."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from elm.checkpoint.run_store import RunStore
from elm.config import TrainerConfig
from elm.data import Batch
from elm.layers.stack import stacked_runs
from elm.models.base import Model
from elm.models.media_batch import with_image_arrays
from elm.parallel.xla_options import training_options
from elm.train.dropout import dropout_keys
from elm.train.microbatches import into_microbatches
from elm.train.objectives.base import DeviceBatch, Objective
from elm.train.offload import offloaded_optimizer, on_host
from elm.train.optimizer import build_optimizer
from elm.train.state import TrainState, abstract_state, assign, fresh_state, weights_of, with_weights
from elm.train.step import Step
from elm.train.trainable import trained_axes


class Learner:
    """`model` always holds the newest weights; each step takes over the buffers of the ones before."""

    def __init__(
        self, model: Model, objective: Objective, config: TrainerConfig, constants: dict[str, Any] | None = None
    ) -> None:
        self.model = model
        self._objective = objective
        self._config = config
        self._constants = constants or {}
        self._axes = trained_axes(model, config)
        self._runs = {path: layers for path, (_, layers) in stacked_runs(model).items()}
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
        self._evaluate = jax.jit(step.evaluate)
        self.state: TrainState

    def start(self) -> None:
        self._adopt(self._start(self._weights()))

    def save(self, store: RunStore, step: int, files: Mapping[str, bytes]) -> None:
        store.save(step, self.state, self._runs, files)

    def restore(self, store: RunStore, step: int) -> None:
        assign(self.model, self.abstract.weights)  # Frees the starting weights first.
        self._adopt(store.restore(step, self.abstract, self._runs))

    def train(self, batch: Batch, step: int, rate: float) -> dict[str, jax.Array]:
        key = jax.random.fold_in(jax.random.key(self._config.seed), step)
        microbatches = self._microbatches(batch | dropout_keys(self._config, batch, step))
        state, metrics = self._train(self.state, self._frozen, microbatches, np.float32(rate), key, self._constants)
        self._adopt(state)
        return metrics

    def compile(self, batch: Batch) -> Any:
        """The program that `train` would run. The weights may be abstract."""
        microbatches = self._microbatches(batch | dropout_keys(self._config, batch, 0))
        inputs = microbatches, np.float32(0), jax.eval_shape(jax.random.key, 0), self._constants
        return self._train.lower(self.abstract, self._frozen, *inputs).compile()

    def evaluate(self, batches: Iterable[Batch]) -> dict[str, float]:
        sums = jax.device_get(
            [self._evaluate(self.model, self._microbatches(batch), self._constants) for batch in batches]
        )
        terms, weight = jax.tree.map(lambda *values: np.sum(values, axis=0, dtype=np.float64), *sums)
        totals = {"loss": terms.loss, **terms.metrics}
        return self._objective.report({name: total / max(weight, 1) for name, total in totals.items()})

    def is_finite(self) -> bool:
        return bool(_all_finite(self.state.weights))

    def _weights(self) -> dict[str, jax.Array]:
        return {name: weight for name, weight in weights_of(self.model).items() if name in self._axes}

    def _microbatches(self, batch: Batch) -> DeviceBatch:
        batch = with_image_arrays(self.model, batch, trains=True)
        return into_microbatches(batch, self._objective.packs_step, self._config, self.model)

    def _adopt(self, state: TrainState) -> None:
        self.state = state
        assign(self.model, state.weights)


@jax.jit
def _all_finite(weights: dict[str, jax.Array]) -> jax.Array:
    return jnp.stack([jnp.isfinite(weight).all() for weight in weights.values()]).all()
