"""What a run needs besides its model: reference, teacher and reward models, rewards, and engines on its weights.

All are checked before any weights load.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import jax
from flax import nnx

from elm.builders.description import describe_model
from elm.builders.inference import require_trained_head, resolve_engine, resolve_generation
from elm.builders.mesh import SAFE_SHARE, Fit
from elm.builders.model import ModelPlan, resolve_model, resolve_on_layout, rounds_activations
from elm.builders.rewards import resolve_rewards
from elm.config import AuxiliaryModelConfig, InferenceConfig, ModelConfig, RunConfig, TrainerConfig
from elm.data import Batches
from elm.data.chat.template import Chat
from elm.errors import ConfigError
from elm.files import write_text
from elm.infer.sampling.params import SamplingParams
from elm.layers.weights import named_weights
from elm.models.base import Model, weights_of, with_weights
from elm.ops.matmul.stored import is_stored
from elm.parallel.hosts import is_primary, least_of_hosts
from elm.parallel.mesh import Layout
from elm.rewards.scoring import SampledAnswer
from elm.tasks.base import EnginePlan, GenerationPlan
from elm.tasks.inputs import scores_pairs
from elm.train.auxiliary import AuxiliaryModels, without_adapter
from elm.train.objectives.base import Objective
from elm.train.rewards import model_reward

# The config's section for each of `Objective.needs`.
_SECTIONS = {"reference": "reference_model", "teacher": "teacher_model", "rewards": "reward_model"}

SAMPLE_TOKENS = 48
# A small KV cache leaves most of the memory to training.
_KV_CACHE_SHARE = 0.2


@dataclass(frozen=True)
class AuxiliaryPlan:
    needs: tuple[str, ...]
    models: Mapping[str, ModelPlan]
    """The models that take memory of their own, by the name of their section."""
    configured: frozenset[str]
    """The models that have a section. A reference without one is a second copy of the policy's checkpoint."""
    own_mesh: frozenset[str]
    """The models whose section has a `sharding`. The others share the policy's mesh."""
    policy: ModelPlan
    functions: Sequence[Callable[..., Any]] = ()
    """Reward functions that were given in Python."""

    def originals(self, policy: Model) -> tuple[Model, ...]:
        """Return the weights that a reference under LoRA does not share with the abstract `policy`, to count memory."""
        if "reference" not in self.needs or "reference_model" in self.models:
            return ()
        shared = weights_of(policy).keys() - self.policy.changed_weights(policy).keys()
        return (with_weights(policy, dict.fromkeys(shared)),)

    def on_layout(self, layout: Layout) -> Self:
        """Move the models that share the policy's mesh to `layout`."""
        moved = {name: replace(plan, layout=layout) for name, plan in self.models.items() if name not in self.own_mesh}
        return replace(self, models={**self.models, **moved}, policy=replace(self.policy, layout=layout))


def resolve_auxiliary(
    config: RunConfig, objective: Objective, policy: ModelPlan, functions: Sequence[Callable[..., Any]] = ()
) -> AuxiliaryPlan:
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
        raise ConfigError("is not set, but distillation learns from it.", "teacher_model.name_or_path")
    if functions and "rewards" not in needs:
        raise ConfigError(f"rewards have no use in {trainer.trainer_type}. Remove them, or choose grpo.")
    if "rewards" in needs and not (trainer.rewards or config.reward_model or functions):
        message = "is empty. Add a reward, such as {exact_answer: answer}, or a reward_model."
        raise ConfigError(message, "trainer.rewards")

    models = {name: _resolve_section(config, section, policy) for name, section in sections.items()}
    # With its adapter turned off, a model that began with a trained one would be an earlier stage's.
    began_adapted = bool(policy.config.adapter or policy.config.checkpoint)
    if "reference" in needs and (trainer.lora is None or (began_adapted and trainer.conventions.reference_has_adapter)):
        narrows = trainer.conventions.reference_in_compute_dtype
        models.setdefault("reference_model", _frozen_copy(policy) if narrows else policy)
    own_mesh = frozenset(name for name, section in sections.items() if section.sharding is not None)
    return AuxiliaryPlan(needs, models, frozenset(sections), own_mesh, policy, functions)


def check_auxiliary(plan: AuxiliaryPlan, chat: Chat) -> None:
    for name, model in plan.models.items():
        if name == "reward_model":
            if model.description.is_decoder or not scores_pairs(model.description):
                raise ConfigError("must be a classifier with one label, as trainer_type reward writes.", name)
        elif name in plan.configured:
            _check_same_vocabulary(name, model, plan.policy, chat)


