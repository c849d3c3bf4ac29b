"""Fine-tune, quantize, merge, evaluate and serve Hugging Face models in JAX, from one YAML file."""

import importlib
from typing import TYPE_CHECKING, Any

from elm.errors import (
    CheckpointError,
    ConfigError,
    DataError,
    ElmError,
    GateError,
    NumericalError,
    RequestError,
    TrainingError,
)

if TYPE_CHECKING:
    from elm.builders import build_engine, build_model, build_tokenizer, build_trainer
    from elm.config import QuantizationConfig
    from elm.easydel import eLargeModel
    from elm.infer.sampling.params import SamplingParams
    from elm.load import load_config
    from elm.merging.run import merge
    from elm.models.family import Family, register_family
    from elm.models.quantizer import Quantizer
    from elm.pipeline.runner import run
    from elm.tasks import register_task

# Imported on first use, so that `import elm` is quick and touches no device.
_HOMES = {
    "Family": "elm.models.family",
    "QuantizationConfig": "elm.config",
    "Quantizer": "elm.models.quantizer",
    "SamplingParams": "elm.infer.sampling.params",
    "build_engine": "elm.builders",
    "build_model": "elm.builders",
    "build_tokenizer": "elm.builders",
    "build_trainer": "elm.builders",
    "eLargeModel": "elm.easydel",
    "load_config": "elm.load",
    "merge": "elm.merging.run",
    "register_task": "elm.tasks",
    "register_family": "elm.models.family",
    "run": "elm.pipeline.runner",
}

__all__ = [
    "CheckpointError",
    "ConfigError",
    "DataError",
    "ElmError",
    "Family",
    "GateError",
    "NumericalError",
    "QuantizationConfig",
    "Quantizer",
    "RequestError",
    "SamplingParams",
    "TrainingError",
    "build_engine",
    "build_model",
    "build_tokenizer",
    "build_trainer",
    "eLargeModel",
    "load_config",
    "merge",
    "register_family",
    "register_task",
    "run",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'elm' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
