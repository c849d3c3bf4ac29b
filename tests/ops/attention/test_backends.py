import re
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from elm.ops.attention import backends, cudnn, self_checks, tokamax, tpu, xla
from elm.ops.attention.sequences import attend
from elm.ops.attention.spec import NO_WINDOW, CallSpec, Mask, Scoring
from elm.ops.scopes import block_policy
from elm.parallel.hardware import Hardware, assuming

SEGMENTS = np.array([np.repeat([0, 1, 2, 0], [8, 100, 134, 8]), np.ones(250)], np.int32)
SIZES = {"heads": 4, "kv_heads": 2, "head_size": 64, "queries": 250, "keys": 250}
SPEC = CallSpec(platform="gpu", dtype=jnp.dtype(jnp.bfloat16), precision="default", scoring=Scoring(0.1), **SIZES)


def check_on(platform, window, runtime):
    q, k, v = (np.random.default_rng(n).normal(size=(2, 250, 2 - n // 2, 128)).astype(jnp.bfloat16) for n in (1, 2, 3))
    with assuming(Hardware(platform, 2**30)):
        output = jax.jit(lambda *qkv: attend(*qkv, SEGMENTS, Scoring(0.1, window=window), runtime))(q, k, v)
    distance = np.subtract.outer(np.arange(250), np.arange(250))
    seen = (SEGMENTS[:, :, None] == SEGMENTS[:, None]) & (distance >= 0) & (distance < window)
    expected = jax.nn.dot_product_attention(*(np.float32(x) for x in (q, k, v)), mask=seen[:, None], scale=0.1)
    np.testing.assert_allclose(np.float32(output)[SEGMENTS > 0], expected[SEGMENTS > 0], atol=0.04)


@pytest.mark.parametrize(
    ("changes", "first"),
    [
        ({"most_segments": 1}, "cuDNN attention"),
        ({"most_segments": 16}, "cuDNN attention"),
        ({"most_segments": 16, "queries": 2**18}, "tokamax attention"),
        ({}, "tokamax attention"),
        ({"most_segments": 1, "needs_lse": True}, "tokamax attention"),
        ({"most_segments": 1, "scoring": Scoring(0.1, soft_cap=30.0)}, "tokamax attention"),
        ({"most_segments": 1, "same_tokens": False}, "tokamax attention"),
        ({"head_size": 512}, "blockwise attention"),
        ({"dtype": np.dtype(np.float32)}, "blockwise attention"),
        ({"biased": True}, "plain attention"),
        ({"flash": False}, "plain attention"),
        ({"platform": "tpu"}, "splash attention"),
        ({"platform": "cpu"}, "CPU attention"),
        ({"platform": "cpu", "head_size": 24}, "blockwise attention"),
        ({"page_size": 16, "kv_format": "int8"}, "Triton paged attention"),
        # Pools of 3 and of 5 GiB.
        ({"page_size": 16, "kv_format": "int8", "pool_pages": (3, 2**18)}, "batched XLA paged attention"),
        ({"page_size": 16, "kv_format": "int8", "pool_pages": (5, 2**18)}, "Triton paged attention"),
        ({"page_size": 16, "platform": "tpu"}, "ragged paged attention"),
        ({"page_size": 16, "platform": "tpu", "kv_format": "int8"}, "batched XLA paged attention"),
        ({"page_size": 16, "platform": "cpu", "latent": True}, "CPU paged attention"),
    ],
    ids=str,
)
def test_the_first_back_end_that_supports_a_call(monkeypatch, changes, first):
    for module in (cudnn, tokamax, backends):
        monkeypatch.setattr(module, "compute_capability", lambda: 9)
    monkeypatch.setattr(tokamax, "has_tokamax", lambda: True)
    assert next(each.name for each in backends.BACKENDS if each.supports(replace(SPEC, **changes))) == first


def test_splash_passes_its_self_check_and_attends_in_interpret_mode(monkeypatch, capsys, runtime_on):
    interpreted = partial(tpu.attend_splash, interpret=True)
    table = [
        each._replace(attend=interpreted) if each.supports is tpu.supports_splash else each
        for each in backends.BACKENDS
    ]
    monkeypatch.setattr(backends, "BACKENDS", table)
    check_on("tpu", 50, runtime_on("bfloat16"))
    assert capsys.readouterr().err == "Using splash attention.\n"


def test_without_a_kernel_the_blockwise_form_takes_over_with_a_notice(capsys, runtime_on):
    check_on("tpu", NO_WINDOW, runtime_on("bfloat16"))
    assert "splash attention kernel failed its self-check" in capsys.readouterr().err


def test_a_self_check_meets_faults_of_long_rows_and_is_not_repeated_for_shorter_ones():
    lengths = []

    def wrong_when_long(spec, q, k, v, mask):
        lengths.append(q.shape[1])
        return xla.attend_blockwise(spec, q, k, v.at[:, 500:].set(0), mask)

    specs = (replace(SPEC, heads=2, head_size=8, queries=length, keys=length) for length in (100, 50, 600, 700))
    assert [self_checks.passes("test", wrong_when_long, spec) for spec in specs] == [True, True, False, False]
    assert lengths == [100, 600]


def test_cudnn_gets_each_run_of_a_row_as_a_segment():
    offsets, lengths = cudnn.runs(np.array([[0, 1, 1, 2, 0, 0], [3, 3, 3, 3, 3, 3]]), 4)
    assert offsets.tolist() == [[0, 1, 3, 4, -1], [0, -1, -1, -1, -1]]
    assert lengths.tolist() == [[1, 2, 1, 2], [6, -1, -1, -1]]


def test_cudnn_takes_as_many_rows_at_once_as_its_workspace_allows(monkeypatch):
    monkeypatch.setattr(cudnn, "_MOST_WORKSPACE_BYTES", 2 * 8 * 16 * 250 * 4 * 64)
    q, calls = np.random.default_rng(0).normal(size=(5, 250, 4, 64)).astype(jnp.bfloat16), []

    def call(spec, q, k, v, segment_ids):
        calls.append((spec.rows, *segment_ids.shape))
        return q

    output, _ = cudnn._in_groups(call, replace(SPEC, rows=5, most_segments=16), q, q, q, Mask(None, np.ones((5, 250))))
    assert calls == [(2, 2, 256), (2, 2, 256), (1, 1, 256)]
    np.testing.assert_array_equal(output, q)


@pytest.mark.parametrize(("remat", "most"), [(False, 1), (True, 16)])
def test_cudnn_lowers_for_cuda_and_runs_forward_again_only_with_checkpointing(monkeypatch, remat, most):
    for check, answer in [
        ("check_cudnn_version", 91500),
        ("check_compute_capability", True),
        ("is_cuda_compute_capability_equal", True),
    ]:
        monkeypatch.setattr(f"jax._src.cudnn.fused_attention_stablehlo.{check}", lambda *_, answer=answer: answer)
    q, k = (jax.ShapeDtypeStruct((2, 250, heads, 64), jnp.bfloat16) for heads in (4, 2))
    spec = replace(SPEC, scoring=Scoring(0.1, window=50), rows=2, most_segments=most)

    @partial(jax.checkpoint, policy=block_policy(remat, offload=False))
    def block(*qkv):
        return cudnn.attend(spec, *qkv, Mask(None, SEGMENTS))[0].sum()

    lowered = jax.jit(jax.value_and_grad(block, (0, 1, 2))).trace(q, k, k).lower(lowering_platforms=("cuda",))
    calls = re.findall(r"custom_call @\W*__cudnn\$(\w+)", lowered.as_text())
    assert sorted(calls) == ["fmhaSoftmax"] * (1 + remat) + ["fmhaSoftmaxBackward"]
    assert set(re.findall(r"max_seg_per_batch\W*(?:22)?\W*(\d+)", lowered.as_text())) == {str(most)}
    # For `elm plan`: two products over the pairs that the causal window leaves.
    pairs = np.minimum(np.arange(250) + 1, 50).sum()
    assert f"flops={2 * 2 * 64 * 2 * 4 * pairs}" in lowered.as_text(debug_info=True)
