"""Products with packed weights, in Mosaic GPU's interpreter and compiled."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from elm.ops.matmul import mosaic
from elm.ops.matmul.accelerator import matmul
from elm.ops.matmul.stored import Indexed
from elm.ops.runtime import Runtime
from elm.plan.hlo import count_work
from elm.quant.format import NF4_LEVELS
from elm.quant.packed import abstract_packed, pack, scheme_named
from tests.gpu.programs import call_on, compiled
from tests.lowering import lowered_for
from tests.packed_weights import SCHEMES, random_packed

BF16 = jnp.dtype(jnp.bfloat16)


def check_product(stack, values, tile=8, rounded=None, in_fp8=False):
    """Two tiles with different matrices, and a third that must not be read."""
    x = np.random.default_rng(0).normal(size=(3 * tile, values.shape[2])).astype(np.float32 if in_fp8 else BF16)
    x[2 * tile :] = np.nan
    found = jax.jit(partial(mosaic.product, in_fp8=in_fp8))(x, stack, np.array([1, 0, 0]), np.int32(2))
    tiles = np.split((rounded or np.float64)(x), 3)
    # The kernel rounds each weight to the inputs' dtype, as XLA does.
    values = values if in_fp8 else np.float64(np.float32(values).astype(BF16))
    expected = np.concatenate([tiles[0] @ values[1].T, tiles[1] @ values[0].T])
    np.testing.assert_allclose(found[: 2 * tile], expected, atol=1e-3 * abs(expected).max(), equal_nan=False)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scheme_equals_numpy_with_a_last_step_that_overlaps(interpret_as, scheme):
    interpret_as(9)
    stack, values = random_packed(scheme, (2, 64, 576), 32)
    assert mosaic.supports(stack, BF16)
    check_product(stack, values)


@pytest.mark.parametrize(
    ("name", "levels", "shape", "block_size", "capability"),
    [
        ("nf4", NF4_LEVELS, (72, 1000), 64, 9),
        ("ternary", (-1, 0, 1), (64, 512), 512, 10),
        ("binary", (-1, 1), (64, 512), 128, 9),
    ],
)
def test_code_books_odd_shapes_and_long_blocks(interpret_as, name, levels, shape, block_size, capability):
    interpret_as(capability)
    stack = pack(np.random.default_rng(0).normal(size=(2, *shape)), scheme_named(name, block_size))
    assert mosaic.supports(stack, BF16)
    bits = np.unpackbits(np.asarray(stack.codes), axis=-1, bitorder="little")
    codes = bits.reshape(2, shape[0], -1, stack.scheme.format.bits) @ 2 ** np.arange(stack.scheme.format.bits)
    values = np.float16(levels)[codes] * np.repeat(stack.scales, block_size, axis=-1)
    check_product(stack, np.asarray(values[..., : shape[1]]))


@pytest.mark.parametrize("block_size", [128, 384])
def test_fp8_weights_meet_fp8_inputs(interpret_as, block_size):
    def rounded(x):
        blocks = np.float32(x).reshape(len(x), -1, block_size)
        scales = abs(blocks).max(-1, keepdims=True) / 448
        return (np.float64((blocks / scales).astype(ml_dtypes.float8_e4m3fn)) * scales).reshape(x.shape)

    interpret_as(9)
    check_product(*random_packed("fp8", (2, 64, 384), block_size), rounded=rounded, in_fp8=True)


def test_plain_weights(interpret_as):
    interpret_as(9)
    stack = np.random.default_rng(1).normal(size=(2, 128, 320)).astype(BF16)
    check_product(stack, stack, tile=16)


@pytest.mark.parametrize("kind", ["bf16", "mxfp4", "fp8"])
def test_every_tile_lowers_with_and_without_split_sums(kind):
    """A self-check sees few tiles, so its sums are always split."""
    shape = 4, 768, 2048
    stack = jax.ShapeDtypeStruct(shape, BF16) if kind == "bf16" else abstract_packed(shape, scheme_named(kind, 128))
    product = partial(mosaic.product, in_fp8=kind == "fp8", dtype=BF16)
    for tile, tiles in ((8, 1), (8, 64), (16, 64), (32, 64), (64, 64), (128, 1), (128, 64)):
        inputs = jax.ShapeDtypeStruct((tile * tiles, 2048), BF16), stack, np.zeros(tiles, np.int32), np.int32(1)
        assert "mosaic_gpu" in call_on("h100", lowered_for, "cuda", "NVIDIA H100 80GB HBM3", product, *inputs)


def compile_product(name, block_size, tokens, rounds=False):
    """Return the scratch bytes and the program for one layer of Llama-8B's gate."""
    stack = abstract_packed((32, 14336, 4096), scheme_named(name, block_size))

    def product(layout, x, stack, layer):
        return matmul(x, [Indexed(stack, layer)], Runtime(layout, BF16, BF16, fp8_activations=rounds))

    program = compiled(product, jax.ShapeDtypeStruct((tokens, 4096), BF16), stack, np.int32(0))
    return program.memory_analysis().temp_size_in_bytes, program.as_text()


