"""elm's own packed exports."""

from typing import Literal

from pydantic import PositiveInt, field_validator

from elm.checkpoint.importers.base import Importer, Settings
from elm.checkpoint.quantized import FORMAT_VERSION, stored_plan
from elm.checkpoint.source import TensorSource
from elm.models.base import Model
from elm.models.quantizer import QuantPlan


class Group(Settings):
    dtype: Literal["nf4", "int4", "mxfp4", "int8", "fp8", "ternary", "binary"]
    block_size: PositiveInt
    modules: list[str]


class AdapterGroup(Settings):
    rank: PositiveInt
    has_gain: bool
    modules: list[str]


class Own(Importer):
    format_version: int
    groups: list[Group]
    adapters: tuple[AdapterGroup, ...] = ()

    @field_validator("format_version")
    @classmethod
    def _is_known(cls, version: int) -> int:
        if version > FORMAT_VERSION:
            raise ValueError("was quantized by a newer elm. Upgrade to load it")
        return version

    def plan(self, model: Model, source: TensorSource | None) -> QuantPlan:
        return stored_plan(model.description)

    def translate(self, model: Model, source: TensorSource) -> TensorSource:
        return source
