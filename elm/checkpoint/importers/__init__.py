"""Checkpoints whose weights are packed already. Each `quant_method` of `config.json` has one importer."""

import json

from pydantic import ValidationError

from elm.checkpoint.importers.awq import Awq
from elm.checkpoint.importers.base import Importer
from elm.checkpoint.importers.bitsandbytes import BitsAndBytes
from elm.checkpoint.importers.compressed_tensors import CompressedTensors
from elm.checkpoint.importers.fp8 import Fp8
from elm.checkpoint.importers.gptq import Gptq
from elm.checkpoint.importers.mxfp4 import Mxfp4
from elm.checkpoint.importers.own import Own
from elm.checkpoint.quantized import CONFIG_KEY
from elm.errors import CheckpointError
from elm.hub import Repository
from elm.models.description import Description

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
