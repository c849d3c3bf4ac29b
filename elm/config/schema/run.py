"""The whole config."""

from elm.config.schema.actions import Actions
from elm.config.schema.base import Section
from elm.config.schema.data import DataConfig
from elm.config.schema.evaluation import EvalConfig
from elm.config.schema.inference import InferenceConfig
from elm.config.schema.model import LoaderConfig, ModelConfig
from elm.config.schema.quantization import QuantizationConfig
from elm.config.schema.sharding import ShardingConfig
from elm.config.schema.trainer import TrainerConfig


class CompanionConfig(ModelConfig):
    """A second model of a run. It takes the run's `loader` and `sharding` unless it has its own."""

    loader: LoaderConfig | None = None
    """In place of the run's `loader`."""
    sharding: ShardingConfig | None = None
    """In place of the run's `sharding`."""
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
    reference_model: CompanionConfig | None = None
    teacher_model: CompanionConfig | None = None
    reward_model: CompanionConfig | None = None
    actions: Actions = ()
    """What `elm run` does, in order."""
