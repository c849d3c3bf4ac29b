"""From a config to an engine. Whatever can be checked without the weights is checked when it is resolved."""

from dataclasses import dataclass
from typing import Any

import jax

from elm.builders.description import describe_model
from elm.builders.model import ModelPlan, resolve_on_layout
from elm.builders.tokenizer import load_chat
from elm.config import InferenceConfig, ModelConfig, RunConfig
from elm.errors import ConfigError
from elm.infer.capacity import Capacity
from elm.infer.engine import Engine
from elm.infer.intake import Intake
from elm.infer.params import Defaults
from elm.models.base import Model


@dataclass(frozen=True)
class EnginePlan:
    draft: ModelPlan | None
    intake: Intake
    capacity: Capacity
    draft_tokens: int
    int8_cache: bool

    def build(self, model: Any) -> Engine:
        """`model` holds the weights of the model that the plan was resolved for."""
        draft: Any = None if self.draft is None else self.draft.build()
        return Engine(
            model, self.intake, self.capacity, guesses=self.draft_tokens, int8_cache=self.int8_cache, draft=draft
        )


def resolve_engine(config: RunConfig, model: Model) -> EnginePlan:
    """`model` may be abstract."""
    _check_generates(model)
    inference, description, int8_cache = config.inference, model.description, has_int8_cache(config)
    if description.task == "seq2seq":
        refuse_paged_settings(config, description.task, "max_num_batched_tokens")
        draft = None
        capacity = Capacity.in_cohorts(inference, description.architecture)
    else:
        draft = resolve_draft(config, model)
        models: list[Any] = [model] if draft is None else [model, draft.abstract()]
        capacity = Capacity.plan(inference, models, int8_cache)
    defaults = Defaults.read(description.repository.read_optional_json("generation_config.json"), description.config)
    chat = load_chat(config.model, description)
    intake = Intake(chat, inference, defaults, description.architecture, capacity.max_length)
    draft_tokens = inference.speculation.tokens if inference.speculation else 0
    return EnginePlan(draft, intake, capacity, draft_tokens, int8_cache)


def resolve_draft(config: RunConfig, target: Model) -> ModelPlan | None:
    """The draft model shares the mesh of the model that it drafts for."""
    speculation = config.inference.speculation
    if speculation is None or speculation.draft_model is None:
        return None
    draft = ModelConfig(name_or_path=speculation.draft_model)
    description = describe_model(draft)
    size, target_size = (each.architecture.vocab_size for each in (description, target.description))
    if (description.task, size) != ("causal-lm", target_size):
        raise ConfigError(
            f"must be a causal-lm with the model's {target_size} tokens, and is a {description.task} with {size}.",
            "inference.speculation.draft_model",
        )
    return resolve_on_layout(config.model_copy(update={"model": draft}), description, target.runtime.layout)


def has_int8_cache(config: RunConfig) -> bool:
    return config.quantization is not None and config.quantization.kv_cache == "int8"


def refuse_paged_settings(config: RunConfig, task: str, *more: str) -> None:
    """Refuse the settings that only a causal-lm's engine uses, and `more` keys of `inference`."""
    for key in ("speculation", "decode_steps", "num_pages", "hbm_utilization", "page_size", *more):
        if getattr(config.inference, key) != InferenceConfig.model_fields[key].default:
            raise ConfigError(f"does nothing for the task {task}. Remove it.", f"inference.{key}")
    if config.quantization is not None and config.quantization.kv_cache is not None:
        raise ConfigError(f"does nothing for the task {task}. Remove it.", "quantization.kv_cache")


def require_one_host() -> None:
    if jax.process_count() > 1:
        raise ConfigError(f"The engine runs on one host, and this job has {jax.process_count()}. Start one on each.")


def _check_generates(model: Model) -> None:
    if model.task not in ("causal-lm", "seq2seq"):
        raise ConfigError(
            f"is {model.task}, and the engine generates from a causal-lm or a seq2seq model.", "model.task"
        )
    if model.runtime.layout.ways("layers") > 1:
        raise ConfigError("has pipeline stages (pp), which the engine does not use. Use tp.", "sharding.axis_dims")
    require_one_host()
