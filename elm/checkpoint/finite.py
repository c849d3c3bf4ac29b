"""Refusing weights that are NaN or infinite, as they are read and written."""

import ml_dtypes
import numpy as np

from elm.errors import CheckpointError

# For each float, the lowest bit pattern that is not a finite positive number.
_FIRST_NON_FINITE = {
    np.dtype(ml_dtypes.float8_e4m3fn): 0x7F,
    np.dtype(np.float16): 0x7C00,
    np.dtype(ml_dtypes.bfloat16): 0x7F80,
    np.dtype(np.float32): 0x7F80_0000,
    np.dtype(np.float64): 0x7FF0 << 48,
}


def require_finite(values: np.ndarray, tensor: str, owner: str) -> np.ndarray:
    """Return `values`. A lone number may be infinite, as the clipping bounds of some towers are."""
    if not (_is_finite(values) or (values.ndim == 0 and np.isinf(values))):
        raise CheckpointError(
            f"{owner} has values in {tensor} that are not finite (NaN or infinite). "
            "It is damaged, or its training diverged."
        )
    return values


def checked_cast(values: np.ndarray, dtype: np.dtype, tensor: str) -> np.ndarray:
    """Of the types that hold weights, only fp16 has too small a range for real ones."""
    if dtype != np.float16 or values.dtype == dtype:
        return values.astype(dtype, copy=False)
    with np.errstate(over="ignore"):
        narrowed = values.astype(dtype)
    if not _is_finite(narrowed) and _is_finite(values):
        raise CheckpointError(f"{tensor} has values above 65504, which overflow fp16. Use bf16 or fp32.")
    return narrowed


def _is_finite(values: np.ndarray) -> bool:
    """It compares the bits as integers, which takes no memory and is many times faster than `isfinite` on 16 bits."""
    if values.dtype == ml_dtypes.float8_e8m0fnu:  # It has no sign, and one NaN.
        return bool(values.view(np.uint8).max(initial=0) < 0xFF)
    if (limit := _FIRST_NON_FINITE.get(values.dtype)) is None:
        return True
    size = values.dtype.itemsize
    positive, negative = (int(values.view(f"{kind}{size}").max(initial=0)) for kind in "iu")
    return positive < limit and negative < limit + (1 << 8 * size - 1)
