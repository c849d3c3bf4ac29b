"""Ask XLA what a training step's scratch space takes, by compiling it for weights that do not exist."""

import jax

from elm.builders.trainer import TrainPlan
from elm.data import Batches
from elm.layers.weights import named_weights, weight_sharding
from elm.models.base import Model
from elm.train.learner import Learner


def scratch_bytes(plan: TrainPlan, batches: Batches) -> int | None:
    """Gradients and activations on one device. None where a batch cannot be made without running a model."""
    objective, trainer = plan.objective, plan.config.trainer
    if objective.prepares or plan.model.layout.platform != jax.default_backend():
        return None
    first_batches = (batches[step] for step in range(min(64, batches.steps_per_epoch)))
    longest = max(first_batches, key=lambda batch: batch["input_ids"].size)
    learner = Learner(_placed(plan.model.abstract(trainer.lora)), objective, trainer)
    return learner.compile(longest).memory_analysis().temp_size_in_bytes


def _placed(model: Model) -> Model:
    for _, weight in named_weights(model):
        sharding = weight_sharding(weight, model.runtime.layout)
        weight.set_value(jax.tree.map(lambda part, s=sharding: part.update(sharding=s), weight.get_value()))
    return model
