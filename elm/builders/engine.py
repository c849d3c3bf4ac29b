"""From a config to an engine. Whatever can be checked without the weights is checked here."""

from dataclasses import replace
from typing import Any

import jax

from elm.builders.model import ModelBuilder
from elm.builders.tokenizer import load_chat
from elm.config import InferenceConfig, ModelConfig, RunConfig
from elm.errors import ConfigError
from elm.infer.capacity import Capacity
from elm.infer.engine import Engine
from elm.infer.intake import Intake
from elm.infer.params import Defaults
from elm.models.causal_lm import CausalLM


class EngineBuilder:
    def __init__(self, config: RunConfig, models: ModelBuilder, model: CausalLM | None = None) -> None:
        """With a `model`, the engine runs on its weights, and none are loaded."""
        self.config, self._model, self._models = config.inference, model, models
        self._int8_cache = config.quantization is not None and config.quantization.kv_cache == "int8"
        shaped: list[Any] = [self._models.abstract() if model is None else model]
        _check(shaped[0])
        description = shaped[0].description
        if description.task == "seq2seq":
            refuse_settings(config, description.task, "max_num_batched_tokens")
        self._drafts = draft_builder(self.config, self._models, description.architecture.vocab_size)
        shaped += [] if self._drafts is None else [self._drafts.abstract()]
        if description.task == "seq2seq":
            self.capacity = Capacity.in_cohorts(self.config, description.architecture)
        else:
            self.capacity = Capacity.plan(self.config, shaped, self._int8_cache)
        defaults = Defaults.read(
            description.repository.read_optional_json("generation_config.json"), description.config
        )
        self.chat = load_chat(config.model, description)
        self.intake = Intake(self.chat, self.config, defaults, description.architecture, self.capacity.max_length)

    def build(self, model: Any = None) -> Engine:
        """A `model` takes the place of the one that was checked, which may have been abstract."""
        model = model or self._model or self._models.build()
        draft: Any = self._drafts and self._drafts.build()
        guesses = self.config.speculation.tokens if self.config.speculation else 0
        return Engine(model, self.intake, self.capacity, guesses=guesses, int8_cache=self._int8_cache, draft=draft)


def draft_builder(config: InferenceConfig, models: ModelBuilder, vocab_size: int) -> ModelBuilder | None:
    if config.speculation is None or (name := config.speculation.draft_model) is None:
        return None
    builder = replace(models, model=ModelConfig(name_or_path=name))
    task, size = builder.description.task, builder.description.architecture.vocab_size
    if (task, size) != ("causal-lm", vocab_size):
        raise ConfigError(
            f"must be a causal-lm with the model's {vocab_size} tokens, and is a {task} with {size}.",
            "inference.speculation.draft_model",
        )
    return builder


def _check(model: Any) -> None:
    if model.task not in ("causal-lm", "seq2seq"):
        raise ConfigError(
            f"is {model.task}, and the engine generates from a causal-lm or a seq2seq model.", "model.task"
        )
    if model.runtime.layout.ways("layers") > 1:
        raise ConfigError("has pipeline stages (pp), which the engine does not use. Use tp.", "sharding.axis_dims")
    require_one_host()


def refuse_settings(config: RunConfig, task: str, *more: str) -> None:
    """Those of the paged engine, which only a causal-lm uses."""
    for key in ("speculation", "decode_steps", "num_pages", "hbm_utilization", "page_size", *more):
        if getattr(config.inference, key) != InferenceConfig.model_fields[key].default:
            raise ConfigError(f"does nothing for the task {task}. Remove it.", f"inference.{key}")
    if config.quantization is not None and config.quantization.kv_cache is not None:
        raise ConfigError(f"does nothing for the task {task}. Remove it.", "quantization.kv_cache")


def require_one_host() -> None:
    if jax.process_count() > 1:
        raise ConfigError(f"The engine runs on one host, and this job has {jax.process_count()}. Start one on each.")
