"""How a model runs: its mesh, dtypes, kernels and dropout, and the error for a dtype that overflows."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from elm.errors import NumericalError
from elm.ops.native.library import available
from elm.parallel.mesh import Layout


@dataclass(frozen=True)
class DropoutRates:
    """The fraction of values that training zeroes at each site, for inputs that have `dropout_keys`."""

    embedding: float = 0
    attention: float = 0
    """This applies to the softmax's weights."""
    mixer_output: float = 0
    activation: float = 0
    """This applies before an MLP's last projection."""
    feed_forward_output: float = 0
    output: float = 0
    """This applies after the last norm of an encoder-decoder's encoder and decoder."""
    pooler: float = 0
    """This applies to the input of that layer of a head, as do the three below."""
    classifier: float = 0
    token_classifier: float = 0
    span_classifier: float = 0


@dataclass(frozen=True)
class Runtime:
    layout: Layout
    dtype: np.dtype
    param_dtype: np.dtype
    precision: str = "default"
    attention: Literal["vanilla", "flash"] = "vanilla"
    use_kernel: bool = True
    """Whether products may use a kernel in place of XLA."""
    offload_activations: bool = False
    """Whether training keeps each layer's input in host memory."""
    dropout: DropoutRates = DropoutRates()
    int8_activations: bool = False
    """Whether the CPU kernels round the inputs of packed weights, and multiply in integers."""
    fp8_activations: bool = False
    """Whether a GPU rounds the inputs of FP8 weights, and multiplies in FP8."""

    @property
    def cpu_kernels(self) -> bool:
        return self.use_kernel and self.dtype != np.float16 and available(self.layout.platform)

    @property
    def exchange_dtype(self) -> np.dtype:
        """The dtype of activations saved between layers, and of all-reduces. fp16 would overflow in both."""
        narrow = self.layout.platform != "cpu" and self.dtype != np.float16
        return self.dtype if narrow else np.dtype(np.float32)

    @property
    def activation_dtype(self) -> np.dtype:
        """The CPU kernels round their inputs themselves. XLA's CPU back end would make a slow pass of each rounding."""
        return np.dtype(np.float32) if self.cpu_kernels else self.dtype


_NAMES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32"}


def not_finite(what: str, dtype: np.dtype) -> NumericalError:
    """`what` is a plural, such as `logits`. `dtype` is the type that the model computes in."""
    name = _NAMES[np.dtype(dtype).name]
    advice = "Set loader.dtype to bf16 or fp32." if name == "fp16" else "Its weights may be damaged or have diverged."
    return NumericalError(f"The model's {what} are NaN or infinite, as its activations overflow {name}. {advice}")
