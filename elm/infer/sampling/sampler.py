"""Sample tokens from logits, on the device. Each optional stage is skipped unless some row asks for it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from elm.config.schema.sampling import MAX_TOP_LOGPROBS
from elm.infer.sampling.params import SamplingParams

GROUP = 256
GREEDY_BELOW = 1e-5
# Up to this `top_k`, the cuts are found in a sorted shortlist of that many tokens.
SMALL_TOP_K = 64
_SHORTLIST_GROUP = 32
# A report is a token, its log-probability, the likeliest tokens and theirs, with floats as their bits.
# The log-probability is NaN if any logit is not finite, whether or not the request asks for it.
REPORT_WIDTH = 2 + 2 * MAX_TOP_LOGPROBS

Logits = Float[Array, "rows vocab"]
Reports = Int[Array, "rows report"]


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
    def unpack(cls, table: Any) -> Self:
        """`table` is a NumPy or a JAX array."""
        floats, first_float = table.view(np.float32), cls._fields.index("temperature")
        return cls(*((table if i < first_float else floats)[:, i : i + 1] for i in range(len(cls._fields))))


class Stages(NamedTuple):
    """Which stages run. None leaves that to a conditional in the program, at which a GPU would wait for the host."""

    adjust: bool | None = None
    mask: bool | None = None
    timestamps: bool | None = None
    draw: bool | None = None
    top_k: bool | None = None
    top_p: bool | None = None
    shortlist: bool = False
    logprobs: bool | None = None
    top_logprobs: bool | None = None

    @classmethod
    def needed_by(cls, table: np.ndarray) -> Self:
        rows = SamplerSettings.unpack(table)
        draws = rows.temperature >= GREEDY_BELOW
        top_k, top_p = draws & (rows.top_k > 0), draws & (rows.top_p < 1)
        shortlist = top_k.any() and not ((top_k & (rows.top_k > SMALL_TOP_K)) | (top_p & ~top_k)).any()
        wanted = rows.adjusted, rows.masked, rows.first_timestamp, draws, top_k, top_p | shortlist, shortlist
        return cls._make(bool(np.any(column)) for column in (*wanted, rows.logprobs >= 0, rows.logprobs > 0))


STAGE_VARIANTS = (
    (False, False, False, False, False, False, False, False, False),
    (True, False, False, True, False, False, False, True, False),
    (False, True, False, True, True, False, False, True, True),
    (True, True, False, True, False, True, False, False, False),
    (False, True, True, True, True, True, False, False, False),
    (False, False, False, True, True, True, True, False, False),
)
"""Sampling with each of these `Stages` compiles every program of the sampler."""


class Rows(NamedTuple):
    """The sampler's inputs, with a row for each token to sample."""

    logits: Logits
    table: Int[Array, "rows columns"]
    """The packed `SamplerSettings`."""
    drafted: Int[Array, "rows count"]
    """The draft tokens before each row, in the columns of their rows. Other entries are past the vocabulary."""


class SlotState(NamedTuple):
    """The sampler's state for each slot. `seen` and `bias` are kept only for sequences with a penalty or a bias."""

    seen: Int[Array, "slots vocab"]
    """Twice the token's count in the output, plus 1 if it is in the prompt."""
    bias: Float[Array, "slots vocab"]
    last_token: Int[Array, "slots"]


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


def sample(rows: Rows, masks: Int[Array, "rows words"], state: SlotState, stages: Stages) -> Reports:
    """Outside `jit` this runs up to three programs, so the stages' combinations need not each be compiled.

    Without `stages.logprobs`, a report has only its first two columns.
    """
    logits = rows.logits
    if any(needed is not False for needed in stages[:3]):
        logits = _process(rows, masks, state, Stages(*stages[:3]))
    choosing = Stages(draw=stages.draw, top_k=stages.top_k, top_p=stages.top_p, shortlist=stages.shortlist)
    reports = _choose(logits, rows, choosing)
    if stages.logprobs is False:
        return reports
    return _add_logprobs(reports, rows, Stages(logprobs=stages.logprobs, top_logprobs=stages.top_logprobs))


@partial(jax.jit, donate_argnums=0)
def record(state: SlotState, rows: Rows, reports: Reports) -> SlotState:
    """Keep the sampled tokens for the next step, and count those that do not follow a rejected draft token."""
    settings, tokens = SamplerSettings.unpack(rows.table), reports[:, 0]
    slots, drafted = settings.slot[:, 0], rows.drafted[:, : len(tokens)]
    is_kept = ~((drafted < rows.logits.shape[1]) & (drafted != jnp.roll(tokens, 1))).any(-1)
    return state._replace(
        seen=state.seen.at[slots, tokens].add(2 * settings.adjusted[:, 0] * is_kept, mode="drop"),
        last_token=state.last_token.at[slots].set(tokens, mode="drop"),
    )


