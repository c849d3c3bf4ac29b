"""The accelerators' path on CPU devices, against every token through every expert."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from elm.config import ShardingConfig
from elm.ops.matmul.stored import Indexed
from elm.ops.moe import loop, megablox
from elm.ops.moe.experts import mix_experts
from elm.ops.moe.weights import ExpertWeights, Factors
from elm.ops.runtime import Runtime
from elm.parallel.hardware import Hardware, assuming
from elm.parallel.mesh import Layout, build_mesh
from elm.parallel.pipeline import pipeline
from elm.quant.packed import pack, scheme_named

COUNT, TOP_K, LENGTH, WIDTH, INNER = 16, 2, 24, 32, 64


def swiglu(gate, up):
    return jax.nn.silu(gate) * up


def sample(rows, width=WIDTH, inner=INNER):
    random = np.random.default_rng(0)

    def normal(*shape):
        return np.float32(random.normal(size=shape) / 4)

    weights = [normal(COUNT, inner, width), normal(COUNT, inner, width), normal(COUNT, width, inner)]
    return normal(rows, LENGTH, width), normal(rows, LENGTH, TOP_K), weights, [normal(COUNT, inner) for _ in "gu"]


def routings(rows):
    """Even, all to the first two experts, all to the last two, and nothing but padding."""
    even = np.random.default_rng(1).random((rows, LENGTH, COUNT)).argsort()[..., :TOP_K].astype(np.int32)
    even[0, 17:] = COUNT
    first = np.broadcast_to(np.arange(TOP_K, dtype=np.int32), even.shape)
    return even, first, COUNT - 1 - first, np.full_like(even, COUNT)


def reference(choices, x, shares, weights, biases, scales_inputs=False):
    chosen = jax.nn.one_hot(choices, COUNT)
    share = (chosen * shares[..., None]).sum(2)[..., None]
    before, after = (share, chosen.sum(2)[..., None]) if scales_inputs else (1, share)
    gate, up = (jnp.einsum("bsi,eoi->bseo", x, weights[at]) * before + biases[at] for at in range(2))
    return (jnp.einsum("bsei,eoi->bseo", swiglu(gate, up), weights[2]) * after).sum(2)


def ours(runtime, choices, x, shares, weights, biases, scales_inputs=False):
    return mix_experts(x, choices, shares, ExpertWeights(weights, biases, swiglu, scales_inputs), runtime)


def with_gradients(function):
    def run(choices, *inputs):
        output, back = jax.vjp(partial(function, choices), *inputs)
        return output, back(jnp.cos(inputs[0] * 9))

    return jax.jit(run)


def assert_close(found, expected, tolerance=1e-4):
    for ours, wanted in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, wanted, atol=tolerance * np.abs(wanted).max(), equal_nan=False)


@pytest.fixture
def runtime_on(devices):
    def build(dtype=np.float32, **sizes):
        devices(int(np.prod([*sizes.values()])))
        config = ShardingConfig(axis_names=tuple(sizes), axis_dims=tuple(sizes.values()))
        return Runtime(Layout(build_mesh(config)), np.dtype(dtype), np.dtype(np.float32))

    return build


@pytest.mark.parametrize(
    ("sizes", "rows", "scales_inputs"),
    [({"fsdp": 2, "ep": 2, "tp": 2}, 4, False), ({"ep": 4}, 4, True), ({"ep": 2}, 3, False)],
    ids=["all to all", "three rounds", "rows that ep does not divide"],
)
def test_no_routing_drops_a_token(as_gpus, runtime_on, monkeypatch, sizes, rows, scales_inputs):
    # With so few rows, padding would otherwise make room for all of them in one round.
    monkeypatch.setattr(loop, "tile_size", lambda _: 4)
    found = with_gradients(partial(ours, runtime_on(**sizes), scales_inputs=scales_inputs))
    expected = with_gradients(partial(reference, scales_inputs=scales_inputs))
    for choices in routings(rows):
        assert_close(found(choices, *sample(rows)), expected(choices, *sample(rows)))


def test_tokens_are_exchanged_within_pipeline_stages(as_gpus, runtime_on, monkeypatch):
    monkeypatch.setattr(loop, "tile_size", lambda _: 2)
    runtime = runtime_on(ep=2, pp=2)

    def piped(choices, x, shares, *experts):
        def stage(layers, _, x, routing):
            own = jax.tree.map(lambda stack: stack[0], layers)
            return ours(runtime, routing[0], x, routing[1], *own), None

        layers = jax.tree.map(lambda part: jnp.stack([part, part / 2]), experts)
        return pipeline(stage, layers, x, (choices, shares), runtime.layout)[0]

    def in_turn(choices, x, shares, *experts):
        halved = jax.tree.map(lambda part: part / 2, experts)
        return reference(choices, reference(choices, x, shares, *experts), shares, *halved)

    found, expected = with_gradients(piped), with_gradients(in_turn)
    for choices in routings(4)[:2]:
        assert_close(found(choices, *sample(4)), expected(choices, *sample(4)))


def test_packed_experts_pass_gradients_and_decode_from_their_stack(as_gpus, runtime_on):
    runtime, choices, (x, shares, weights, biases) = runtime_on(ep=2), routings(2)[0], sample(2)
    stacks = [pack(np.stack([-weight, weight]), scheme_named("int8", 32)) for weight in weights]
    packed, unpacked = jax.jit(lambda: ([stack[1] for stack in stacks], [stack[1].dequantize() for stack in stacks]))()
    found = with_gradients(partial(ours, runtime, weights=packed, biases=biases))
    expected = with_gradients(partial(reference, weights=unpacked, biases=biases))(choices, x, shares)
    assert_close(found(choices, x, shares), expected)
    indexed = [Indexed(stack, jnp.int32(1)) for stack in stacks]
    one_token = jax.jit(partial(ours, runtime))(choices[:1, :1], x[:1, :1], shares[:1, :1], indexed, biases)
    assert_close(one_token, expected[0][:1, :1])


def test_a_kernel_that_fails_gives_way_to_the_loop(runtime_on, monkeypatch):
    """One product is wrong, and the other does not compile: there is no TPU."""
    notices = []
    monkeypatch.setattr("elm.ops.self_check.notice_once", notices.append)
    monkeypatch.setattr(megablox, "product", lambda x, *_: x)
    choices, inputs = routings(1)[0], sample(1, 128, 128)
    with assuming(Hardware("tpu", 2**30)):
        found = with_gradients(partial(ours, runtime_on(jnp.bfloat16, dp=1)))(choices, *inputs)
    assert_close(found, with_gradients(reference)(choices, *inputs), 3e-2)
    assert ["is off by" in notice for notice in notices] == [True, False, True]


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.slow
def test_adapters_on_packed_experts_equal_their_merged_weights(request, runtime_on, platform):
    if platform == "gpu":
        request.getfixturevalue("as_gpus")
    runtime, choices, (x, shares, weights, biases) = runtime_on(ep=2, tp=2), routings(2)[0], sample(2)
    packed = [pack(weight, scheme_named("int8", 32)) for weight in weights]
    factors = [weight[:, :3] for weight in weights[1:]], [weight[..., 3:6] for weight in weights]

    def adapted(choices, x, a, b):
        adapters = {at: Factors([None, *a][at], b[at], 0.5) for at in range(3)}
        return mix_experts(x, choices, shares, ExpertWeights(packed, biases, swiglu, adapters=adapters), runtime)

    def merged(choices, x, a, b):
        whole = [packed[at].dequantize() + 0.5 * b[at] @ [a[0], *a][at] for at in range(3)]
        return reference(choices, x, shares, whole, biases)

    assert_close(with_gradients(adapted)(choices, x, *factors), with_gradients(merged)(choices, x, *factors))
