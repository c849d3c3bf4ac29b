"""Sample tokens from logits, on the device. Each optional stage is skipped unless some row asks for it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from elm.config.schema.sampling import MAX_TOP_LOGPROBS
from elm.infer.sampling.params import SamplingParams

GROUP = 256
GREEDY_BELOW = 1e-5
# A report is a token, its log-probability, the likeliest tokens and theirs, with floats as their bits.
# The log-probability is NaN if any logit is not finite, whether or not the request asks for it.
REPORT_WIDTH = 2 + 2 * MAX_TOP_LOGPROBS

Logits = Float[Array, "rows vocab"]


class SamplerSettings(NamedTuple):
    """Columns of shape [rows, 1]. They travel as one int32 table, with the floats as their bits."""

    slot: Array
    position: Array
    key_low: Array
    key_high: Array
    top_k: Array
    adjusted: Array
    masked: Array
    logprobs: Array
    first_timestamp: Array
    temperature: Array
    top_p: Array
    min_p: Array
    repetition: Array
    presence: Array
    frequency: Array

    @classmethod
    def unpack(cls, table: Int[Array, "rows columns"]) -> "SamplerSettings":
        floats = jax.lax.bitcast_convert_type(table, jnp.float32)
        first_float = cls._fields.index("temperature")
        return cls(*((table if i < first_float else floats)[:, i : i + 1] for i in range(len(cls._fields))))


class SlotState(NamedTuple):
    """The sampler's state for each slot. It is kept only for sequences with a penalty or a logit bias."""

    seen: Int[Array, "slots vocab"]
    """Twice the token's count in the output, plus 1 if it is in the prompt."""
    bias: Float[Array, "slots vocab"]


def pack_settings(
    params: SamplingParams, key: np.ndarray, adjusted: bool, masked: bool, first_timestamp: int = 0
) -> np.ndarray:
    """Return the columns of `SamplerSettings` that do not change from step to step."""
    logprobs = -1 if params.logprobs is None else params.logprobs
    whole = [min(max(params.top_k or 0, 0), 2**30), adjusted, masked, logprobs, first_timestamp]
    temperature, top_p = (1 if value is None else value for value in (params.temperature, params.top_p))
    floats = [temperature, top_p, params.min_p or 0, params.repetition_penalty or 1]
    floats += [params.presence_penalty, params.frequency_penalty]
    return np.concatenate([key.view(np.int32), np.array(whole, np.int32), np.array(floats, np.float32).view(np.int32)])


@jax.jit
def sample(
    logits: Logits, table: Array, masks: Int[Array, "rows words"], drafted: Int[Array, "rows count"], state: SlotState
) -> Int[Array, "rows report"]:
    """`drafted` has the draft tokens before each row, which penalties count too. Its padding is past the vocabulary."""
    settings = SamplerSettings.unpack(table)
    adjusted = _when(settings.adjusted > 0, lambda: _adjust(logits, settings, drafted, state), logits)
    masked = _when(settings.masked > 0, lambda: _mask(adjusted, masks), adjusted)
    timed = _when(settings.first_timestamp > 0, lambda: _prefer_timestamps(masked, settings), masked)
    tokens = _choose(timed, settings)
    checked = jax.lax.bitcast_convert_type(_nan_unless_finite(logits), jnp.int32)
    bare = jnp.pad(jnp.concatenate([tokens, checked], axis=-1), ((0, 0), (0, REPORT_WIDTH - 2)))
    return _when(settings.logprobs >= 0, lambda: report(logits, tokens, (settings.logprobs > 0).any()), bare)


def report(logits: Logits, tokens: Int[Array, "rows 1"], with_top: Bool[Array, ""]) -> Int[Array, "rows report"]:
    total, shape = jax.nn.logsumexp(logits, -1, keepdims=True), (len(logits), MAX_TOP_LOGPROBS)
    total += _nan_unless_finite(logits)
    top, ids = jax.lax.cond(
        with_top,
        lambda: tuple(jax.lax.top_k(logits, MAX_TOP_LOGPROBS)),
        lambda: (jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.int32)),
    )
    chosen, top = (
        jax.lax.bitcast_convert_type(x - total, jnp.int32) for x in (jnp.take_along_axis(logits, tokens, -1), top)
    )
    return jnp.concatenate([tokens, chosen, ids, top], axis=-1)


def _nan_unless_finite(logits: Logits) -> Float[Array, "rows 1"]:
    """Return 0 for a row of finite logits. A sum is the cheapest reduction that keeps a NaN or an infinity."""
    return jnp.where(jnp.isfinite(logits.sum(-1, keepdims=True)), jnp.float32(0), jnp.nan)


def _when(wanted: Bool[Array, "rows 1"], compute: Callable[[], Array], otherwise: Array) -> Array:
    return jax.lax.cond(wanted.any(), lambda: jnp.where(wanted, compute(), otherwise), lambda: otherwise)