class AuxiliaryLoader:
    """Loads the auxiliary models. Creating one imports the user's reward functions, which resolving never does."""

    def __init__(self, plan: AuxiliaryPlan, config: RunConfig, rollout_engine: EnginePlan | None) -> None:
        self._plan, self._config, trainer = plan, config, config.trainer
        self._rollout_engine = rollout_engine
        self.rewards = resolve_rewards(
            trainer.rewards or (), config, "trainer.rewards", plan.functions, strict=trainer.conventions.strict_rewards
        )
        self._reward_chat = None
        if (scorer := plan.models.get("reward_model")) is not None:
            require_trained_head(scorer)
            self._reward_chat = scorer.load_chat(trainer.conventions)

    def fingerprints(self) -> dict[str, str]:
        """Return the fingerprints for the run's identity. This downloads the models."""
        fingerprints = {}
        if self.rewards.configs or self._plan.functions:
            fingerprints["trainer.rewards"] = self.rewards.fingerprint()
        if self._reward_chat is not None:
            fingerprints["reward_model.tokenizer"] = self._reward_chat.fingerprint
        for name, model in self._plan.models.items():
            if name in self._plan.configured:
                fingerprints[name] = model.fingerprint()
        return fingerprints

    def load(self, policy: Model) -> AuxiliaryModels:
        models: dict[str, Any] = {name: model.build() for name, model in self._plan.models.items()}
        if "reference" in self._plan.needs and "reference_model" not in models:
            models["reference_model"] = self._plan.policy.with_original_weights(without_adapter(policy))
        rewards = self.rewards.build()
        if self._reward_chat is not None:
            rewards.parts.append(model_reward(models["reward_model"], self._reward_chat, self._config.trainer))
        rollout = None
        if self._rollout_engine is not None:
            rollout = partial(_rollout, LiveEngine(self._rollout_engine.build), self._config.trainer)
        share = self._config.inference.hbm_utilization or _KV_CACHE_SHARE
        scoring = self._config.replace(inference=InferenceConfig(max_num_seqs=8, hbm_utilization=share))
        engine = LiveEngine(lambda model: resolve_engine(scoring, model).build(model))
        reference, teacher = models.get("reference_model"), models.get("teacher_model")
        return AuxiliaryModels(reference, teacher, engine, rollout, rewards)


class LiveEngine:
    """An engine on the weights that are training. It is built when it is first needed."""

    def __init__(self, build: Callable[[Model], Any]) -> None:
        self._build, self._engine = build, None

    def __call__(self, model: Model) -> Any:
        engine = self._engine = self._engine or self._build(model)
        engine.set_weights(model)
        return engine


def _rollout(
    engine: LiveEngine, trainer: TrainerConfig, model: Model, prompts: list[list[int]], seeds: list[int]
) -> list[SampledAnswer]:
    """Sample a group of answers to each prompt. A group shares its prompt's KV cache."""
    # The checkpoint's own defaults would draw from another distribution than the one that is trained.
    unbiased = partial(SamplingParams, top_k=0, top_p=1, min_p=0, repetition_penalty=1)
    length, group, temperature = trainer.max_completion_length, trainer.num_generations, trainer.temperature
    params = [unbiased(max_tokens=length, n=group, temperature=temperature, seed=seed) for seed in seeds]
    results = engine(_in_compute_dtype(model)).generate(prompts, params)
    outputs = [output for result in results for output in result.outputs]
    return [SampledAnswer(output.token_ids, output.text, output.finish_reason == "length") for output in outputs]


def _frozen_copy(policy: ModelPlan) -> ModelPlan:
    """Store the weights in the compute dtype, as frozen weights need no more precision."""
    if policy.loader.param_dtype != "fp32":
        return policy
    return replace(policy, loader=policy.loader.replace(param_dtype=policy.loader.dtype))


def _resolve_section(config: RunConfig, section: AuxiliaryModelConfig, policy: ModelPlan) -> ModelPlan:
    model = ModelConfig.model_construct(**{key: getattr(section, key) for key in ModelConfig.model_fields})
    description = describe_model(model)
    # Frozen weights need no more precision than the compute dtype.
    inherited: dict[str, str] = {"param_dtype": policy.loader.dtype}
    if description.spec.relative_bias is not None:
        inherited["attention"] = "vanilla"
    loader = section.loader or policy.loader.replace(**inherited)
    config = config.replace(model=model, loader=loader, quantization=section.quantization)
    if section.sharding is None:
        plan = resolve_on_layout(config, description, policy.layout)
    else:
        plan = resolve_model(config.replace(sharding=section.sharding), description)
    # A resumed run needs the same codes on any machine, which only rounding to nearest gives.
    return replace(plan, int8_activations=rounds_activations(config, training=True), fitted=False)


