"""Generation during a run, by the engine, on the weights that are training."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import jax
from flax import nnx

from elm.builders.engine import EngineBuilder
from elm.builders.model import ModelBuilder
from elm.config import InferenceConfig, RunConfig
from elm.errors import ConfigError
from elm.files import write_text
from elm.infer.engine import Engine
from elm.infer.params import SamplingParams
from elm.layers.weights import named_weights
from elm.ops.stored import is_stored
from elm.train.companions import Answer
from elm.train.state import with_weights

SAMPLE_TOKENS = 48


class Rollouts:
    """GRPO's `Rollout`. The answers to one prompt share its pages."""

    def __init__(self, config: RunConfig, models: ModelBuilder) -> None:
        self._trainer = trainer = config.trainer
        if trainer.max_length > (limit := models.description.architecture.max_positions):
            raise ConfigError(
                f"is {trainer.max_length}, and the model has only {limit} positions.", "trainer.max_length"
            )
        self._engines = _engine_builder(config, models, trainer.max_length)
        self._engine: Engine | None = None

    def __call__(self, model: Any, prompts: list[list[int]], seeds: list[int]) -> list[Answer]:
        model, trainer = _in_compute_dtype(model), self._trainer
        self._engine = self._engine or self._engines.build(model)
        self._engine.set_weights(model)
        # The checkpoint's own defaults would draw from another distribution than the one that is trained.
        unbiased = partial(SamplingParams, top_k=0, top_p=1, min_p=0, repetition_penalty=1)
        length, group, temperature = trainer.max_completion_length, trainer.num_generations, trainer.temperature
        params = [unbiased(max_tokens=length, n=group, temperature=temperature, seed=seed) for seed in seeds]
        results = self._engine.generate(prompts, params)
        return [Answer(output.token_ids, output.text) for result in results for output in result.outputs]


class Samples:
    """The trained model's greedy answers to the first prompts of its data, for the report."""

    def __init__(self, config: RunConfig, models: ModelBuilder, prompts: list[list[int]]) -> None:
        if (task := models.description.task) != "causal-lm":
            raise ConfigError(f"needs a causal-lm, and this model is for {task}.", "trainer.sample_generations")
        limit = models.description.architecture.max_positions
        self._tokens = min(SAMPLE_TOKENS, limit // 2)
        self._prompts = [prompt[self._tokens - limit :] for prompt in prompts]
        self._engines = _engine_builder(config, models, max(map(len, self._prompts)) + self._tokens)

    def write(self, model: Any, path: Path) -> None:
        engine = self._engines.build(model)
        results = engine.generate(self._prompts, SamplingParams(max_tokens=self._tokens, temperature=0))
        samples = [
            {"prompt": engine.tokenizer.decode(result.prompt_token_ids), "output": result.outputs[0].text}
            for result in results
        ]
        write_text(path, json.dumps(samples, indent=2) + "\n")


def beside_training(config: InferenceConfig, length: int) -> InferenceConfig:
    """With a pool that leaves most of the memory to training."""
    return config.model_copy(update={"max_model_len": length, "hbm_utilization": config.hbm_utilization or 0.2})


def _engine_builder(config: RunConfig, models: ModelBuilder, length: int) -> EngineBuilder:
    model: Any = models.abstract()
    config = config.model_copy(update={"inference": beside_training(config.inference, length)})
    return EngineBuilder(config, models, model)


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
