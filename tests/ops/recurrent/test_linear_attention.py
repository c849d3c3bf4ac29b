from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from elm.ops.recurrent.linear_attention import Gated, linear_attention, linear_attention_in_slots
from elm.ops.recurrent.slots import SlotCache
from elm.parallel.hardware import Hardware, assuming

HEADS, KEY, VALUE = 2, 8, 112
# Examples that begin within a chunk and on its edge, one that spans three chunks, and padding on either side.
SEGMENTS = np.array([np.repeat([1, 2, 3, 4, 0], [40, 1, 23, 131, 5]), np.repeat([0, 1], [30, 170])])


def random_tokens(shape, delta, seed=0, by_key=False):
    random = np.random.default_rng(seed)
    q, k, v = (random.normal(size=(*shape, HEADS, size)) for size in (KEY, KEY, VALUE))
    decay, beta = random.random((2, *shape, HEADS))
    decay = random.random(k.shape) if by_key else decay
    tokens = Gated(q, k / np.linalg.norm(k, axis=-1, keepdims=True), v, -0.2 * decay, beta if delta else None)
    return jax.tree.map(np.float32, tokens)


def by_definition(tokens, restarts):
    """S ← a (I - b k kᵀ) S + b k vᵀ, as the paper writes it."""

    def visit(state, token_and_restart):
        (q, k, v, log_decay, beta), restart = token_and_restart
        state = jnp.where(restart, 0, state) * jnp.exp(log_decay).reshape(HEADS, -1, 1)
        if beta is not None:
            state = (jnp.eye(KEY) - jnp.einsum("h,hi,hj->hij", beta, k, k)) @ state
        state += jnp.einsum("hk,hv->hkv", k, v if beta is None else beta[:, None] * v)
        return state, jnp.einsum("hk,hkv->hv", q, state)

    return jax.lax.scan(visit, jnp.zeros((HEADS, KEY, VALUE)), (tokens, restarts))[1]


@pytest.mark.parametrize("use_kernel", [True, False])
@pytest.mark.parametrize(("delta", "by_key"), [(True, False), (True, True), (False, False)])
def test_rows_give_the_outputs_and_gradients_of_the_recurrence(runtime_on, delta, by_key, use_kernel):
    tokens, probe = random_tokens((2, 200), delta, by_key=by_key), random_tokens((2, 200), delta, 1).v

    def with_gradients(function):
        def run(tokens):
            output, back = jax.vjp(function, tokens)
            return output, back(probe)

        return jax.tree.leaves(jax.jit(run)(tokens))

    runtime = replace(runtime_on(dp=2, tp=2) if delta else runtime_on(), use_kernel=use_kernel)
    found = with_gradients(lambda tokens: linear_attention(tokens, SEGMENTS, runtime))
    expected = with_gradients(lambda tokens: jax.vmap(by_definition)(tokens, np.diff(SEGMENTS, prepend=0) != 0))
    for actual, desired in zip(found, expected, strict=True):
        np.testing.assert_allclose(actual, desired, atol=1e-5 * np.abs(desired).max())


def test_each_form_of_the_kernel_gives_the_recurrence(runtime_on, kernel_form):
    tokens = random_tokens((2, 200), True)
    expected = jax.vmap(by_definition)(tokens, np.diff(SEGMENTS, prepend=0) != 0)
    np.testing.assert_allclose(linear_attention(tokens, SEGMENTS, runtime_on()), expected, atol=1e-4)


def test_a_token_repeated_at_full_strength_stays_exact(runtime_on):
    tokens = jax.tree.map(lambda x: x.repeat(128, axis=1), random_tokens((1, 1), True))
    tokens = tokens._replace(log_decay=0 * tokens.log_decay, beta=np.ones_like(tokens.beta))
    runtime = replace(runtime_on(), use_kernel=False)
    output = jax.jit(lambda tokens: linear_attention(tokens, np.ones((1, 128), np.int32), runtime))(tokens)
    np.testing.assert_allclose(output, (tokens.q * tokens.k).sum(-1, keepdims=True) * tokens.v, atol=1e-4)


@pytest.mark.parametrize(("platform", "use_kernel"), [("cpu", True), ("cpu", False), ("gpu", False)])
def test_steps_in_slots_go_on_from_the_committed_tokens(runtime_on, platform, use_kernel):
    tokens, runtime = random_tokens((3, 160), True), replace(runtime_on(), use_kernel=use_kernel)
    expected = jax.vmap(by_definition)(tokens, np.zeros((3, 160), bool))
    run = jax.jit(lambda tokens, pool, cache: linear_attention_in_slots(tokens, pool, cache, np.int32(1), runtime))
    pool, done, read = np.full((2, 8, HEADS, KEY, VALUE), np.nan, np.float32), np.zeros(3, int), np.full(4, -1)
    # The tokens of each sequence in a step, how many of them are kept, and the slots that they go to.
    for counts, commits, write in [
        ([70, 1, 7], [70, 1, 7], [0, 1, 2]),
        ([1, 5, 72], [1, 2, 67], [3, 1, 4]),
        ([4, 3, 1], [1, 3, 1], [3, 5, 4]),
    ]:
        parts = list(map(slice, done, done + counts))

        def flat(x, parts=parts):
            joined = np.concatenate([row[part] for row, part in zip(x, parts, strict=True)])
            return np.concatenate([joined, np.zeros((80 - len(joined), *joined.shape[1:]), joined.dtype)])

        cache = SlotCache((), read, np.array([*write, 0]), np.array([*commits, 0]), np.cumsum([0, *counts, 0]))
        with assuming(Hardware(platform, 2**30)):
            output, pool = run(jax.tree.map(flat, tokens), pool, cache)
        np.testing.assert_allclose(output, flat(expected), atol=1e-4)
        done, read = done + commits, cache.write_slots
    assert np.isnan(pool[0]).all() and np.isnan(pool[1, 6:]).all()
