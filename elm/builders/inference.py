"""From a config to the engine that suits its model's task. Whatever needs no weights is checked when it is resolved."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath
from typing import Any

from elm.builders.description import describe_model
from elm.builders.model import ModelPlan, resolve_model, resolve_on_layout
from elm.config import ModelConfig, RunConfig
from elm.console import warn
from elm.data.tokenizer import Tokenizer, template_of
from elm.errors import ConfigError, ElmError
from elm.formats.load import require_head
from elm.formats.peft.banks import open_batchable, read_banks
from elm.formats.peft.folder import PREFIX, PeftAdapter
from elm.hub import Repository
from elm.infer.capacity import Capacity
from elm.infer.engine import Engine
from elm.infer.requests.preprocessor import Preprocessor
from elm.infer.sampling.params import Defaults
from elm.models.base import AnyModel, Model
from elm.models.lora import adapted_parts, with_banks
from elm.parallel.hosts import is_same_on_all_hosts
from elm.tasks.base import EnginePlan, GenerationPlan
from elm.tasks.predictor import Predictor

_KEY = "inference.adapters"


@dataclass(frozen=True)
class InferencePlan:
    model: ModelPlan
    engine: EnginePlan

    def build(self) -> Engine | Predictor:
        require_trained_head(self.model)
        return self.engine.build(self.model.build())

    def identity(self) -> dict[str, Any]:
        """Return what decides the model's outputs, wherever it is stored. This downloads the weights."""
        model, quantization = self.model, self.model.quantization
        # `rounding` is recorded only by its effect, so that what began before that key existed still resumes.
        left_out: Any = {"calibration": {"data"}, "rounding": True}
        return {
            **({"quantization.rounding": "fitted"} if model.fitted else {}),
            "model": model.fingerprint(),
            "tokenizer": model.load_chat().fingerprint,
            "loader.dtype": model.loader.dtype,
            "quantization": quantization and quantization.model_dump(mode="json", exclude=left_out),
        }


def resolve_inference(config: RunConfig) -> InferencePlan:
    model = resolve_model(config, extended=partial(with_abstract_adapters, config))
    return InferencePlan(model, resolve_engine(config, model.abstract()))


def resolve_engine(config: RunConfig, model: Model) -> EnginePlan:
    """Plan the engine of the model's task. `model` may be abstract."""
    return model.description.task.resolve_engine(config, model, partial(resolve_generation, model=model))


def require_trained_head(plan: ModelPlan) -> None:
    """Refuse a classifier that would predict at random. It opens the checkpoint, and so may download it."""
    config, description = plan.config, plan.description
    if not description.task.head or config.from_scratch or config.checkpoint is not None:
        return
    in_adapter = () if description.adapter is None else description.adapter.weights_for(description).tensors
    require_head(plan.abstract(), description.checkpoint.weights, {name.removeprefix(PREFIX) for name in in_adapter})


def resolve_generation(config: RunConfig, model: Model) -> GenerationPlan:
    if model.runtime.layout.ways("layers") > 1:
        raise ConfigError("has pipeline stages (pp), which the engine does not use. Use tp.", "sharding.axis_dims")
    model = with_abstract_adapters(config, model)
    inference, description, kv_format = config.inference, model.description, kv_format_of(config)
    draft = resolve_draft(config, model)
    models = [model] if draft is None else [model, draft.abstract()]
    capacity = Capacity.plan(inference, models, kv_format)
    image_tokens = description.vision.tokens_in_one_step if description.vision else 0
    budget = image_tokens + capacity.seqs
    if not inference.max_num_batched_tokens and budget > capacity.buckets[-1]:
        inference = inference.replace(max_num_batched_tokens=budget, max_num_seqs=capacity.seqs)
        capacity = Capacity.plan(inference, models, kv_format)
    if not is_same_on_all_hosts(repr(capacity)):
        raise ConfigError("gives the hosts different engines. Start every process with the same config.", "inference")
    generation = description.checkpoint.read_optional_json("generation_config.json")
    defaults = Defaults.read(generation, description.config, description.spec)
    chat = description.task.load_chat(config.model, description)
    check_differences(config, model, chat.tokenizer)
    preprocessor = Preprocessor(chat, inference, defaults, description.spec, capacity.max_length, config.model.adapter)
    if image_tokens:
        preprocessor.most_image_tokens = capacity.buckets[-1]
    add_adapters = partial(_with_adapters, inference.adapters, load=True)
    return GenerationPlan(preprocessor, capacity, draft, add_adapters)


