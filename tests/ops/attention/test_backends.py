from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from elm.ops.attention import backends, cudnn, splash
from elm.ops.attention.sequences import attend
from elm.ops.attention.spec import NO_WINDOW, CallSpec, Mask, Scoring
from elm.parallel.hardware import Hardware, assuming

SEGMENTS = np.array([np.repeat([0, 1, 2, 0], [8, 100, 140, 8]), np.ones(256)], np.int32)
SIZES = {"heads": 4, "kv_heads": 2, "head_size": 64, "length": 256}
SPEC = CallSpec(platform="gpu", dtype=jnp.dtype(jnp.bfloat16), precision="default", scoring=Scoring(0.1), **SIZES)


def check_on(platform, window, runtime):
    q, k, v = (np.random.default_rng(n).normal(size=(2, 256, 2 - n // 2, 128)).astype(jnp.bfloat16) for n in (1, 2, 3))
    with assuming(Hardware(platform, 2**30)):
        output = jax.jit(lambda *qkv: attend(*qkv, SEGMENTS, Scoring(0.1, window=window), runtime))(q, k, v)
    distance = np.subtract.outer(np.arange(256), np.arange(256))
    seen = (SEGMENTS[:, :, None] == SEGMENTS[:, None]) & (distance >= 0) & (distance < window)
    expected = jax.nn.dot_product_attention(*(np.float32(x) for x in (q, k, v)), mask=seen[:, None], scale=0.1)
    np.testing.assert_allclose(np.float32(output)[SEGMENTS > 0], expected[SEGMENTS > 0], atol=0.04)


@pytest.mark.parametrize(
    ("changes", "first"),
    [
        ({}, "cuDNN attention"),
        ({"needs_lse": True}, "blockwise attention"),
        ({"scoring": Scoring(0.1, soft_cap=30.0)}, "blockwise attention"),
        ({"dtype": np.dtype(np.float32)}, "blockwise attention"),
        ({"length": None}, "blockwise attention"),
        ({"biased": True}, "plain attention"),
        ({"flash": False}, "plain attention"),
        ({"platform": "tpu"}, "splash attention"),
        ({"platform": "cpu"}, "CPU attention"),
        ({"platform": "cpu", "head_size": 24}, "blockwise attention"),
        ({"page_size": 16, "length": None, "needs_lse": True}, "Triton paged attention"),
        ({"page_size": 16, "length": None, "latent": True}, "XLA paged attention"),
        ({"page_size": 16, "length": None, "platform": "tpu"}, "ragged paged attention"),
        ({"page_size": 16, "length": None, "platform": "tpu", "int8": True}, "XLA paged attention"),
        ({"page_size": 16, "length": None, "platform": "cpu", "latent": True}, "CPU paged attention"),
    ],
    ids=str,
)
def test_the_first_back_end_that_supports_a_call(changes, first):
    assert next(each.name for each in backends.BACKENDS if each.supports(replace(SPEC, **changes))) == first


def test_splash_passes_its_self_check_and_attends_in_interpret_mode(monkeypatch, capsys, runtime_on):
    interpreted = partial(splash.attend, interpret=True)
    table = [each._replace(attend=interpreted) if each.attend is splash.attend else each for each in backends.BACKENDS]
    monkeypatch.setattr(backends, "BACKENDS", table)
    check_on("tpu", 50, runtime_on("bfloat16"))
    assert capsys.readouterr().err == "Using splash attention.\n"


def test_without_cudnn_the_blockwise_form_takes_over_with_a_notice(capsys, runtime_on):
    check_on("gpu", NO_WINDOW, runtime_on("bfloat16"))
    assert "packed cuDNN attention kernel failed its self-check" in capsys.readouterr().err


@pytest.mark.parametrize(("row", "taken"), [([1, 1, 0], "first"), ([1, 2, 2], "second")])
def test_a_kernel_takes_only_the_batches_that_it_accepts(monkeypatch, runtime_on, row, taken):
    def filling(value):
        return lambda spec, q, k, v, mask: (jnp.full_like(q, value), None)

    first = backends.Backend("first", lambda _: True, filling(1), accepts=cudnn.is_plain)
    monkeypatch.setattr(backends, "BACKENDS", (first, backends.Backend("second", lambda _: True, filling(2))))
    x = jnp.zeros((1, 3, 1, 16))
    assert (attend(x, x, x, np.array([row]), Scoring(1.0), runtime_on()) == 1 + (taken == "second")).all()


def test_segments_are_listed_as_cudnn_wants_them():
    lengths, offsets = cudnn.segment_table(SEGMENTS)
    assert lengths[:, :5].tolist() == [[8, 100, 140, 8, -1], [256, -1, -1, -1, -1]]
    assert offsets[:, :5].tolist() == [[0, 8, 108, 248, -1], [0, -1, -1, -1, -1]]
    assert not cudnn.is_plain(np.array([[0, 1, 1]]))
    assert not cudnn.fits_packed(np.arange(40)[None])


@pytest.mark.parametrize("kernel", [cudnn.plain, cudnn.packed])
def test_the_cudnn_calls_lower_for_cuda(monkeypatch, kernel):
    for check, answer in [
        ("check_cudnn_version", 91500),
        ("check_compute_capability", True),
        ("is_cuda_compute_capability_equal", True),
    ]:
        monkeypatch.setattr(f"jax._src.cudnn.fused_attention_stablehlo.{check}", lambda *_, answer=answer: answer)
    q, k = (jax.ShapeDtypeStruct((2, 256, heads, 64), jnp.bfloat16) for heads in (4, 2))
    spec = replace(SPEC, scoring=Scoring(0.1, window=50))
    gradient = jax.grad(lambda *qkv: kernel(spec, *qkv, Mask(None, SEGMENTS))[0].sum(), (0, 1, 2))
    assert "fmhaSoftmaxBackward" in jax.jit(gradient).trace(q, k, k).lower(lowering_platforms=("cuda",)).as_text()
