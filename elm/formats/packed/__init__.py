"""Importers for checkpoints that are already quantized, one for each `quant_method` of `config.json`.

To add one, subclass `ForeignImporter` with the fields of its `quantization_config`, and list it in `IMPORTERS`.
"""

import json
from typing import Literal

from pydantic import PositiveInt, ValidationError, field_validator

from elm.errors import CheckpointError
from elm.formats.packed.base import Importer, QuantSettings
from elm.formats.packed.bitsandbytes import BitsAndBytes
from elm.formats.packed.compressed_tensors import CompressedTensors
from elm.formats.packed.floats import Fp8, Mxfp4
from elm.formats.packed.gptq import Awq, Gptq
from elm.formats.quantized import CONFIG_KEY, FORMAT_VERSION, stored_plan
from elm.formats.source import TensorSource
from elm.hub import Repository
from elm.models.base import Model
from elm.models.description import Description
from elm.models.quantizer import QuantPlan

_OTHER_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "AutoGPTQ", "quant_config.json": "AutoAWQ"}
_ADVICE = "Use the full-precision checkpoint, with a `quantization` section."


class Group(QuantSettings):
    dtype: Literal["nf4", "int4", "mxfp4", "int8", "fp8", "ternary", "binary"]
    block_size: PositiveInt
    zero_dtype: Literal["int8", "uint8"] = "int8"
    modules: list[str]


class AdapterGroup(QuantSettings):
    rank: PositiveInt
    has_gain: bool
    modules: list[str]


class ElmImporter(Importer):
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


IMPORTERS: dict[str, type[Importer]] = {
    "elm": ElmImporter,
    "mxfp4": Mxfp4,
    "fp8": Fp8,
    "gptq": Gptq,
    "awq": Awq,
    "bitsandbytes": BitsAndBytes,
    "compressed-tensors": CompressedTensors,
}


def importer_of(description: Description) -> Importer | None:
    """Return None if the weights are not quantized. Refuse a method or a variant that elm cannot read."""
    name, settings = description.checkpoint.name, description.config.get(CONFIG_KEY)
    if not settings:
        _refuse_packing_in_other_files(description.checkpoint)
        return None
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if not isinstance(method, str) or method not in IMPORTERS:
        raise CheckpointError(
            f"{name} is already packed with {method or 'an unnamed method'}, which elm cannot read. "
            f"It reads {', '.join(IMPORTERS)}. {_ADVICE}"
        )
    try:
        return IMPORTERS[method].model_validate(settings)
    except ValidationError as error:
        raise CheckpointError(f"{name} is packed with {method}, and {_cause(error)}. {_ADVICE}") from error


def _refuse_packing_in_other_files(repository: Repository) -> None:
    """ModelOpt, and early AutoGPTQ and AutoAWQ, leave `config.json` as it was and write a file of their own."""
    for file, tool in _OTHER_FILES.items():
        settings = repository.read_optional_json(file)
        section = settings.get("quantization", settings) if isinstance(settings, dict) else {}
        # ModelOpt has no `quant_algo` where it quantizes only the KV cache.
        if isinstance(section, dict) and any(section.get(key) for key in ("quant_algo", "bits", "w_bit")):
            raise CheckpointError(
                f"{repository.name} is packed with {tool}, as its {file} says, but elm cannot read that. {_ADVICE}"
            )


def _cause(error: ValidationError) -> str:
    detail = error.errors()[0]
    key = ".".join(map(str, (CONFIG_KEY, *detail["loc"])))
    if detail["type"] == "value_error":
        return str(detail["ctx"]["error"])
    if detail["type"] == "missing":
        return f"its config.json lacks {key}"
    if detail["type"] == "extra_forbidden":
        return f"elm does not know the setting {key}"
    allowed = f" (it reads {detail['ctx']['expected']})" if detail["type"] == "literal_error" else ""
    return f"elm cannot read {key}={json.dumps(detail['input'])}{allowed}"