def _check_same_vocabulary(name: str, model: ModelPlan, policy: ModelPlan, chat: Chat) -> None:
    """A reference or a teacher receives the policy's token ids, so it needs the same vocabulary."""
    if not model.description.is_decoder:
        raise ConfigError(f"must be a causal-lm, but is a model for {model.description.task.name}.", name)
    if model.config.chat_template or model.config.chat_template_kwargs:
        raise ConfigError("reads the text that model.chat_template writes. Remove its own template settings.", name)
    remedy = "Choose a model with the same vocabulary."
    if policy.description.tokens.additions:
        remedy = "Give it the model's added_tokens and special_tokens, or choose one with the same vocabulary."
    size, policy_size = (plan.description.spec.vocab_size for plan in (model, policy))
    if size != policy_size:
        raise ConfigError(f"has a vocabulary of {size:,} tokens, but the model has {policy_size:,}. {remedy}", name)
    token_ids = model.load_chat().tokenizer.get_vocab()
    moved = [token for token, token_id in chat.tokenizer.get_vocab().items() if token_ids.get(token) != token_id]
    if moved:
        raise ConfigError(f"numbers {len(moved):,} tokens differently, {min(moved)!r} among them. {remedy}", name)


def resolve_rollouts(config: RunConfig, model: ModelPlan, fit: Fit | None = None) -> GenerationPlan:
    max_length, positions = config.trainer.sequence_length, model.description.spec.max_positions
    if max_length > positions:
        raise ConfigError(f"is {max_length}, but the model has only {positions} positions.", "trainer.max_length")
    return resolve_generation(beside_training(config, max_length, fit), model.abstract())


def beside_training(config: RunConfig, max_length: int, fit: Fit | None = None) -> RunConfig:
    """Return the config of an engine on the training weights, with no other adapters and a small KV cache.

    On an accelerator the cache takes what `fit` leaves, and at least a tenth, which lies within the fit's margin.
    """
    share = _KV_CACHE_SHARE
    if fit is not None and fit.model.runtime.layout.platform != "cpu":
        training = sum(fit.memory(remat=config.trainer.gradient_checkpointing is True))
        share = max(SAFE_SHARE - training / least_of_hosts(fit.available), 0.1)
    share = config.inference.hbm_utilization or share
    return config.replace_in("inference", max_model_len=max_length, hbm_utilization=share, adapters={})


def _in_compute_dtype(model: Model) -> Model:
    """Cast fp32 matrices to the compute dtype once, since each decoded token reads all of them."""
    dtype = model.runtime.dtype
    wide = {
        name: value
        for name, weight in named_weights(model)
        if len(weight.axes) > 1 and not isinstance(weight, nnx.LoRAParam) and not is_stored(value := weight.get_value())
        if value.dtype.itemsize > dtype.itemsize
    }
    return with_weights(model, jax.tree.map(lambda value: value.astype(dtype), wide))


@dataclass(frozen=True)
class SamplesPlan:
    """The greedy answers to the first prompts of the data, before and after training, for the report."""

    engine: GenerationPlan
    prompts: list[list[int]]
    max_tokens: int

    def write_before(self, model: Model, path: Path) -> None:
        _write(path, [{"prompt": prompt, "before": text} for prompt, text in self._answers(model)])

    def write_after(self, model: Model, path: Path) -> None:
        earlier = {}
        # The run may have begun with fewer samples or none, and the file may have been edited.
        with suppress(OSError, ValueError, LookupError, TypeError):
            earlier = {sample["prompt"]: sample for sample in json.loads(path.read_bytes())}
        answers = self._answers(model)
        _write(path, [earlier.get(prompt, {"prompt": prompt}) | {"output": text} for prompt, text in answers])

    def _answers(self, model: Model) -> list[tuple[str, str]]:
        engine = self.engine.build(model)
        results = engine.generate(self.prompts, SamplingParams(max_tokens=self.max_tokens, temperature=0))
        decode = partial(engine.preprocessor.decode, skip_special_tokens=False)
        return [(decode(result.prompt_token_ids), result.outputs[0].text) for result in results]


def resolve_samples(config: RunConfig, model: ModelPlan, batches: Batches) -> SamplesPlan | None:
    if not config.trainer.sample_generations:
        return None
    if not model.description.is_decoder:
        task = model.description.task.name
        raise ConfigError(f"needs a causal-lm, but this model is for {task}.", "trainer.sample_generations")
    positions = model.description.spec.max_positions
    max_tokens = min(SAMPLE_TOKENS, positions // 2)
    longest_prompt = positions - max_tokens
    prompts = [prompt[-longest_prompt:] for prompt in batches.sample_prompts(config.trainer.sample_generations)]
    max_length = max(map(len, prompts)) + max_tokens
    config = config.replace_in("inference", max_num_seqs=config.inference.seqs)
    return SamplesPlan(resolve_generation(beside_training(config, max_length), model.abstract()), prompts, max_tokens)


def _write(path: Path, samples: list[dict[str, str]]) -> None:
    if is_primary():
        write_text(path, json.dumps(samples, indent=2) + "\n")
