"""The whole config, with its `sweep` section and EasyDeL's `actions`."""

from typing import Annotated, Literal, Self

from pydantic import Field, PrivateAttr, model_validator

from elm.config.document import Document
from elm.config.schema.base import OutputPath, Section, word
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


class ServeConfig(Section):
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
    serve: ServeConfig | None = None
    """Serve the model until stopped."""

    @model_validator(mode="after")
    def _is_one(self) -> Self:
        if sum(value is not None for _, value in self) != 1:
            raise ValueError("must be exactly one action.")
        return self


Actions = tuple[Literal["validate", "print", "dump_config", "train"] | Action, ...]


class SweepConfig(Section):
    metric: Annotated[str, Field(min_length=1)] = "auto"
    """What ranks the jobs of `-m`: a logged metric such as `eval_loss`, or an evaluation's `TASK.METRIC`.

    In a pipeline it may begin with a stage's name. `auto` is the first metric of the last evaluation, or else the
    objective's metric.
    """
    direction: Annotated[Literal["auto", "min", "max"], word(minimize="min", maximize="max")] = "auto"
    """Whether the lowest or the highest value wins. `auto` goes by the metric's name."""
    pruner: Annotated[Literal["median", "halving"] | None, word()] = None
    """Stop the training of jobs that do worse than earlier ones, by Optuna's median rule or successive halving."""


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
    sweep: SweepConfig = SweepConfig()
    actions: Actions = ()
    """EasyDeL's spelling of `stages`, which `elm run` performs in order."""

    _pipeline: Document | None = PrivateAttr(None)

    @property
    def pipeline(self) -> Document | None:
        """The whole document, if it has `stages`. The config then holds only their defaults."""
        return self._pipeline

    def with_pipeline(self, document: Document) -> Self:
        copy = self.model_copy()
        copy._pipeline = document
        return copy
