"""The whole config, with its `actions`."""

from typing import Literal, Self

from pydantic import Field, model_validator

from elm.config.schema.base import OutputPath, Section
from elm.config.schema.data import DataConfig
from elm.config.schema.eval import EvalConfig
from elm.config.schema.inference import InferenceConfig
from elm.config.schema.model import AuxiliaryModelConfig, LoaderConfig, ModelConfig, QuantizationConfig, ShardingConfig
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
