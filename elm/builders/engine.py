"""From a config to an engine. Whatever can be checked without the weights is checked when it is resolved."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from elm.builders.adapters import check_differences, with_abstract_adapters, with_loaded_adapters
from elm.builders.description import describe_model
from elm.builders.model import ModelPlan, resolve_on_layout
from elm.builders.tokenizer import load_chat
from elm.config import ModelConfig, RunConfig
from elm.console import warn
from elm.errors import ConfigError
from elm.infer.capacity import Capacity
from elm.infer.engine import Engine
from elm.infer.requests.preprocessor import Preprocessor
from elm.infer.sampling.constraints import TokenRules
from elm.infer.sampling.params import Defaults
from elm.models.base import Model
from elm.parallel.hosts import is_same_on_all_hosts


@dataclass(frozen=True)
class EnginePlan:
    draft: ModelPlan | None
    preprocessor: Preprocessor
    capacity: Capacity
    draft_tokens: int
    int8_cache: bool
    adapters: Mapping[str, str]

    def build(self, model: Any) -> Engine:
        """`model` holds the weights of the model that the plan was resolved for."""
        draft: Any = None if self.draft is None else self.draft.build()
        return Engine(
            with_loaded_adapters(self.adapters, model),
            self.preprocessor,
            self.capacity,
            num_draft_tokens=self.draft_tokens,
            int8_cache=self.int8_cache,
            draft=draft,
        )


def resolve_engine(config: RunConfig, model: Model) -> EnginePlan:
    """`model` may be abstract."""
    _check_generates(model)
    model = with_abstract_adapters(config, model)
    inference, description, int8_cache = config.inference, model.description, has_int8_cache(config)
    draft = resolve_draft(config, model)
    models = [model] if draft is None else [model, draft.abstract()]
    capacity = Capacity.plan(inference, models, int8_cache)
    image_tokens = description.vision.tokens_in_one_step if description.vision else 0
    budget = image_tokens + inference.max_num_seqs
    if not inference.max_num_batched_tokens and budget > capacity.buckets[-1]:
        capacity = Capacity.plan(inference.model_copy(update={"max_num_batched_tokens": budget}), models, int8_cache)
    if not is_same_on_all_hosts(repr(capacity)):
        raise ConfigError("gives the hosts different engines. Start every process with the same config.", "inference")
    generation = description.repository.read_optional_json("generation_config.json")
    defaults = Defaults.read(generation, description.config, description.spec)
    if inference.speculation and defaults.rules != TokenRules():
        warn("inference.speculation has no effect, as the checkpoint's rules for generation mask each token.")
    chat = load_chat(config.model, description)
    check_differences(config, model, chat.tokenizer)
    preprocessor = Preprocessor(chat, inference, defaults, description.spec, capacity.max_length, config.model.adapter)
    if image_tokens:
        preprocessor.most_image_tokens = capacity.buckets[-1]
    draft_tokens = inference.speculation.tokens if inference.speculation else 0
    return EnginePlan(draft, preprocessor, capacity, draft_tokens, int8_cache, inference.adapters)


def resolve_draft(config: RunConfig, target: Model) -> ModelPlan | None:
    """The draft model shares the mesh of the model that it drafts for."""
    speculation = config.inference.speculation
    if speculation is None or speculation.draft_model is None:
        return None
    draft = ModelConfig(name_or_path=speculation.draft_model)
    description = describe_model(draft)
    size, target_size = (each.spec.vocab_size for each in (description, target.description))
    is_alike = description.task == target.task or (description.is_decoder and target.description.is_decoder)
    if not is_alike or size != target_size:
        raise ConfigError(
            f"must be a {target.task} with the model's {target_size} tokens, and is a {description.task} with {size}.",
            "inference.speculation.draft_model",
        )
    return resolve_on_layout(config.model_copy(update={"model": draft}), description, target.runtime.layout)


def has_int8_cache(config: RunConfig) -> bool:
    return config.quantization is not None and config.quantization.kv_cache == "int8"


def _check_generates(model: Model) -> None:
    if not model.description.generates:
        raise ConfigError(
            f"is {model.task}, and the engine generates from a causal-lm or a seq2seq model.", "model.task"
        )
    if model.runtime.layout.ways("layers") > 1:
        raise ConfigError("has pipeline stages (pp), which the engine does not use. Use tp.", "sharding.axis_dims")
