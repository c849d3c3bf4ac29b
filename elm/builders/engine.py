"""From a config to an engine. Whatever can be checked without the weights is checked here."""

from dataclasses import replace
from typing import Any

import jax

from elm.builders.model import ModelBuilder
from elm.builders.tokenizer import load_chat
from elm.config import ModelConfig, RunConfig
from elm.errors import ConfigError
from elm.infer.capacity import Capacity
from elm.infer.engine import Engine
from elm.infer.intake import Intake
from elm.infer.params import Defaults
from elm.models.causal_lm import CausalLM


class EngineBuilder:
    def __init__(self, config: RunConfig, model: CausalLM | None = None) -> None:
        """With a `model`, the engine runs on its weights, and none are loaded."""
        self.config, self._model, self._models = config.inference, model, ModelBuilder.of(config)
        self._int8_cache = config.quantization is not None and config.quantization.kv_cache == "int8"
        shaped: list[Any] = [self._models.abstract() if model is None else model]
        _check(shaped[0])
        description = shaped[0].description
        self._drafts = self._draft_builder(description.architecture.vocab_size)
        shaped += [] if self._drafts is None else [self._drafts.abstract()]
        self.capacity = Capacity.plan(self.config, shaped, self._int8_cache)
        defaults = Defaults.read(
            description.repository.read_optional_json("generation_config.json"), description.config
        )
        self.chat = load_chat(config.model, description)
        vocab_size = description.architecture.vocab_size
        self.intake = Intake(self.chat, self.config, defaults, vocab_size, self.capacity.max_length)

    def build(self) -> Engine:
        model: Any = self._models.build() if self._model is None else self._model
        draft: Any = self._drafts and self._drafts.build()
        guesses = self.config.speculation.tokens if self.config.speculation else 0
        return Engine(model, self.intake, self.capacity, guesses=guesses, int8_cache=self._int8_cache, draft=draft)

    def _draft_builder(self, vocab_size: int) -> ModelBuilder | None:
        if self.config.speculation is None or (name := self.config.speculation.draft_model) is None:
            return None
        builder = replace(self._models, model=ModelConfig(name_or_path=name))
        task, size = builder.description.task, builder.description.architecture.vocab_size
        if (task, size) != ("causal-lm", vocab_size):
            raise ConfigError(
                f"must be a causal-lm with the model's {vocab_size} tokens, and is a {task} with {size}.",
                "inference.speculation.draft_model",
            )
        return builder


def _check(model: Any) -> None:
    if not isinstance(model, CausalLM):
        raise ConfigError(f"is {model.task}, and the engine generates from a causal-lm.", "model.task")
    if model.runtime.layout.ways("layers") > 1:
        raise ConfigError("has pipeline stages (pp), which the engine does not use. Use tp.", "sharding.axis_dims")
    if jax.process_count() > 1:
        raise ConfigError(f"The engine runs on one host, and this job has {jax.process_count()}. Start one on each.")
