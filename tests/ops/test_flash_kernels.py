from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from elm.ops import flash_cudnn, flash_kernels
from elm.ops.flash_splash import splash
from elm.ops.scoring import NO_WINDOW, Scoring

SEGMENTS = np.array([np.repeat([0, 1, 2, 0], [8, 100, 140, 8]), np.ones(256)], np.int32)
SCORING = Scoring(0.1)


def attend(platform, window, scoring=SCORING):
    q, k, v = (np.random.default_rng(n).normal(size=(2, 256, 2 - n // 2, 128)).astype(jnp.bfloat16) for n in (1, 2, 3))
    run = partial(flash_kernels.accelerated_attention, platform, windows=(50, NO_WINDOW), scoring=scoring)
    mixed = jax.jit(partial(run, precision="default"))((q, k, v), SEGMENTS, window)
    distance = np.subtract.outer(np.arange(256), np.arange(256))
    seen = (SEGMENTS[:, :, None] == SEGMENTS[:, None]) & (distance >= 0) & (distance < window)
    expected = jax.nn.dot_product_attention(*(np.float32(x) for x in (q, k, v)), mask=seen[:, None], scale=0.1)
    np.testing.assert_allclose(np.float32(mixed)[SEGMENTS > 0], expected[SEGMENTS > 0], atol=0.04)


def test_splash_passes_its_trial_and_attends_in_interpret_mode(monkeypatch, capsys):
    kernel = flash_kernels.KERNELS["tpu"][0]._replace(run=partial(splash, interpret=True))
    monkeypatch.setitem(flash_kernels.KERNELS, "tpu", (kernel,))
    attend("tpu", 50)
    assert capsys.readouterr().err == "Using splash attention.\n"


def test_without_cudnn_the_blockwise_form_takes_over_with_a_notice(capsys):
    attend("gpu", NO_WINDOW)
    assert "packed cuDNN attention kernel failed its trial" in capsys.readouterr().err


def test_segments_are_listed_as_cudnn_wants_them():
    lengths, offsets = flash_cudnn.segment_table(SEGMENTS)
    assert lengths[:, :5].tolist() == [[8, 100, 140, 8, -1], [256, -1, -1, -1, -1]]
    assert offsets[:, :5].tolist() == [[0, 8, 108, 248, -1], [0, -1, -1, -1, -1]]
    assert [bool(flash_cudnn.is_plain(np.array([row]))) for row in ([1, 1, 0], [0, 1, 1], [1, 2, 2])] == [
        True,
        False,
        False,
    ]
    assert not flash_cudnn.fits_packed(np.arange(40)[None])


@pytest.mark.parametrize("kernel", [flash_cudnn.plain, flash_cudnn.packed])
def test_the_cudnn_calls_lower_for_cuda(monkeypatch, kernel):
    for check, answer in [
        ("check_cudnn_version", 91500),
        ("check_compute_capability", True),
        ("is_cuda_compute_capability_equal", True),
    ]:
        monkeypatch.setattr(f"jax._src.cudnn.fused_attention_stablehlo.{check}", lambda *_, answer=answer: answer)
    q, k = (jax.ShapeDtypeStruct((2, 256, heads, 64), jnp.bfloat16) for heads in (4, 2))
    gradient = jax.grad(lambda *qkv: kernel(*qkv, SEGMENTS, SCORING, 50).sum(), (0, 1, 2))
    assert "fmhaSoftmaxBackward" in jax.jit(gradient).trace(q, k, k).lower(lowering_platforms=("cuda",)).as_text()
