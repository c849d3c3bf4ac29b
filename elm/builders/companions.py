"""The reference, teacher and reward models of a run, and its rewards. All are checked before any weights load."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from elm.builders.description import CLASSIFICATION, describe_model
from elm.builders.engine import EnginePlan
from elm.builders.inference import require_trained_head
from elm.builders.loader import rounds_activations
from elm.builders.model import ModelPlan, resolve_model, resolve_on_layout
from elm.builders.rollouts import Rollouts
from elm.builders.tokenizer import load_chat
from elm.config import AuxiliaryModelConfig, ModelConfig, RunConfig, TrainerConfig
from elm.data import Chat
from elm.errors import ConfigError
from elm.models.base import Model
from elm.parallel.layout import Layout
from elm.train.companions import Companions, without_adapter
from elm.train.objectives.base import Objective
from elm.train.rewards import model_reward, open_reward
from elm.train.state import weights_of, with_weights

# The config's section for each of `Objective.needs`.
_SECTIONS = {"reference": "reference_model", "teacher": "teacher_model", "rewards": "reward_model"}


@dataclass(frozen=True)
class CompanionsPlan:
    needs: tuple[str, ...]
    models: Mapping[str, ModelPlan]
    """Each model that takes memory of its own, by its section's name."""
    configured: frozenset[str]
    """The models that have a section. A reference without one is a second copy of the policy's checkpoint."""
    own_mesh: frozenset[str]
    """The models whose section has a `sharding`. The others share the policy's mesh."""
    policy: ModelPlan

    def originals(self, policy: Model) -> tuple[Model, ...]:
        """For counting memory: what a reference under LoRA does not share with the abstract `policy`."""
        if "reference" not in self.needs or "reference_model" in self.models:
            return ()
        shared = weights_of(policy).keys() - self.policy.changed_weights(policy).keys()
        return (with_weights(policy, dict.fromkeys(shared)),)

    def on_layout(self, layout: Layout) -> Self:
        """Follow the policy to another mesh."""
        moved = {name: replace(plan, layout=layout) for name, plan in self.models.items() if name not in self.own_mesh}
        return replace(self, models={**self.models, **moved}, policy=replace(self.policy, layout=layout))


def resolve_companions(config: RunConfig, objective: Objective, policy: ModelPlan) -> CompanionsPlan:
    trainer, needs = config.trainer, objective.needs
    sections: dict[str, AuxiliaryModelConfig] = {}
    for need, name in _SECTIONS.items():
        if (section := getattr(config, name)) is None:
            continue
        if need not in needs:
            raise ConfigError(f"has no use in {trainer.trainer_type} as it is set. Remove it.", name)
        if section.sharding is not None and section.sharding.distributed is not None:
            raise ConfigError("belongs to the whole run. Move it to sharding.", f"{name}.sharding.distributed")
        sections[name] = section
    if "teacher" in needs and config.teacher_model is None:
        raise ConfigError("is not set, and distillation learns from it.", "teacher_model.name_or_path")
    if "rewards" in needs and not (trainer.rewards or config.reward_model):
        message = "is empty. Add a reward, such as {exact_answer: answer}, or a reward_model."
        raise ConfigError(message, "trainer.rewards")

    models = {name: _resolve_section(config, section, policy) for name, section in sections.items()}
    # With its adapter turned off, a model that began with a trained one would be an earlier stage's.
    began_adapted = (
        bool(policy.config.adapter or policy.config.checkpoint) and trainer.conventions.reference_has_adapter
    )
    if "reference" in needs and (trainer.lora is None or began_adapted):
        narrows = trainer.conventions.reference_in_compute_dtype
        models.setdefault("reference_model", _frozen_copy(policy) if narrows else policy)
    own_mesh = frozenset(name for name, section in sections.items() if section.sharding is not None)
    return CompanionsPlan(needs, models, frozenset(sections), own_mesh, policy)


def check_companions(plan: CompanionsPlan, policy: ModelPlan, chat: Chat) -> None:
    for name, model in plan.models.items():
        if name == "reward_model":
            _check_reward_model(model)
        elif name in plan.configured:
            _check_same_vocabulary(name, model, policy, chat)


def check_same_images(plan: CompanionsPlan, policy: ModelPlan) -> None:
    """A reference or a teacher is handed the policy's tiles."""
    own = policy.description.vision
    for name, model in plan.models.items():
        if own and (model.description.vision is None or model.description.vision.form != own.form):
            raise ConfigError("does not read images as the model does, and the data has some.", name)


