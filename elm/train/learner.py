"""A model in training: its optimizer state, and the compiled step that advances it."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from elm.config import TrainerConfig
from elm.data import Batch
from elm.layers.inputs import Segments
from elm.models.base import Model, assign, trained_axes, weights_of, with_weights
from elm.ops.attention.cudnn import MOST_SEGMENTS
from elm.parallel.compilation import training_options
from elm.parallel.hardware import compute_capability
from elm.parallel.hosts import on_any_host
from elm.runs.store import RunStore, run_layers
from elm.train.auxiliary import DeviceBatch
from elm.train.microbatches import to_devices
from elm.train.objectives.base import Objective
from elm.train.optimizer import build_optimizer, offloaded_optimizer, on_host
from elm.train.step import Step, TrainState, abstract_state, fresh_state


class Learner:
    """`model` always holds the newest weights; each step donates the buffers of the old ones."""

    def __init__(
        self, model: Model, objective: Objective, config: TrainerConfig, constants: dict[str, Any] | None = None
    ) -> None:
        self.model, self.objective, self._config = model, objective, config
        self._constants = constants or {}
        self._axes = trained_axes(model, config)
        self._runs = run_layers(model)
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
        microbatches = self._microbatches(batch, step)
        state, metrics = self._train(
            self.state, self._frozen, microbatches, np.float32(rate), key, self._constants_for(batch)
        )
        self._set_state(state)
        return metrics

    def compile(self, batch: Batch) -> jax.stages.Compiled:
        """Compile the program that `train` would run. The weights may be abstract."""
        inputs = self._microbatches(batch, 0), np.float32(0), jax.eval_shape(jax.random.key, 0)
        return self._train.lower(self.abstract, self._frozen, *inputs, self._constants_for(batch)).compile()

    def is_finite(self) -> bool:
        return bool(_all_finite(self.state.weights))

    def _weights(self) -> dict[str, jax.Array]:
        return {name: weight for name, weight in weights_of(self.model).items() if name in self._axes}

    def _microbatches(self, batch: Batch, step: int) -> DeviceBatch:
        batch = batch | dropout_keys(self._config, batch, step)
        return to_devices(batch, self.objective.packs_step, self._config, self.model)

    def _constants_for(self, batch: Batch) -> dict[str, Any]:
        """cuDNN needs a bound on a row's segments. A step that exceeds it runs a second program, without cuDNN."""
        if not (self._config.packing or self.objective.prepares):
            return self._constants | {"segments": Segments(1)}
        if compute_capability() < 9:
            return self._constants
        runs = np.count_nonzero(np.diff(batch["segment_ids"]), axis=1).max() + 1
        # Each host has only its own rows, and all must run the same program.
        return self._constants | ({} if on_any_host(runs > MOST_SEGMENTS) else {"segments": Segments(MOST_SEGMENTS)})

    def _set_state(self, state: TrainState) -> None:
        self.state = state
        assign(self.model, state.weights)


def dropout_keys(config: TrainerConfig, batch: Batch, step: int) -> Batch:
    """Return a key for each row of each input, such as an encoder-decoder's source and target."""
    if not (config.dropout or (config.lora is not None and config.lora.dropout)):
        return {}
    keys = {}
    for number, name in enumerate(sorted(name for name in batch if name.endswith("input_ids"))):
        words = np.random.SeedSequence([config.seed, step, number]).generate_state(2 * len(batch[name]))
        keys[name.removesuffix("input_ids") + "dropout_keys"] = words.reshape(-1, 2)
    return keys


@jax.jit
def _all_finite(weights: dict[str, jax.Array]) -> jax.Array:
    return jnp.stack([jnp.isfinite(weight).all() for weight in weights.values()]).all()
