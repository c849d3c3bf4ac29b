"""The experts alone, at the sizes of Qwen3-30B-A3B."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from elm.config import ShardingConfig
from elm.ops.matmul.stored import Indexed
from elm.ops.moe import grouped_matmul, mosaic, tokamax
from elm.ops.moe.experts import mix_experts
from elm.ops.moe.groups import Groups, Tiling
from elm.ops.moe.weights import ExpertWeights
from elm.ops.runtime import Runtime
from elm.parallel.hardware import assuming
from elm.parallel.mesh import Layout, build_mesh
from elm.plan.devices import gpus
from elm.plan.hlo import count_work
from elm.quant.packed import abstract_packed, scheme_named
from tests.ops.moe.grouped import check_kernels
from tests.packed_weights import random_packed

COUNT, TOP_K, WIDTH, INNER = 128, 8, 2048, 768
BF16 = jnp.dtype(jnp.bfloat16)
PROJECTION_BYTES = 2 * COUNT * WIDTH * INNER
FLOPS_PER_TOKEN = 2 * TOP_K * 3 * WIDTH * INNER


def compile_experts(card, tokens, trained=None, packing=None, fsdp=1, ep=1):
    """The scratch bytes and the work of the gradients of the `trained` arguments, or else of decoding from a stack."""
    stacked = () if trained else (4,)
    with assuming(gpus(card, fsdp * ep)):
        layout = Layout(build_mesh(ShardingConfig(axis_names=("fsdp", "ep"), axis_dims=(fsdp, ep))))

        def placed(part, *axes):
            return jax.ShapeDtypeStruct(part.shape, part.dtype, sharding=layout.sharding(axes, part.shape))

        def by_token(width, dtype):
            return placed(jax.ShapeDtypeStruct((fsdp * ep, tokens, width), dtype), "batch", None, None)

        def weight(outputs, inputs):
            shape = *stacked, COUNT, outputs, inputs
            stored = abstract_packed(shape, scheme_named(packing, 64)) if packing else jax.ShapeDtypeStruct(shape, BF16)
            axes = *[None] * len(stacked), "experts", *(("embed", "mlp") if outputs == WIDTH else ("mlp", "embed"))
            return jax.tree.map(lambda part: placed(part, *axes), stored)

        def mix(x, shares, weights, choices):
            weights = [Indexed(stack, choices[0, 0, 0] % 4) for stack in weights] if stacked else weights
            experts = ExpertWeights(weights, [], lambda gate, up: jax.nn.silu(gate) * up)
            return jnp.square(mix_experts(x, choices, shares, experts, Runtime(layout, BF16, BF16))).sum()

        weights = [weight(INNER, WIDTH), weight(INNER, WIDTH), weight(WIDTH, INNER)]
        inputs = by_token(WIDTH, BF16), by_token(TOP_K, jnp.float32), weights, by_token(TOP_K, jnp.int32)
        with layout.compiling():
            lowered = jax.jit(jax.grad(mix, trained) if trained else mix).lower(*inputs)
            program = lowered.compile({"xla_gpu_enable_triton_gemm": False})
    return program.memory_analysis().temp_size_in_bytes, count_work(program.as_text(), fsdp * ep)


@pytest.mark.parametrize("transposed", [False, True])
def test_elms_kernel_equals_numpy_when_interpreted(interpret_as, transposed):
    """The weights are a stack's second layer. One group is empty, and the last tile must not be read."""
    interpret_as(9)
    (stack, values), sizes = random_packed("fitted-int4", (2, 3, 64, 128), 32), np.array([16, 0, 8], np.int32)
    x = np.random.default_rng(0).normal(size=(32, 64 if transposed else 128)).astype(BF16)
    x[24:] = np.nan
    runtime = Runtime(Layout(build_mesh(ShardingConfig())), BF16, BF16)
    product = jax.jit(partial(mosaic.product, transposed=transposed, runtime=runtime))
    found = product(x, Indexed(stack, np.int32(1)), Groups(sizes, Tiling(8, 3, 24)))[:24]
    matrices = values[1, np.repeat(range(3), sizes)]
    expected = np.einsum("ro,roi->ri" if transposed else "ri,roi->ro", np.float64(x[:24]), matrices)
    np.testing.assert_allclose(np.float32(found), expected, atol=1e-2 * abs(expected).max(), equal_nan=False)


