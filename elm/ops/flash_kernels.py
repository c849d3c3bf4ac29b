"""Which form of flash attention an accelerator gets. Whatever its kernels do not cover goes the blockwise way."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from elm.console import notice_once
from elm.ops import flash_cudnn
from elm.ops.blockwise_attention import blockwise_attention
from elm.ops.flash_splash import splash
from elm.ops.scoring import NO_WINDOW, Scoring
from elm.ops.trial import passes_trial


class Kernel(NamedTuple):
    name: str
    run: Callable[..., Array]
    """(q, k, v, segment ids, scoring, window) -> mixed"""
    suits: Callable[[Array], Any]
    """Whether it can take a batch with these segment ids."""
    trial_segments: tuple[int, ...]


KERNELS = {
    "gpu": (
        Kernel("cuDNN attention", flash_cudnn.plain, flash_cudnn.is_plain, (0, 240, 0, 16)),
        Kernel("packed cuDNN attention", flash_cudnn.packed, flash_cudnn.fits_packed, (9, 141, 90, 16)),
    ),
    "tpu": (Kernel("splash attention", splash, lambda _: True, (9, 141, 90, 16)),),
}


def accelerated_attention(
    platform: str,
    qkv: tuple[Array, Array, Array],
    segment_ids: Array,
    window: Array,
    windows: Sequence[int],
    scoring: Scoring,
    precision: str,
) -> Array:
    """Causal attention over whole rows. Kernels want a fixed window, so `windows` lists all that `window` can be."""
    q, k, _ = qkv
    kernels, blocked = KERNELS[platform], platform == "gpu" and flash_cudnn.obstacle(q.dtype, q.shape[-1], scoring)
    if blocked:
        notice_once(f"Attention is blockwise, in XLA: {blocked}.")
    branches, suited = [], []
    for kernel in () if blocked or q.shape[1] % 128 else kernels:
        for fixed in windows:
            if _works(kernel, (q.shape[2], k.shape[2], q.shape[3]), q.dtype, scoring, fixed < q.shape[1]):
                branches.append(partial(kernel.run, scoring=scoring, window=fixed if fixed < q.shape[1] else NO_WINDOW))
                suited.append((window == fixed) & kernel.suits(segment_ids))
    branches.append(partial(_blockwise, scoring=scoring, window=window, precision=precision))
    return jax.lax.switch(jnp.array([*suited, True]).argmax(), branches, *qkv, segment_ids)


def _blockwise(
    q: Array, k: Array, v: Array, segment_ids: Array, scoring: Scoring, window: Any, precision: str = "highest"
) -> Array:
    return blockwise_attention(q, k, v, scoring.spans(segment_ids, window), scoring, precision)


@cache
def _works(kernel: Kernel, sizes: tuple[int, int, int], dtype: np.dtype, scoring: Scoring, windowed: bool) -> bool:
    heads, kv_heads, size = sizes
    segment_ids = np.stack([np.repeat(np.array([0, 1, 2, 0], np.int32), kernel.trial_segments), np.ones(256, np.int32)])
    real = (segment_ids > 0)[..., None, None]

    def with_gradients(run: Callable[..., Array], q: Array, k: Array, v: Array) -> list[Array]:
        mixed, back = jax.vjp(lambda *qkv: run(*qkv, segment_ids, scoring, 70 if windowed else NO_WINDOW), q, k, v)
        return [mixed * real, *back(q * real)]

    random = np.random.default_rng(0)
    inputs = tuple(random.normal(size=(2, 256, count, size)).astype(dtype) for count in (heads, kv_heads, kv_heads))
    ours, reference = partial(with_gradients, kernel.run), partial(with_gradients, _blockwise)
    if passed := passes_trial(kernel.name, ours, reference, inputs, 3e-2):
        notice_once(f"Using {kernel.name}.")
    return passed
