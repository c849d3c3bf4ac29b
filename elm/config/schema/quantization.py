"""The `quantization` section."""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt, ValidationInfo, field_validator, model_validator

from elm.config.schema.base import Regex, Section, word
from elm.config.schema.data import Sources

MX_BLOCK_SIZE = 32


class CalibrationConfig(Section):
    data: Sources
    """Texts or conversations like those that the model will see, in any form that `data.train` takes."""
    samples: PositiveInt = 128
    """How many rows of `max_length` tokens to draw from them."""
    max_length: Annotated[int, Field(ge=2)] = 512
    """Tokens in a sample. Short examples are packed."""


class QuantizationConfig(Section):
    dtype: Annotated[Literal["nf4", "int4", "mxfp4", "int8", "fp8", "ternary", "binary", "none"], word()] = "nf4"
    """The format of the weights."""
    block_size: PositiveInt = 64
    """Weights that share one scale. For mxfp4 it is always 32."""
    pattern: Regex = r"^(?!.*(?:embedding|norm)).*$"
    """A regular expression, searched in each linear layer's Hugging Face path."""
    simulate: bool = False
    """Keep full weights and round them in each pass, for quantization-aware training."""
    use_kernel: bool = True
    """Multiply straight from packed weights. False unpacks them with XLA."""
    activations: Annotated[Literal["auto", "exact", "int8"], word()] = "auto"
    """How the CPU kernels read a packed weight's inputs. auto is int8, but exact in training and with fp32."""
    calibration: CalibrationConfig | None = None
    """Make up for each weight's rounding in the others, as judged on these samples."""
    kv_cache: Annotated[Literal["int8"] | None, word()] = None
    """The format of the KV cache. Given alone, it, `activations` and `use_kernel` quantize no weight."""

    @model_validator(mode="before")
    @classmethod
    def _other_keys_keep_weights(cls, given: Any) -> Any:
        if not isinstance(given, dict) or not given:
            return given
        switched_off = {key for key in ("simulate", "calibration") if given.get(key) in (None, False)}
        asks_for_weights = given.keys() - switched_off - {"kv_cache", "activations", "use_kernel"}
        return given if asks_for_weights else {**given, "dtype": "none"}

    @model_validator(mode="before")
    @classmethod
    def _mxfp4_has_its_own_default(cls, given: Any) -> Any:
        is_mxfp4 = isinstance(given, dict) and str(given.get("dtype")).lower() == "mxfp4"
        return {"block_size": MX_BLOCK_SIZE, **given} if is_mxfp4 else given

    @field_validator("block_size")
    @classmethod
    def _suits_the_format(cls, size: int, info: ValidationInfo) -> int:
        if info.data.get("dtype") == "mxfp4" and size != MX_BLOCK_SIZE:
            raise ValueError(f"must be {MX_BLOCK_SIZE} for mxfp4, which is defined on blocks of that size.")
        return size

    @field_validator("calibration")
    @classmethod
    def _has_weights_to_round(cls, given: CalibrationConfig | None, info: ValidationInfo) -> CalibrationConfig | None:
        if given is not None and (info.data.get("dtype") == "none" or info.data.get("simulate")):
            raise ValueError("needs weights to pack, so it cannot go with `dtype: none` or `simulate`.")
        return given
