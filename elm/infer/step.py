"""Steps of generation as pure functions: the model, the head and the sampler."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from elm.infer.sampler import REPORT_WIDTH, Settings, SlotState, report, sample
from elm.models.base import Tokens
from elm.models.causal_lm import CausalLM
from elm.ops.kv_cache import KVCache, locate_tokens

# Further ones still end their answer, but only once its dispatch is over.
STOPS_ON_DEVICE = 4


class State(NamedTuple):
    """What stays on the device between steps. It is donated to each."""

    pool: Any
    scales: Any
    slots: SlotState


class Plan(NamedTuple):
    """A step's integers: views into one flat array, on the host and on the device alike."""

    ids: Any
    whole_lengths: Any
    kv_lengths: Any
    query_starts: Any
    page_table: Any
    sample_count: Any
    sampled_tokens: Any
    settings: Any
    step_count: Any
    stop_ids: Any


@dataclass(frozen=True)
class PlanShape:
    tokens: int
    seqs: int
    samples: int
    pages: int

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        by_seq = (self.seqs,), (self.seqs,), (self.seqs + 1,), (self.seqs, self.pages)
        by_sample = (self.samples,), (self.samples, len(Settings._fields))
        return (self.tokens,), *by_seq, (1,), *by_sample, (1,), (self.samples, STOPS_ON_DEVICE)

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    def split(self, flat: Any) -> Plan:
        parts, end = [], 0
        for shape in self.shapes:
            parts.append(flat[end : (end := end + math.prod(shape))].reshape(shape))
        return Plan(*parts)


def steps(
    model: CausalLM, state: State, plan: Plan, masks: Array, most: int
) -> tuple[State, Int[Array, "most samples report"], Float[Array, "tokens embed"]]:
    """Take `plan.step_count` steps, or fewer if an answer ends. The reports of those not taken are -1.

    Above one step, each sequence has one token, and its next is the one just drawn.
    """
    if most == 1:
        state, reports, hidden = step(model, state, plan, masks)
        return state, reports[None], hidden
    samples = len(plan.sampled_tokens)
    position = jnp.arange(len(Settings._fields)) == Settings._fields.index("position")

    def goes_on(carry: tuple[Array, Array, State, Array, Array]) -> Array:
        taken, ids = carry[:2]
        return (taken == 0) | ((taken < plan.step_count[0]) & (ids[:samples, None] != plan.stop_ids).all())

    def advance(carry: tuple[Array, Array, State, Array, Array]) -> tuple[Array, Array, State, Array, Array]:
        taken, ids, state, reports, _ = carry
        moved = plan._replace(
            ids=ids,
            whole_lengths=plan.whole_lengths + taken,
            kv_lengths=plan.kv_lengths + taken * (plan.kv_lengths > 0),
            settings=plan.settings + taken * position,
        )
        state, drawn, hidden = step(model, state, moved, masks)
        return taken + 1, ids.at[:samples].set(drawn[:, 0]), state, reports.at[taken].set(drawn), hidden

    reports = jnp.full((most, samples, REPORT_WIDTH), -1, jnp.int32)
    hidden = jnp.zeros((len(plan.ids), model.description.architecture.hidden_size), jnp.float32)
    return jax.lax.while_loop(goes_on, advance, (jnp.int32(0), plan.ids, state, reports, hidden))[2:]


def step(
    model: CausalLM, state: State, plan: Plan, masks: Array
) -> tuple[State, Int[Array, "samples report"], Float[Array, "tokens embed"]]:
    cache = KVCache(state.pool, state.scales, plan.page_table, plan.kv_lengths, plan.query_starts)
    seqs, positions = (column[None] for column in locate_tokens(cache, len(plan.ids)))
    tokens = Tokens(plan.ids[None], positions.clip(0), (positions >= 0).astype(jnp.int32))
    hidden, written, _ = model.forward(tokens, cache, lengths=plan.whole_lengths[seqs])
    assert written is not None
    logits = _logits(model, hidden[0, plan.sampled_tokens])
    count, rows = plan.sample_count[0], len(logits)

    def sample_row(row: Array, reports: Array) -> Array:
        own = (jax.lax.dynamic_slice_in_dim(x, row, 1) for x in (logits, plan.settings))
        return jax.lax.dynamic_update_slice_in_dim(reports, sample(*own, state.slots, masks), row, 0)

    if rows > 1 and model.runtime.layout.platform == "cpu":
        # One row at a time stays in cache, skips padding, and pays only for the stages that it asks for.
        reports = jax.lax.fori_loop(0, count, sample_row, jnp.zeros((rows, REPORT_WIDTH), jnp.int32))
    else:
        reports = sample(logits, plan.settings, state.slots, masks)
    settings = Settings.unpack(plan.settings)
    seen = state.slots.seen.at[settings.slot[:, 0], reports[:, 0]].add(2 * settings.adjusted[:, 0])
    return State(written.pool, written.scales, state.slots._replace(seen=seen)), reports, hidden[0]


def score(
    model: CausalLM, hidden: Float[Array, "rows embed"], targets: Int[Array, "rows"], with_top: Array
) -> Int[Array, "rows report"]:
    return report(_logits(model, hidden), targets[:, None], with_top)


def set_slot(state: SlotState, slot: Array, row: SlotState) -> SlotState:
    return jax.tree.map(lambda table, values: table.at[slot].set(values), state, row)


def _logits(model: CausalLM, hidden: Float[Array, "rows embed"]) -> Float[Array, "rows vocab"]:
    return model.runtime.layout.constrain(model.vocabulary_head()(hidden[None])[0], None, None)
