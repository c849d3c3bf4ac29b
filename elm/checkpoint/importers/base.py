"""What an importer is."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, model_validator

from elm.checkpoint.source import TensorSource
from elm.models.base import Model
from elm.models.quantizer import QuantPlan


class Settings(BaseModel):
    """A part of `quantization_config`. Its fields' types say which variants elm reads, and other keys are refused."""

    model_config = ConfigDict(extra="forbid", frozen=True)
    inert: ClassVar[frozenset[str]] = frozenset()
    """Keys that record how the weights were calibrated, or choose another tool's kernels."""

    @model_validator(mode="before")
    @classmethod
    def _without_inert(cls, given: Any) -> Any:
        """Tools also write null for each feature that a checkpoint does not use."""
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if key not in cls.inert and value not in (None, {})}


class Importer(Settings, ABC):
    quant_method: str

    @property
    def rounds_activations(self) -> bool:
        """Whether the method's own kernels also quantize each product's input."""
        return False

    @abstractmethod
    def plan(self, model: Model, source: TensorSource | None) -> QuantPlan:
        """The layers that are stored packed. Without a source, those that the config implies."""

    @abstractmethod
    def translate(self, model: Model, source: TensorSource) -> TensorSource:
        """The source with the model's packed weights in elm's stored form."""