@pytest.mark.parametrize(
    ("name", "block_size", "tokens", "rounds", "kernel"),
    [
        ("int4", 64, 1, False, "fused packed product"),
        ("nf4", 64, 256, False, "fused packed product"),
        ("fp8", 128, 32, True, "FP8 product"),
    ],
)
def test_a_layer_is_neither_copied_nor_unpacked(name, block_size, tokens, rounds, kernel):
    scratch, hlo = call_on("h100", compile_product, name, block_size, tokens, rounds)
    assert count_work(hlo, 1).kernels == {kernel}
    assert scratch < 14336 * 4096 / 3


def test_many_tokens_take_xlas_fp8_product_where_a_row_has_one_scale():
    _, hlo = call_on("h100", compile_product, "fp8", 4096, 2048, True)
    operands = re.search(r" dot\((%\S+), (%\S+)\)", hlo).groups()
    assert all(f"{name} = f8e4m3fn" in hlo for name in operands)


@pytest.mark.parametrize("card", ["24gb", "b200"])
@pytest.mark.exhaustive_except("24gb")
def test_other_cards_have_the_kernel(on_card, card):
    assert count_work(on_card(card, compile_product, "int4", 64, 4)[1], 1).kernels == {"fused packed product"}


def instructions_per_weight(folder):
    """Count the machine code of the loop around the products. Each `wgmma` gives a thread 8 weights, or 16 in FP8."""
    lines = re.findall(r"^(\.L\w+):|/\*\w{4}\*/\s+(.*\S)", max(folder.glob("*.sass*")).read_text(), re.MULTILINE)
    labels = {label: index for index, (label, _) in enumerate(lines) if label}
    jumps = ((labels[to[1]], end) for end, (_, code) in enumerate(lines) if (to := re.search(r"BRA `\((.*)\)", code)))
    loops = ([code for _, code in lines[start : end + 1] if code] for start, end in jumps)
    loop = min((loop for loop in loops if any("GMMA." in code for code in loop)), key=len)
    return len(loop) / sum(8 * ("HGMMA." in code) + 16 * ("QGMMA." in code) for code in loop)


@pytest.mark.parametrize(("name", "block_size"), [("nf4", 64), ("fp8", 64), ("int4", 64), ("mxfp4", 32)])
@pytest.mark.exhaustive_except("nf4-64", "fp8-64")
def test_unpacking_takes_at_most_12_instructions_for_each_weight(monkeypatch, tmp_path, name, block_size):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))
    monkeypatch.setenv("MOSAIC_GPU_DUMP_SASS", "1")
    stack = abstract_packed((2, 4096 + 64 * len(name) + block_size, 4096), scheme_named(name, block_size))
    inputs = jax.ShapeDtypeStruct((8, 4096), BF16), stack, np.zeros(1, np.int32), np.int32(1)
    call_on("h100", compiled, lambda _, *inputs: mosaic.product(*inputs), *inputs)
    assert 2 < instructions_per_weight(tmp_path) <= 12