def _adjust(logits: Logits, settings: SamplerSettings, drafted: Array, state: SlotState) -> Logits:
    seen, bias = (table[settings.slot[:, 0]] for table in state)
    seen = seen.at[jnp.arange(len(seen))[:, None], drafted].add(2, mode="drop")
    logits += bias
    logits = jnp.where(
        seen > 0, jnp.where(logits > 0, logits / settings.repetition, logits * settings.repetition), logits
    )
    return logits - (seen >> 1) * settings.frequency - (seen > 1) * settings.presence


def _mask(logits: Logits, words: Int[Array, "rows words"]) -> Logits:
    allowed = (words[..., None] >> jnp.arange(32)) & 1
    return jnp.where(allowed.reshape(len(logits), -1)[:, : logits.shape[1]] > 0, logits, -jnp.inf)


def _prefer_timestamps(logits: Logits, settings: SamplerSettings) -> Logits:
    """Neighbouring timestamps split their probability, so one is drawn if together they beat every other token."""
    is_text = jnp.arange(logits.shape[1]) < settings.first_timestamp
    best_text = jnp.where(is_text, logits, -jnp.inf).max(-1, keepdims=True)
    timestamps = jax.nn.logsumexp(jnp.where(is_text, -jnp.inf, logits), -1, keepdims=True)
    return jnp.where(is_text & (timestamps > best_text), -jnp.inf, logits)


def _choose(logits: Logits, settings: SamplerSettings) -> Int[Array, "rows 1"]:
    """Sample a group of tokens and then one of its members, so that a draw needs only hundreds of random numbers."""
    rows, vocab = logits.shape
    groups = jnp.pad(logits, ((0, 0), (0, -vocab % GROUP)), constant_values=-jnp.inf).reshape(rows, -1, GROUP)
    peaks = groups.max(-1)

    def pick(group_scores: Array, score_members: Callable[[Array], Array]) -> Array:
        group = group_scores.argmax(-1)
        return jnp.minimum(group * GROUP + score_members(group).argmax(-1), vocab - 1)[:, None]

    def draw() -> Array:
        scale = 1 / settings.temperature.clip(GREEDY_BELOW)
        weights = jnp.exp((groups.reshape(rows, -1) - peaks.max(-1, keepdims=True)) * scale)
        truncated = (settings.top_k > 0) | (settings.top_p < 1) | (settings.min_p > 0)
        kept = _when(truncated, lambda: _truncate(weights, settings), weights).reshape(groups.shape)
        noise = _gumbel(settings, GROUP + groups.shape[1])
        return pick(
            jnp.log(kept.sum(-1)) + noise[:, GROUP:],
            lambda group: jnp.log(kept[jnp.arange(rows), group]) + noise[:, :GROUP],
        )

    return _when(settings.temperature >= GREEDY_BELOW, draw, pick(peaks, lambda group: groups[jnp.arange(rows), group]))


def _gumbel(settings: SamplerSettings, count: int) -> Float[Array, "rows count"]:
    """The noise depends on the sequence's seed and its position, and on nothing else in the batch."""

    def for_row(words: Array) -> Array:
        return jax.random.gumbel(jax.random.wrap_key_data(words, impl="threefry2x32"), (count,), jnp.float32)

    words = jnp.concatenate([settings.key_low + settings.position, settings.key_high], axis=-1)
    return jax.vmap(for_row)(jax.lax.bitcast_convert_type(words, jnp.uint32))


def _truncate(weights: Logits, settings: SamplerSettings) -> Logits:
    """Apply `top_k`, then `top_p`, then `min_p`. The largest weight is 1, and tied tokens stay together."""

    def top_k() -> Array:
        return _above_threshold(weights, 1.0, settings.top_k)

    def top_p() -> Array:
        return _above_threshold(kept, kept, settings.top_p * kept.sum(-1, keepdims=True))

    kept = _when(settings.top_k > 0, top_k, weights)
    return jnp.where(weights >= settings.min_p, _when(settings.top_p < 1, top_p, kept), 0)


def _above_threshold(weights: Logits, mass: Array | float, target: Array) -> Logits:
    """Binary-search the top-k or top-p threshold: the highest at which the kept weights' `mass` reaches `target`."""
    bits = jax.lax.bitcast_convert_type(weights, jnp.int32)

    def try_bit(step: Array, floor: Array) -> Array:
        raised = floor | (2**29 >> step)
        total = jnp.where(bits >= raised, mass, 0).sum(-1, keepdims=True)
        return jnp.where((total >= target) & (total > 0), raised, floor)

    return jnp.where(bits >= jax.lax.fori_loop(0, 30, try_bit, jnp.zeros((len(bits), 1), jnp.int32)), weights, 0)
