"""A fused attention kernel beside the definition: the output, the log-sum-exp, and the gradients through both."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from elm.ops.attention import flash
from elm.ops.attention.spec import CallSpec, Mask, Scoring

SEGMENTS = np.repeat([0, 1, 2, 3, 0], [5, 100, 1, 35, 9])[None]
# Heads, KV heads, the sizes of a key and of a value, the scoring, and how many of the last tokens are queries.
CASES = {
    "grouped, with a window and a soft cap": (2, 1, 40, 40, Scoring(0.3, soft_cap=3.0, window=37), 150),
    "latent, both ways": (1, 1, 192, 128, Scoring(0.1, causal=False), 150),
    "wide heads, part of the queries": (1, 1, 512, 512, Scoring(0.05), 60),
}


def flash_programs(tiles, case, dtype):
    """The kernel's and the definition's. Each takes no inputs, and gives the results and their gradients."""
    heads, kv_heads, size, value_size, scoring, queries = CASES[case]
    sizes = {"heads": heads, "kv_heads": kv_heads, "head_size": size}
    spec = CallSpec(platform="gpu", dtype=jnp.dtype(dtype), precision="highest", scoring=scoring, **sizes)
    shapes = (queries, heads, size), (150, kv_heads, size), (150, kv_heads, value_size)
    shapes += (queries, heads, value_size), (queries, heads)
    random = np.random.default_rng(0)
    q, k, v, *probes = (np.float32(random.normal(size=(1, *shape)).astype(spec.dtype)) for shape in shapes)
    distance = np.subtract.outer(np.arange(150), np.arange(150))
    seen = (SEGMENTS.T == SEGMENTS) & (SEGMENTS > 0) & (abs(distance) < scoring.window)
    seen = (seen & ((distance >= 0) | (not scoring.causal))) | (distance == 0)

    def by_definition(q, k, v):
        k, v = (x.repeat(heads // kv_heads, axis=2) for x in (k, v))
        scores = jnp.einsum("bqhd,bkhd->bqhk", q, k) * scoring.scale
        scores = scores if scoring.soft_cap is None else jnp.tanh(scores / scoring.soft_cap) * scoring.soft_cap
        scores = jnp.where(seen[-queries:, None], scores, -jnp.inf)
        return jnp.einsum("bqhk,bkhd->bqhd", jax.nn.softmax(scores), v), jax.nn.logsumexp(scores, -1)

    def kernel(q, k, v):
        mask = jax.tree.map(lambda x: x[:, -queries:], Mask(scoring.spans(SEGMENTS), SEGMENTS))
        output, lse = flash.attend(tiles, spec, q, k, v, mask)
        return output.astype(jnp.float32), lse

    def with_gradients(function):
        results, back = jax.vjp(function, q, k, v)
        return *results, *back(tuple(probes))

    return partial(with_gradients, kernel), partial(with_gradients, by_definition)


def check_flash(tiles, case, dtype, tolerance):
    ours, expected = (jax.jit(program)() for program in flash_programs(tiles, case, dtype))
    for actual, wanted in zip(ours, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=tolerance * abs(wanted).max())
