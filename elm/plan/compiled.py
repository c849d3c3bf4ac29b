"""Ask XLA what a training step's scratch space takes, by compiling it for weights that do not exist."""

import jax

from elm.builders.trainer import TrainerBuilder
from elm.layers.weights import named_weights, weight_sharding
from elm.models.base import Model
from elm.train.learner import Learner


def scratch_bytes(builder: TrainerBuilder) -> int | None:
    """Gradients and activations on one device. None where a batch cannot be made without running a model."""
    objective, trainer, model = builder.objective, builder.config.trainer, builder.models.abstract(adapted=True)
    layout = model.runtime.layout
    if objective.prepares or layout.platform != jax.default_backend():
        return None
    batches = builder.datasets.train
    longest = max(map(batches.__getitem__, range(min(64, batches.steps_per_epoch))), key=lambda b: b["input_ids"].size)
    return Learner(_placed(model), objective, trainer).compile(longest).memory_analysis().temp_size_in_bytes


def _placed(model: Model) -> Model:
    for _, weight in named_weights(model):
        sharding = weight_sharding(weight, model.runtime.layout)
        weight.set_value(jax.tree.map(lambda part, s=sharding: part.update(sharding=s), weight.get_value()))
    return model