def resolve_draft(config: RunConfig, target: Model) -> ModelPlan | None:
    """Plan the draft model for speculative decoding, on the target model's mesh."""
    speculation = config.inference.speculation
    if speculation is None or speculation.draft_model is None:
        return None
    draft = ModelConfig(name_or_path=speculation.draft_model)
    description = describe_model(draft)
    size, target_size = (model.spec.vocab_size for model in (description, target.description))
    is_alike = description.task is target.description.task or (description.is_decoder and target.description.is_decoder)
    if not is_alike or size != target_size:
        raise ConfigError(
            f"must be a {target.task} with the model's {target_size} tokens, not a {description.task} with {size}.",
            "inference.speculation.draft_model",
        )
    return resolve_on_layout(config.replace(model=draft), description, target.runtime.layout)


def kv_format_of(config: RunConfig) -> str | None:
    return config.quantization.kv_cache if config.quantization else None


def with_abstract_adapters(config: RunConfig, model: AnyModel) -> AnyModel:
    """Check `inference.adapters`, and add their shapes to the model so that memory estimates count them."""
    adapters = config.inference.adapters
    if not adapters:
        return model
    if not model.description.is_decoder:
        raise ConfigError(f"is for models that continue a prompt, but this is {model.task}. Use model.adapter.", _KEY)
    if config.model.adapter is not None or adapted_parts(model):
        raise ConfigError(f"needs a base without an adapter. List model.adapter in {_KEY} too, or merge it.", _KEY)
    if (served := served_name(config)) in adapters:
        raise ConfigError("has the name under which the base is served. Rename one.", f"{_KEY}.{served}")
    return _with_adapters(adapters, model, load=False)


def served_name(config: RunConfig) -> str:
    return config.inference.served_model_name or config.model.checkpoint or config.model.name_or_path


def check_differences(config: RunConfig, model: Model, tokenizer: Tokenizer) -> None:
    """Refuse an adapter that would meet other weights or prompts than it was trained on, unless the config asks so."""
    base = model.description.checkpoint
    for name, path in config.inference.adapters.items():
        adapter, key = PeftAdapter(path), f"{_KEY}.{name}"
        adapter.changed_tower(model.description)  # This logs the tensors that elm leaves out.
        settings = adapter.config
        trained_on, revision = str(settings.get("base_model_name_or_path") or base.name), settings.get("revision")
        if PurePath(trained_on).name.lower() != PurePath(base.name).name.lower():
            # A name proves nothing, since a base may have been copied or quantized.
            warn(f"{key} was trained on {trained_on}, but is served on {base.name}.")
        is_same_repository = trained_on == base.name and not base.is_local and base.revision is None
        if is_same_repository and revision and Repository(base.name, revision).commit != base.commit:
            raise ConfigError(
                f"was trained on {base.name} at {revision}, which has changed since. "
                "Set model.revision to that, or to main for today's weights.",
                key,
            )
        template = template_of(adapter)
        if template and not config.model.chat_template and _prompt(tokenizer, template) != _prompt(tokenizer, None):
            raise ConfigError(
                "was trained with another chat template than the base's, and all adapters share one. "
                "Choose it with model.chat_template, or serve this adapter alone as model.adapter.",
                key,
            )


def _prompt(tokenizer: Tokenizer, template: str | dict[str, str] | None) -> str | None:
    """Render a short conversation, to tell a different template from one that was only reworded."""
    turns = [{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")]
    template = template.get("default") if isinstance(template, dict) else template
    try:
        return tokenizer.apply_chat_template(turns, chat_template=template, add_generation_prompt=True, tokenize=False)
    except Exception:  # A template is a program, and can fail in any way. The base may have none.
        return None


def _with_adapters(adapters: Mapping[str, str], model: AnyModel, *, load: bool) -> AnyModel:
    if not adapters:
        return model
    opened = []
    for name, path in adapters.items():
        try:
            opened.append(open_batchable(model, PeftAdapter(path)))
        except ElmError as error:
            raise ConfigError(f"cannot be served. {error}", f"{_KEY}.{name}") from error
    return with_banks(model, read_banks(model, opened, load=load))
