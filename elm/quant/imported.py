"""Integer codes that other tools write. elm computes with them, and does not quantize to them."""

from elm.quant.format import QuantFormat, format_named


def integers(bits: int, symmetric: bool) -> QuantFormat:
    """Levels in even steps. Below 8 bits the lowest has the code 0, and at 8 a code is a signed byte."""
    if bits == 8:
        return format_named("int8")
    if not symmetric:
        return QuantFormat(f"uint{bits}", bits, None)
    half = 2 ** (bits - 1)
    return QuantFormat(f"int{bits}", bits, tuple(map(float, range(-half, half))))
