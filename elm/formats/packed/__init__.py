"""Checkpoints whose weights are packed already. Each `quant_method` of `config.json` has one importer."""

import json
from typing import Literal

from pydantic import PositiveInt, ValidationError, field_validator

from elm.errors import CheckpointError
from elm.formats.packed.awq import Awq
from elm.formats.packed.base import Importer, QuantSettings
from elm.formats.packed.bitsandbytes import BitsAndBytes
from elm.formats.packed.compressed_tensors import CompressedTensors
from elm.formats.packed.fp8 import Fp8
from elm.formats.packed.gptq import Gptq
from elm.formats.packed.mxfp4 import Mxfp4
from elm.formats.quantized import CONFIG_KEY, FORMAT_VERSION, stored_plan
from elm.formats.source import TensorSource
from elm.hub import Repository
from elm.models.base import Model
from elm.models.description import Description
from elm.models.quantizer import QuantPlan


class Group(QuantSettings):
    dtype: Literal["nf4", "int4", "mxfp4", "int8", "fp8", "ternary", "binary"]
    block_size: PositiveInt
    modules: list[str]


class AdapterGroup(QuantSettings):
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


IMPORTERS: dict[str, type[Importer]] = {
    "elm": Own,
    "mxfp4": Mxfp4,
    "fp8": Fp8,
    "gptq": Gptq,
    "awq": Awq,
    "bitsandbytes": BitsAndBytes,
    "compressed-tensors": CompressedTensors,
}
_OTHER_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "AutoGPTQ", "quant_config.json": "AutoAWQ"}
_ADVICE = "Use the full-precision checkpoint, with a `quantization` section."


def importer_of(description: Description) -> Importer | None:
    """None if the weights are plain. A method or a variant that elm cannot read is refused."""
    name, settings = description.repository.name, description.config.get(CONFIG_KEY)
    if not settings:
        _refuse_packing_in_other_files(description.repository)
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
                f"{repository.name} is packed with {tool}, as its {file} says, and elm cannot read that. {_ADVICE}"
            )


def _cause(error: ValidationError) -> str:
    fault = error.errors()[0]
    key = ".".join(map(str, (CONFIG_KEY, *fault["loc"])))
    if fault["type"] == "value_error":
        return str(fault["ctx"]["error"])
    if fault["type"] == "missing":
        return f"its config.json lacks {key}"
    if fault["type"] == "extra_forbidden":
        return f"elm does not know the setting {key}"
    allowed = f" (it reads {fault['ctx']['expected']})" if fault["type"] == "literal_error" else ""
    return f"elm cannot read {key}={json.dumps(fault['input'])}{allowed}"
