"""One step of generation as a pure function: the model, the head and the sampler."""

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


@dataclass(frozen=True)
class PlanShape:
    tokens: int
    seqs: int
    samples: int
    pages: int

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        by_seq = (self.seqs,), (self.seqs,), (self.seqs + 1,), (self.seqs, self.pages)
        return (self.tokens,), *by_seq, (1,), (self.samples,), (self.samples, len(Settings._fields))

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    def split(self, flat: Any) -> Plan:
        parts, end = [], 0
        for shape in self.shapes:
            parts.append(flat[end : (end := end + math.prod(shape))].reshape(shape))
        return Plan(*parts)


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
