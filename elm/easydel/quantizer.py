"""EasyDeL's quantizer."""

from typing import Any

from elm.config import QuantizationConfig
from elm.config.document import Document
from elm.config.validation import validate
from elm.easydel.names import as_settings
from elm.models.quantizer import AnyModel, Quantizer

_DEFAULTS = QuantizationConfig()


class EasyDeLQuantizationConfig(QuantizationConfig):
    def __init__(
        self,
        dtype: str = _DEFAULTS.dtype,
        block_size: int | None = None,
        simulate: bool = False,
        use_kernel: bool = True,
        pattern: str = _DEFAULTS.pattern,
        *,
        group_size: int | None = None,
    ) -> None:
        given = {"dtype": dtype, "pattern": pattern, "simulate": simulate, "use_kernel": use_kernel}
        if (size := group_size or block_size) is not None:
            given["block_size"] = size
        super().__init__(**dict(_checked(given)))


class EasyQuantizer(Quantizer):
    def __init__(self, quantization_config: QuantizationConfig | None = None) -> None:
        super().__init__(quantization_config)

    @property
    def pattern(self) -> str:
        return (self.config or _DEFAULTS).pattern

    def quantize_linears(
        self, model: AnyModel, /, *, quantization_pattern: str | None = None, verbose: bool = True
    ) -> AnyModel:
        config = self.config and _checked({**dict(self.config), "pattern": quantization_pattern or self.pattern})
        return Quantizer(config).quantize_linears(model, verbose=verbose)


def _checked(settings: dict[str, Any]) -> QuantizationConfig:
    return validate(Document(as_settings(settings)), QuantizationConfig)
