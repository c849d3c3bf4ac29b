"""Packed weights with random codes, and their values by NumPy and ml_dtypes."""

import ml_dtypes
import numpy as np

from elm.quant.format import FORMATS, integers
from elm.quant.packed import Packed, Scheme

# The format, the type of its scales, the type of its zero points if any, and the level of each code.
SCHEMES = {
    "uint2": (integers(2, symmetric=False), "float32", "int8", np.arange(4)),
    "int4": (FORMATS["int4"], "bfloat16", "int8", np.arange(16)),
    "fitted-int4": (FORMATS["int4"], "bfloat16", "uint8", np.arange(16)),
    "int4-with-offsets": (integers(4, symmetric=False), "float32", "float32", np.arange(16)),
    "symmetric-int4": (integers(4, symmetric=True), "float16", None, np.arange(-8, 8)),
    "int8": (integers(8, symmetric=False), "float16", "int8", np.arange(256, dtype=np.uint8).view(np.int8)),
    "fp8": (FORMATS["fp8"], "float32", None, np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn)),
    "mxfp4": (FORMATS["mxfp4"], "uint8", None, np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn)),
}


def random_packed(name, shape, block_size):
    form, scale_dtype, zero_dtype, levels = SCHEMES[name]
    random, levels = np.random.default_rng(0), levels.astype(float)
    blocks = *shape[:-1], -(-shape[-1] // block_size)
    codes = random.choice(np.flatnonzero(np.isfinite(levels)), (*blocks, block_size))
    zeros = random.choice(levels, blocks).astype(zero_dtype) if zero_dtype else None
    if zero_dtype == "float32":
        zeros += random.random(blocks, np.float32)
    elif zero_dtype == "uint8":
        zeros = 16 * zeros + random.integers(16, size=blocks, dtype=np.uint8)
    if scale_dtype == "uint8":
        scales = random.integers(120, 124, blocks, np.uint8)
        factors = scales.view(ml_dtypes.float8_e8m0fnu).astype(float)
    else:
        # As fp16, half of these are subnormal.
        scales = random.uniform(-1.2e-4, 1.2e-4, blocks).astype(scale_dtype)
        factors = scales.astype(float)
    offsets = zeros[..., None] / (16 if zero_dtype == "uint8" else 1) if zero_dtype else 0
    values = (levels[codes] - offsets) * factors[..., None]
    in_bytes = (codes.reshape(*shape[:-1], -1, 8 // form.bits) << np.arange(0, 8, form.bits)).sum(-1).astype(np.uint8)
    scheme = Scheme(form, block_size, scale_dtype, bool(zero_dtype), zero_dtype=zero_dtype or "int8")
    packed = Packed(in_bytes, scales, scheme, -shape[-1] % block_size, zeros)
    return packed, values.reshape(*shape[:-1], -1)[..., : shape[-1]]