class CompanionsLoader:
    """Making one imports the user's reward functions, which resolving a config never does."""

    def __init__(self, plan: CompanionsPlan, trainer: TrainerConfig, rollout_engine: EnginePlan | None) -> None:
        self._plan = plan
        self._trainer = trainer
        self._rollout_engine = rollout_engine
        self._rewards = [open_reward(reward, trainer.conventions.strict_rewards) for reward in trainer.rewards or ()]
        if (scorer := plan.models.get("reward_model")) is not None:
            require_trained_head(scorer)
        self._reward_chat = (
            None if scorer is None else load_chat(scorer.config, scorer.description, trainer.conventions)
        )

    def fingerprints(self) -> dict[str, str]:
        """For the run's identity. It downloads the models."""
        fingerprints = {}
        if self._rewards:
            joined = "".join(fingerprint for _, fingerprint in self._rewards)
            fingerprints["trainer.rewards"] = hashlib.sha256(joined.encode()).hexdigest()
        if self._reward_chat is not None:
            fingerprints["reward_model.tokenizer"] = self._reward_chat.fingerprint
        for name, model in self._plan.models.items():
            if name in self._plan.configured:
                fingerprints[name] = model.fingerprint()
        return fingerprints

    def load(self, policy: Model) -> Companions:
        models: dict[str, Any] = {name: model.build() for name, model in self._plan.models.items()}
        if "reference" in self._plan.needs and "reference_model" not in models:
            models["reference_model"] = self._plan.policy.with_original_weights(without_adapter(policy))
        rewards = [reward for reward, _ in self._rewards]
        if self._reward_chat is not None:
            rewards.append(model_reward(models["reward_model"], self._reward_chat, self._trainer))
        rollouts = None if self._rollout_engine is None else Rollouts(self._rollout_engine, self._trainer)
        return Companions(models.get("reference_model"), models.get("teacher_model"), rollouts, tuple(rewards))


def _frozen_copy(policy: ModelPlan) -> ModelPlan:
    """Frozen weights need no more precision than the arithmetic."""
    if policy.loader.param_dtype != "fp32":
        return policy
    return replace(policy, loader=policy.loader.model_copy(update={"param_dtype": policy.loader.dtype}))


def _resolve_section(config: RunConfig, section: AuxiliaryModelConfig, policy: ModelPlan) -> ModelPlan:
    model = ModelConfig.model_construct(**{key: getattr(section, key) for key in ModelConfig.model_fields})
    description = describe_model(model)
    # Frozen weights need no more precision than the arithmetic.
    inherited: dict[str, str] = {"param_dtype": policy.loader.dtype}
    if description.spec.relative_bias is not None:
        inherited["attention"] = "vanilla"
    loader = section.loader or policy.loader.model_copy(update=inherited)
    config = config.model_copy(update={"model": model, "loader": loader, "quantization": section.quantization})
    if section.sharding is None:
        plan = resolve_on_layout(config, description, policy.layout)
    else:
        plan = resolve_model(config.model_copy(update={"sharding": section.sharding}), description)
    return replace(plan, int8_activations=rounds_activations(config, training=True))


def _check_same_vocabulary(name: str, model: ModelPlan, policy: ModelPlan, chat: Chat) -> None:
    """A reference or a teacher is handed the policy's token ids."""
    if not model.description.is_decoder:
        raise ConfigError(f"must be a causal-lm, and is a model for {model.description.task}.", name)
    if model.config.chat_template or model.config.chat_template_kwargs:
        raise ConfigError("reads the text that model.chat_template writes. Remove its own template settings.", name)
    remedy = "Choose a model with the same vocabulary."
    if policy.description.tokens.additions:
        remedy = "Give it the model's added_tokens and special_tokens, or choose one with the same vocabulary."
    size, policy_size = (plan.description.spec.vocab_size for plan in (model, policy))
    if size != policy_size:
        raise ConfigError(f"has a vocabulary of {size:,} tokens, and the model has {policy_size:,}. {remedy}", name)
    token_ids = load_chat(model.config, model.description).tokenizer.get_vocab()
    moved = [token for token, token_id in chat.tokenizer.get_vocab().items() if token_ids.get(token) != token_id]
    if moved:
        raise ConfigError(f"numbers {len(moved):,} tokens differently, {min(moved)!r} among them. {remedy}", name)


def _check_reward_model(model: ModelPlan) -> None:
    if model.description.task != CLASSIFICATION or len(model.description.labels) != 1:
        raise ConfigError("must be a classifier with one label, as trainer_type reward writes.", "reward_model")
