"""Which implementation of paged attention an accelerator gets."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from elm.ops.kv_cache import KVCache
from elm.ops.scoring import NO_WINDOW, Scoring
from elm.ops.trial import passes_trial

Attend = Callable[..., Array]


def choose_kernel(
    platform: str, reference: Attend, q: Array, cache: KVCache, scoring: Scoring, precision: str
) -> Attend:
    """The platform's kernel if it passes a trial with these heads and formats, or else the reference."""
    if platform == "cpu":
        return reference
    return _tried(
        platform, reference, (q.shape[1], q.dtype, cache.pool.shape[2:], cache.scales is not None), scoring, precision
    )


@cache
def _tried(platform: str, reference: Attend, formats: tuple[Any, ...], scoring: Scoring, precision: str) -> Attend:
    def kernel(*arguments: Any) -> Array:
        # Imported here, so that a JAX without this back end fails the trial and not the run.
        if platform == "tpu":
            from elm.ops.paged_tpu import paged_tpu

            return partial(paged_tpu, reference=reference)(*arguments)
        from elm.ops.paged_gpu import paged_gpu

        return paged_gpu(*arguments)

    def steps(attend: Attend, q: Array, cache: KVCache, layer: Array, windows: Array) -> list[Array]:
        decoding = cache._replace(query_starts=jnp.array([0, 1, 2, 3, 3]))
        return [
            attend(q, cache, layer, windows[0], scoring, precision),
            attend(q[:4], decoding, layer, windows[1], scoring, precision),
            attend(q[:4], decoding, layer, windows[0], scoring, precision),
        ]

    inputs = *trial_step(*formats), np.int32(1), np.array([NO_WINDOW, 19], np.int32)
    passed = passes_trial("paged attention", partial(steps, kernel), partial(steps, reference), inputs, 3e-2)
    return kernel if passed else reference


def trial_step(heads: int, dtype: np.dtype, page: tuple[int, ...], int8: bool) -> tuple[np.ndarray, KVCache]:
    """One sequence that decodes, one in mid-prompt, a new one, an unused slot and padding, over scattered pages."""
    random, per_seq = np.random.default_rng(0), -(-150 // page[0])
    values = random.normal(size=(2, 4 * per_seq, *page))
    scales = np.abs(values).max(-1).astype(np.float32) / 127
    pool = (values / scales[..., None]).round().astype(np.int8) if int8 else values.astype(dtype)
    integers = random.permutation(4 * per_seq).reshape(4, -1), [150, 70, 5, 0], [0, 1, 41, 46, 46]
    arrays: list[Any] = [pool, scales if int8 else None, *(np.array(table, np.int32) for table in integers)]
    return random.normal(size=(64, heads, page[-1])).astype(dtype), KVCache(*arrays)