@partial(jax.jit, static_argnums=3)
def _process(rows: Rows, masks: Array, state: SlotState, stages: Stages) -> Logits:
    logits, settings = rows.logits, SamplerSettings.unpack(rows.table)
    adjusted = _when(stages.adjust, settings.adjusted > 0, lambda: _adjust(rows, settings, state), logits)
    masked = _when(stages.mask, settings.masked > 0, lambda: _mask(adjusted, masks[: len(logits)]), adjusted)
    return _when(stages.timestamps, settings.first_timestamp > 0, lambda: _prefer_timestamps(masked, settings), masked)


@partial(jax.jit, static_argnums=2)
def _add_logprobs(reports: Array, rows: Rows, stages: Stages) -> Reports:
    count = SamplerSettings.unpack(rows.table).logprobs
    with_top = (count > 0).any() if stages.top_logprobs is None else stages.top_logprobs
    bare = jnp.pad(reports, ((0, 0), (0, REPORT_WIDTH - 2)))
    return _when(stages.logprobs, count >= 0, lambda: report(rows.logits, reports[:, :1], with_top), bare)


def report(logits: Logits, tokens: Int[Array, "rows 1"], with_top: Bool[Array, ""] | bool) -> Reports:
    total = jax.nn.logsumexp(logits, -1, keepdims=True) + _nan_unless_finite(logits)

    def likeliest() -> Array:
        top, ids = _highest(logits, MAX_TOP_LOGPROBS)
        return jnp.concatenate([ids, (top - total).view(jnp.int32)], axis=-1)

    chosen = (jnp.take_along_axis(logits, tokens, -1) - total).view(jnp.int32)
    none = jnp.zeros((len(logits), 2 * MAX_TOP_LOGPROBS), jnp.int32)
    top = _when(with_top if isinstance(with_top, bool) else None, jnp.asarray(with_top), likeliest, none)
    return jnp.concatenate([tokens, chosen, top], axis=-1)


def _in_groups(scores: Logits, size: int) -> Float[Array, "rows groups size"]:
    padded = jnp.pad(scores, ((0, 0), (0, -scores.shape[1] % size)), constant_values=-jnp.inf)
    return padded.reshape(len(scores), -1, size)


