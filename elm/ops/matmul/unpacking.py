"""Decode packed codes in a GPU's registers, a word of 32 bits at a time."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector
from jaxtyping import Array, Float, UInt8, UInt32

from elm.ops.common import Ref
from elm.quant.format import QuantFormat

# This file needs jax 0.11, but types are checked with 0.10 too.
# mypy: disable-error-code="call-arg"

Words = UInt32[Array, "rows words"]


def levels_of(form: QuantFormat, words: Words) -> tuple[list[Float[Array, "rows words"]], float]:
    """Return a plane for each code of a word, from its lowest bits on, and the offset by which all are too large."""
    bits, count = form.bits, 32 // form.bits
    if form.levels is not None:
        return _looked_up(form.levels, bits, words), 0
    if form.code_dtype == jnp.int8:
        # A GPU converts integers slowly, so a code becomes the top of the mantissa of 2^bits.
        words = words ^ np.uint32(0x80808080) if bits == 8 else words
        top = 23 - bits
        planes = (_shifted(words, top - place * bits) & ((2**bits - 1) << top) for place in range(count))
        return [(plane | ((127 + bits) << 23)).view(jnp.float32) for plane in planes], 2**bits + 128 * (bits == 8)
    even, odd = (_halves(fp8_as_fp16(part)) for part in (words << 8, words))
    return [256 * half for pair in zip(even, odd, strict=True) for half in pair], 0


def fp8_as_fp16(bits: Array) -> Array:
    """With a zero after its sign, the E4M3 number at the top of each 16 bits is an fp16 number 256 times smaller."""
    sign, rest = np.array([0x80008000, 0x3F803F80], np.uint32).astype(bits.dtype)
    return bits & sign | (bits >> 1) & rest


def _shifted(words: Words, left: int) -> Words:
    return words << left if left >= 0 else words >> -left


def _halves(words: Words) -> list[Array]:
    return [part.astype(jnp.uint16).view(jnp.float16).astype(jnp.float32) for part in (words, words >> 16)]


def _looked_up(levels: tuple[float, ...], bits: int, words: Words) -> list[Array]:
    """Look up fp16 levels, four codes at a time. A permutation reaches eight bytes, so 16 levels take two."""
    table = (
        np.pad(np.array(levels, np.float16), (0, 16 - len(levels))).view(np.uint8).reshape(16, 2).T.copy().view("<u4")
    )

    def look_up(quarters: np.ndarray, codes: Words, from_upper: Words) -> Words:
        lower = permute_bytes(quarters[0], quarters[1], codes)
        return permute_bytes(lower, permute_bytes(quarters[2], quarters[3], codes), from_upper) if bits == 4 else lower

    by_place: dict[int, Array] = {}
    for first in range(4 // bits):
        # One code of each nibble. The top bit of a 4-bit code instead chooses between the two tables.
        nibbles = (words >> first * bits) & 0x11111111 * min(2**bits - 1, 7)
        from_upper = (words >> 1) & 0x44444444 | 0x32103210
        for half in (0, 1):
            low, high = (look_up(quarters, nibbles >> 16 * half, from_upper >> 16 * half) for quarters in table)
            planes = (plane for pair in (0x5140, 0x7362) for plane in _halves(permute_bytes(low, high, pair)))
            by_place |= {(4 * half + nibble) * 4 // bits + first: plane for nibble, plane in enumerate(planes)}
    return [by_place[place] for place in sorted(by_place)]


def permute_bytes(*operands: Any) -> Words:
    """PTX's `prmt`: each of the third operand's four low nibbles picks one of the eight bytes of the first two."""
    arrays = [operand for operand in operands if isinstance(operand, Array)]
    names = iter(range(1, 4))
    arguments = ", ".join(f"${next(names)}" if isinstance(operand, Array) else hex(operand) for operand in operands)

    def permute(*registers: ir.Value) -> ir.Value:
        result = registers[0]
        for lane in range(result.type.shape[0]):
            lanes = [vector.extract(register, [], [lane]) for register in registers]
            word: Any = llvm.inline_asm(lanes[0].type, lanes, f"prmt.b32 $0, {arguments};", "=r" + ",r" * len(lanes))
            result = vector.insert(word, result, [], [lane])
        return result

    return _by_register(permute, arrays[0].shape, plgpu.Layout.WGMMA, *arrays)


def load_bytes(ref: Ref) -> UInt8[Array, "rows bytes"]:
    """Each thread gets eight adjacent bytes, where a product's layout would give it two adjacent values."""
    return plgpu.load(ref, layout=plgpu.Layout.WGMMA_UPCAST_4X, optimized=False)


def as_words(codes: UInt8[Array, "rows bytes"]) -> Words:
    """View the result of `load_bytes` as words. Pallas cannot change the width of a value's elements."""

    def view(register: ir.Value) -> ir.Value:
        return vector.bitcast(ir.VectorType.get((2,), ir.IntegerType.get_signless(32)), register)

    return _by_register(view, (len(codes), codes.shape[1] // 4), plgpu.Layout.WGMMA_UPCAST_4X, codes)


def _by_register(function: Any, shape: tuple[int, ...], layout: Any, *arrays: Array) -> Words:
    result = plgpu.ShapeDtypeStruct(shape, jnp.uint32, layout=plgpu.Layout.WGMMA)

    @plgpu.inline_mgpu(arg_types=[layout] * len(arrays), return_type=result)
    def apply(_: Any, *values: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        registers = np.frompyfunc(function, len(values), 1)(*(value.registers for value in values))
        return mgpu.FragmentedArray(_registers=registers, _layout=mgpu.WGMMA_LAYOUT, _is_signed=False)

    return apply(*arrays)
