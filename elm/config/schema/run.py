"""The whole config, with its `eval` and `actions` sections."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from elm.config.schema.base import InputPath, OutputPath, Section
from elm.config.schema.data import DataConfig
from elm.config.schema.inference import InferenceConfig
from elm.config.schema.model import LoaderConfig, ModelConfig, QuantizationConfig, ShardingConfig
from elm.config.schema.trainer import TrainerConfig


class EvalAction(Section):
    tasks: tuple[str, ...] | None = None
    """Replaces `eval.tasks`."""
    num_fewshot: int | None = Field(None, ge=0)
    """Replaces `eval.num_fewshot`."""
    output_path: OutputPath | None = None
    """A new file for the scores, as JSON."""


class ServeAction(Section):
    host: str = "127.0.0.1"
    """The address to listen on."""
    port: int = Field(8000, ge=0, le=65535)
    """The port to listen on."""
    no_auth: bool = False
    """Allow serving on a non-loopback address without an API key."""


class Action(Section):
    to_yaml: OutputPath | None = None
    """Save the resolved config in this file."""
    to_json: OutputPath | None = None
    """Save the resolved config in this file, as JSON."""
    eval: EvalAction | None = None
    """Score the model."""
    serve: ServeAction | None = None
    """Serve the model until stopped."""

    @model_validator(mode="after")
    def _is_one(self) -> Self:
        if sum(value is not None for _, value in self) != 1:
            raise ValueError("must be exactly one action.")
        return self


Actions = tuple[Literal["validate", "print", "dump_config", "train"] | Action, ...]


class EvalConfig(Section):
    tasks: tuple[str, ...] = Field(("perplexity",), min_length=1)
    """`perplexity` and `kl` read `data.eval`. Other names are tasks, groups or tags of lm-evaluation-harness.

    A model that is not a causal-lm is scored on `data.eval` by its own task's metrics. By default, so are the rows of
    dpo, kto, orpo, grpo and reward by their objective's, which can also be named here.
    """
    max_length: Annotated[int, Field(ge=2)] | Literal["auto"] = "auto"
    """The window length of `perplexity` and `kl`. `auto` keeps rows whole, and cuts plain text every 512 tokens.

    Other tasks use `inference.max_model_len`.
    """
    include_path: InputPath | None = None
    """A folder of your own lm-eval task files."""
    num_fewshot: int | None = Field(None, ge=0)
    """The number of few-shot examples for lm-eval tasks. By default each task's own."""
    limit: int | None = Field(None, ge=1)
    """Score only this many questions of each lm-eval task."""
    apply_chat_template: bool = False
    """Apply the chat template to the questions of lm-eval tasks."""


class AuxiliaryModelConfig(ModelConfig):
    """A second model of a run. It takes the run's `loader` and `sharding` unless it has its own."""

    loader: LoaderConfig | None = None
    """Replaces the run's `loader`."""
    sharding: ShardingConfig | None = None
    """Replaces the run's `sharding`."""
    quantization: QuantizationConfig | None = None
    """How this model is quantized."""


class RunConfig(Section):
    model: ModelConfig
    loader: LoaderConfig = LoaderConfig()
    sharding: ShardingConfig = ShardingConfig()
    quantization: QuantizationConfig | None = None
    data: DataConfig = DataConfig()
    trainer: TrainerConfig = TrainerConfig()
    inference: InferenceConfig = InferenceConfig()
    eval: EvalConfig = EvalConfig()
    reference_model: AuxiliaryModelConfig | None = None
    teacher_model: AuxiliaryModelConfig | None = None
    reward_model: AuxiliaryModelConfig | None = None
    actions: Actions = ()
    """The actions that `elm run` performs, in order."""
