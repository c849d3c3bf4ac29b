"""The error for a model whose outputs are NaN or infinite."""

import numpy as np

from elm.errors import NumericalError

_NAMES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32"}


def not_finite(what: str, dtype: np.dtype) -> NumericalError:
    """`what` is a plural, such as `logits`. `dtype` is the type that the model computes in."""
    name = _NAMES[np.dtype(dtype).name]
    advice = "Set loader.dtype to bf16 or fp32." if name == "fp16" else "Its weights may be damaged or have diverged."
    return NumericalError(f"The model's {what} are NaN or infinite, as its activations overflow {name}. {advice}")