@pytest.mark.parametrize(("capability", "tile"), [(9, 16), (10, 64)])
def test_elms_kernels_give_plain_experts_their_gradients(interpret_as, capability, tile):
    interpret_as(capability)
    check_kernels(mosaic, tile, 64, 128, Runtime(Layout(build_mesh(ShardingConfig())), BF16, BF16))


@pytest.mark.parametrize(("packing", "in_fp8"), [("fp8", True), ("nf4", False)])
def test_a_correct_kernel_passes_its_self_check(interpret_as, packing, in_fp8):
    interpret_as(9)
    runtime = Runtime(Layout(build_mesh(ShardingConfig())), BF16, BF16, fp8_activations=in_fp8)
    sample = grouped_matmul._Sample(scheme_named(packing, 128), (64, 256), True, 8)
    assert grouped_matmul._works.__wrapped__(mosaic, "product", sample, runtime)


def test_the_calls_to_tokamax_mean_the_definition(monkeypatch):
    """Its kernels cannot be interpreted, so its XLA form stands in."""
    from tokamax._src.ops.ragged_dot import base, pallas_mosaic_gpu

    monkeypatch.setattr(pallas_mosaic_gpu, "PallasMosaicGpuRaggedDot", base.RaggedDot)
    check_kernels(tokamax, 32, 64, 128, Runtime(Layout(build_mesh(ShardingConfig())), BF16, BF16))


@pytest.mark.parametrize(
    ("card", "packing", "trained", "passes", "backends"),
    [
        ("h100", None, (0, 1, 2), 3, {"tokamax experts"}),
        ("h100", "nf4", (0, 1), 2, {"Mosaic GPU experts", "tokamax experts"}),
        ("a100", None, (0, 1, 2), 3, {"tokamax experts", "Mosaic GPU experts"}),
        ("b200", None, (0, 1, 2), 3, {"tokamax experts", "Mosaic GPU experts"}),
    ],
    ids=["h100", "h100, packed", "a100", "b200"],
)
@pytest.mark.exhaustive_except("h100, packed", "a100")
def test_training_multiplies_each_row_by_one_expert(on_card, card, packing, trained, passes, backends):
    scratch, work = on_card(card, compile_experts, card, 4096, trained, packing)
    assert work.kernels == backends
    assert not work.host_waits
    # Groups of 256 rows, each with half a tile of padding
    assert 1 <= work.flops / (passes * 4096 * FLOPS_PER_TOKEN) <= 1.3
    # tokamax takes a transposed copy of a projection.
    assert scratch < 7 * 4096 * TOP_K * WIDTH * 2 + PROJECTION_BYTES


@pytest.mark.parametrize(("card", "packing", "tokens"), [("h100", None, 64), ("h100", "nf4", 1), ("a100", "int4", 64)])
def test_decoding_neither_copies_nor_unpacks_a_layer(on_card, card, packing, tokens):
    scratch, work = on_card(card, compile_experts, card, tokens, None, packing)
    assert work.kernels == {"Mosaic GPU experts"}
    assert not work.host_waits
    assert scratch < PROJECTION_BYTES / 5


def test_ep_sends_rows_by_all_to_all_and_everything_large_in_bf16():
    scratch, work = compile_experts("h100", 4096, (0, 1, 2), fsdp=2, ep=4)
    assert work.kernels == {"tokamax experts"}
    assert 1 <= (work.flops - work.recomputed_flops) / (3 * 4096 * FLOPS_PER_TOKEN) < 1.1
    assert work.recomputed_flops < 0.75 * 4096 * FLOPS_PER_TOKEN
    large = [(each.kind, array) for each in work.collectives for array in each.arrays if array.nbytes > 2**20]
    assert {array.dtype for _, array in large} == {"bf16"}
    assert {kind for kind, _ in large} == {"ragged-all-to-all", "all-gather", "reduce-scatter"}
    for kind, array in large:
        assert kind == "ragged-all-to-all" or math.prod(array.shape) == COUNT // 4 * INNER * WIDTH
    assert scratch < 16 * 4096 * TOP_K * WIDTH * 2