def _highest(scores: Logits, count: int) -> tuple[Float[Array, "rows count"], Int[Array, "rows count"]]:
    """Do as `lax.top_k` without sorting the vocabulary: the highest scores lie in the groups with the highest peaks."""
    groups, size = _in_groups(scores, _SHORTLIST_GROUP), _SHORTLIST_GROUP
    best = jax.lax.top_k(groups.max(-1), min(count, groups.shape[1]))[1].sort()
    top, places = jax.lax.top_k(groups[jnp.arange(len(scores))[:, None], best].reshape(len(scores), -1), count)
    return top, jnp.take_along_axis(best, places // size, -1) * size + places % size


def _nan_unless_finite(logits: Logits) -> Float[Array, "rows 1"]:
    """Return 0 for a row of finite logits. A sum is the cheapest reduction that keeps a NaN or an infinity."""
    return jnp.where(jnp.isfinite(logits.sum(-1, keepdims=True)), jnp.float32(0), jnp.nan)


def _when(needed: bool | None, wanted: Bool[Array, "rows 1"], compute: Callable[[], Array], otherwise: Array) -> Array:
    def run() -> Array:
        return jnp.where(wanted, compute(), otherwise)

    return jax.lax.cond(wanted.any(), run, lambda: otherwise) if needed is None else run() if needed else otherwise


def _adjust(rows: Rows, settings: SamplerSettings, state: SlotState) -> Logits:
    seen, bias = (table[settings.slot[:, 0]] for table in (state.seen, state.bias))
    seen = seen.at[jnp.arange(len(seen))[:, None], rows.drafted].add(2, mode="drop")
    logits = rows.logits + bias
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


@partial(jax.jit, static_argnums=2)
def _choose(logits: Logits, rows: Rows, stages: Stages) -> Int[Array, "rows 2"]:
    """Sample a group of tokens and then one of its members, so that a draw needs only hundreds of random numbers."""
    (count, vocab), groups, settings = logits.shape, _in_groups(logits, GROUP), SamplerSettings.unpack(rows.table)
    peaks = groups.max(-1)

    def pick(group_scores: Array, score_members: Callable[[Array], Array]) -> Array:
        group = group_scores.argmax(-1)
        return jnp.minimum(group * GROUP + score_members(group).argmax(-1), vocab - 1)[:, None]

    def draw() -> Array:
        scale = 1 / settings.temperature.clip(GREEDY_BELOW)
        weights = jnp.exp((groups.reshape(count, -1) - peaks.max(-1, keepdims=True)) * scale)
        truncated = (settings.top_k > 0) | (settings.top_p < 1) | (settings.min_p > 0)
        kept = _when(stages.draw, truncated, lambda: _truncate(weights, settings, stages), weights)
        kept, noise = kept.reshape(groups.shape), _gumbel(settings, GROUP + groups.shape[1])
        return pick(
            jnp.log(kept.sum(-1)) + noise[:, GROUP:],
            lambda group: jnp.log(kept[jnp.arange(count), group]) + noise[:, :GROUP],
        )

    greedy = pick(peaks, lambda group: groups[jnp.arange(count), group])
    tokens = _when(stages.draw, settings.temperature >= GREEDY_BELOW, draw, greedy)
    return jnp.concatenate([tokens, _nan_unless_finite(rows.logits).view(jnp.int32)], axis=-1)


def _gumbel(settings: SamplerSettings, count: int) -> Float[Array, "rows count"]:
    """The noise depends on the sequence's seed and its position, and on nothing else in the batch."""

    def for_row(words: Array) -> Array:
        return jax.random.gumbel(jax.random.wrap_key_data(words, impl="threefry2x32"), (count,), jnp.float32)

    words = jnp.concatenate([settings.key_low + settings.position, settings.key_high], axis=-1)
    return jax.vmap(for_row)(jax.lax.bitcast_convert_type(words, jnp.uint32))


def _truncate(weights: Logits, settings: SamplerSettings, stages: Stages) -> Logits:
    """Apply `top_k`, then `top_p`, then `min_p`. The largest weight is 1, and tied tokens stay together."""
    # A CPU's row stays in cache, so comparisons cost more than passes. On an accelerator it is the reverse.
    bits = 1 if stages.draw is None else 4
    top = _highest(weights, SMALL_TOP_K)[0] if stages.shortlist else None

    def threshold(by_weight: bool, target: Array) -> Array:
        """Return the highest weight, as its bits, at which the count or the sum of those kept reaches `target`."""
        if top is None:
            return _search(weights, weights if by_weight else 1.0, target, bits)
        index = (top.cumsum(-1) < target).sum(-1, keepdims=True) if by_weight else target - 1
        return jnp.take_along_axis(top, index.clip(0, SMALL_TOP_K - 1), -1).view(jnp.int32)

    def above(floor: Array) -> Array:
        return jnp.where(weights.view(jnp.int32) >= floor, weights, 0)

    def top_p() -> Array:
        return jnp.maximum(floor, threshold(True, settings.top_p * above(floor).sum(-1, keepdims=True)))

    floor = _when(stages.top_k, settings.top_k > 0, lambda: threshold(False, settings.top_k), 0 * settings.top_k)
    return jnp.where(weights >= settings.min_p, above(_when(stages.top_p, settings.top_p < 1, top_p, floor)), 0)


def _search(weights: Logits, mass: Array | float, target: Array, bits: int) -> Int[Array, "rows 1"]:
    """Find a threshold `bits` bits at a time, with a pass over the weights for each. A weight up to 1 has 30."""
    passes, digits = -(-30 // bits), range(1, 2**bits)

    def add(left: tuple[Array, ...], right: tuple[Array, ...]) -> tuple[Array, ...]:
        return tuple(map(jnp.add, left, right))

    def decide(step: Array, floor: Array) -> Array:
        shift = jnp.maximum(30 - bits * (step + 1), 0)
        kept = tuple(jnp.where(weights.view(jnp.int32) >= floor + (digit << shift), mass, 0) for digit in digits)
        # One reduction with several results reads the weights once.
        sums = jax.lax.reduce(kept, (np.float32(0),) * len(kept), add, (1,)) if bits > 1 else [kept[0].sum(-1)]
        totals = jnp.stack(sums, axis=-1)
        return floor + (((totals >= target) & (totals > 0)).sum(-1, keepdims=True) << shift)

    return jax.lax.fori_loop(0, passes, decide, jnp.zeros((len(weights), 1), jnp.int32))
