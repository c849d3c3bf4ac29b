"""The reference, teacher and reward models, rewards and rollouts of a run. All are checked before any weights load."""

import hashlib
from functools import cached_property
from typing import Any

from elm.builders.model import CLASSIFICATION, ModelBuilder
from elm.builders.rollouts import Rollouts
from elm.builders.tokenizer import load_chat
from elm.config import CompanionConfig, ModelConfig, RunConfig
from elm.data import Chat
from elm.errors import ConfigError
from elm.models.base import Model
from elm.train.companions import Companions, without_adapter
from elm.train.objectives.base import Objective
from elm.train.rewards import model_reward, open_reward

_SECTIONS = {"reference": "reference_model", "teacher": "teacher_model", "rewards": "reward_model"}


class CompanionBuilder:
    def __init__(self, config: RunConfig, objective: Objective, models: ModelBuilder) -> None:
        """`config.loader` is resolved, and `models` builds the model that trains."""
        self._config, self._needs = config, objective.needs
        self.models: dict[str, ModelBuilder] = {}
        """Each model that takes memory of its own, by its section's name."""
        self._policy = models
        for need, name in _SECTIONS.items():
            if (section := getattr(config, name)) is not None:
                if need not in self._needs:
                    raise ConfigError(f"has no use in {config.trainer.trainer_type} as it is set. Remove it.", name)
                self.models[name] = self._builder(name, section)
        if "reference" in self._needs and config.trainer.lora is None:
            self.models.setdefault("reference_model", models)
        if "teacher" in self._needs and config.teacher_model is None:
            raise ConfigError("is not set, and distillation learns from it.", "teacher_model.name_or_path")
        if "rewards" in self._needs and not (config.trainer.rewards or config.reward_model):
            raise ConfigError(
                "is empty. Add a reward, such as {exact_answer: answer}, or a reward_model.", "trainer.rewards"
            )

    def check(self, chat: Chat) -> None:
        for name, builder in self.models.items():
            if name == "reward_model":
                _check_scores(builder)
            elif builder is not self._policy:
                self._check_predicts_alike(name, builder, chat)
        self._rollouts = Rollouts(self._config, self._policy) if "rollout" in self._needs else None

    def fingerprints(self) -> dict[str, str]:
        """For the run's identity. This imports the reward functions, and then downloads the models."""
        marks = {}
        if self._rewards:
            marks["trainer.rewards"] = hashlib.sha256("".join(mark for _, mark in self._rewards).encode()).hexdigest()
        if "reward_model" in self.models:
            marks["reward_model.tokenizer"] = self._reward_chat.fingerprint
        return marks | {name: each.fingerprint() for name, each in self.models.items() if each is not self._policy}

    def build(self, model: Model) -> Companions:
        built: dict[str, Any] = {name: builder.build() for name, builder in self.models.items()}
        if "reference" in self._needs and "reference_model" not in built:
            built["reference_model"] = without_adapter(model)
        rewards = [reward for reward, _ in self._rewards]
        if "reward_model" in built:
            rewards.append(model_reward(built["reward_model"], self._reward_chat, self._config.trainer))
        return Companions(built.get("reference_model"), built.get("teacher_model"), self._rollouts, tuple(rewards))

    @cached_property
    def _rewards(self) -> list[Any]:
        return [open_reward(reward) for reward in self._config.trainer.rewards or ()]

    @cached_property
    def _reward_chat(self) -> Chat:
        builder = self.models["reward_model"]
        return load_chat(builder.model, builder.description)

    def _builder(self, name: str, section: CompanionConfig) -> ModelBuilder:
        config = self._config
        if section.sharding is not None and section.sharding.distributed is not None:
            raise ConfigError("belongs to the whole run. Move it to sharding.", f"{name}.sharding.distributed")
        model = ModelConfig.model_construct(**{key: getattr(section, key) for key in ModelConfig.model_fields})
        loader = section.loader or config.loader.model_copy(update={"param_dtype": config.loader.dtype})
        return ModelBuilder(
            model, loader, section.sharding or config.sharding, section.quantization, config.trainer.seed
        )

    def _check_predicts_alike(self, name: str, builder: ModelBuilder, chat: Chat) -> None:
        if builder.description.task != "causal-lm":
            raise ConfigError(f"must be a causal-lm, and is a model for {builder.description.task}.", name)
        if builder.model.chat_template or builder.model.chat_template_kwargs:
            raise ConfigError("reads the text that model.chat_template writes. Remove its own template settings.", name)
        builder.abstract()
        mend = "Choose a model with the same vocabulary."
        own, wanted = (each.description.architecture.vocab_size for each in (builder, self._policy))
        if own != wanted:
            raise ConfigError(f"has a vocabulary of {own:,} tokens, and the model has {wanted:,}. {mend}", name)
        theirs = load_chat(builder.model, builder.description).tokenizer.get_vocab()
        if moved := [token for token, at in chat.tokenizer.get_vocab().items() if theirs.get(token) != at]:
            raise ConfigError(f"numbers {len(moved):,} tokens differently, {min(moved)!r} among them. {mend}", name)


def _check_scores(builder: ModelBuilder) -> None:
    model: Any = builder.abstract()
    if model.task != CLASSIFICATION or len(model.labels) != 1:
        raise ConfigError("must be a classifier with one label, as trainer_type reward writes.", "reward_model")
