"""The sections of a config. Nothing in this package touches a device or the network."""

from elm.config.schema.data import DataConfig, SourceConfig
from elm.config.schema.eval import EvalConfig
from elm.config.schema.inference import InferenceConfig
from elm.config.schema.model import (
    AuxiliaryModelConfig,
    DistributedConfig,
    LoaderConfig,
    ModelConfig,
    QuantizationConfig,
    ShardingConfig,
)
from elm.config.schema.run import RunConfig
from elm.config.schema.trainer import LoraConfig, TrainerConfig
from elm.config.yaml_file import dump_config

__all__ = [
    "AuxiliaryModelConfig",
    "DataConfig",
    "DistributedConfig",
    "EvalConfig",
    "InferenceConfig",
    "LoaderConfig",
    "LoraConfig",
    "ModelConfig",
    "QuantizationConfig",
    "RunConfig",
    "ShardingConfig",
    "SourceConfig",
    "TrainerConfig",
    "dump_config",
]
