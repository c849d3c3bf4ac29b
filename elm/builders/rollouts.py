"""Generation during a run, by the engine, on the weights that are training."""

from functools import partial
from typing import Any

import jax
from flax import nnx

from elm.builders.engine import EnginePlan, resolve_engine
from elm.builders.model import ModelPlan
from elm.config import RunConfig, TrainerConfig
from elm.errors import ConfigError
from elm.infer.engine import Engine
from elm.infer.sampling.params import SamplingParams
from elm.layers.weights import named_weights
from elm.ops.matmul.stored import is_stored
from elm.train.companions import SampledAnswer
from elm.train.state import with_weights


class Rollouts:
    """GRPO's `Rollout`. The answers to one prompt share its pages."""

    def __init__(self, plan: EnginePlan, trainer: TrainerConfig) -> None:
        self._plan = plan
        self._trainer = trainer
        self._engine: Engine | None = None

    def __call__(self, model: Any, prompts: list[list[int]], seeds: list[int]) -> list[SampledAnswer]:
        model, trainer = _in_compute_dtype(model), self._trainer
        self._engine = self._engine or self._plan.build(model)
        self._engine.set_weights(model)
        # The checkpoint's own defaults would draw from another distribution than the one that is trained.
        unbiased = partial(SamplingParams, top_k=0, top_p=1, min_p=0, repetition_penalty=1)
        length, group, temperature = trainer.max_completion_length, trainer.num_generations, trainer.temperature
        params = [unbiased(max_tokens=length, n=group, temperature=temperature, seed=seed) for seed in seeds]
        results = self._engine.generate(prompts, params)
        outputs = [output for result in results for output in result.outputs]
        return [SampledAnswer(output.token_ids, output.text, output.finish_reason == "length") for output in outputs]


def resolve_rollouts(config: RunConfig, model: ModelPlan) -> EnginePlan:
    max_length, positions = config.trainer.sequence_length, model.description.spec.max_positions
    if max_length > positions:
        raise ConfigError(f"is {max_length}, and the model has only {positions} positions.", "trainer.max_length")
    return resolve_engine(beside_training(config, max_length), model.abstract())


def beside_training(config: RunConfig, max_length: int) -> RunConfig:
    """The config of an engine whose pool leaves most of the memory to training."""
    settings: dict[str, Any] = {"max_model_len": max_length, "hbm_utilization": config.inference.hbm_utilization or 0.2}
    settings["adapters"] = {}  # It runs the weights that train.
    return config.model_copy(update={"inference": config.inference.model_copy(update=settings)})


def _in_compute_dtype(model: Any) -> Any:
    """Each decoded token reads all matrices, so those that train in fp32 are rounded once beforehand."""
    dtype = model.runtime.dtype
    wide = {
        name: value
        for name, weight in named_weights(model)
        if len(weight.axes) > 1 and not isinstance(weight, nnx.LoRAParam) and not is_stored(value := weight.get_value())
        if value.dtype.itemsize > dtype.itemsize
    }
    return with_weights(model, jax.tree.map(lambda value: value.astype(dtype), wide))
