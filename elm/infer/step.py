"""Steps of generation as pure functions, which run the model, the lm_head and the sampler."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from elm.infer.capacity import Pools
from elm.infer.sampling.sampler import REPORT_WIDTH, SamplerSettings, SlotState, report, sample
from elm.layers.inputs import Inputs, States
from elm.layers.stack import pool_layers
from elm.layers.state import CROSS, RECURRENT, StateKind
from elm.models.seq2seq import EncoderDecoder
from elm.models.transformer import CausalLM
from elm.ops.attention.kv_cache import KVCache
from elm.ops.common import locate_tokens
from elm.ops.recurrent.slots import SlotCache

# Stop ids beyond the first four are checked on the host.
STOPS_ON_DEVICE = 4

LanguageModel = CausalLM | EncoderDecoder
StepArray = Any
"""A NumPy array on the host, and a JAX array within the step."""
Reports = Int[Array, "samples report"]
_Carry = tuple[Array, Array, "DeviceState", Array, Array]


class DeviceState(NamedTuple):
    """What stays on the device between steps. It is donated to each."""

    pools: Pools
    slots: SlotState


class StepInputs(NamedTuple):
    """A step's integers: views into one flat array, on the host and on the device alike."""

    ids: StepArray
    whole_lengths: StepArray
    kv_lengths: StepArray
    commit_lengths: StepArray
    source_lengths: StepArray
    shifts: StepArray
    """Each sequence's RoPE position minus its token index. An image may take fewer positions than tokens."""
    adapter_ids: StepArray
    """Each sequence's adapter. It is empty for a model without adapter banks."""
    query_starts: StepArray
    sample_count: StepArray
    sampled_tokens: StepArray
    settings: StepArray
    step_count: StepArray
    stop_ids: StepArray
    page_tables: dict[StateKind, StepArray]


class StepImages(NamedTuple):
    """The image inputs of a step, with an entry for each token."""

    media: StepArray
    is_image: StepArray
    positions: StepArray


@dataclass(frozen=True)
class StepShape:
    tokens: int
    seqs: int
    samples: int
    pages: int
    kinds: tuple[StateKind, ...]
    has_adapters: bool = False

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """The arrays' shapes, in the order of `StepInputs`."""
        by_seq = *[(self.seqs,)] * 5, (self.seqs if self.has_adapters else 0,), (self.seqs + 1,)
        by_sample = (self.samples,), (self.samples, len(SamplerSettings._fields))
        tables = [(self.seqs, 2 if kind == RECURRENT else self.pages) for kind in self.kinds]
        return [(self.tokens,), *by_seq, (1,), *by_sample, (1,), (self.samples, STOPS_ON_DEVICE), *tables]

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    def split(self, flat: StepArray) -> StepInputs:
        parts, start = [], 0
        for shape in self.shapes:
            end = start + math.prod(shape)
            parts.append(flat[start:end].reshape(shape))
            start = end
        first_table = len(parts) - len(self.kinds)
        return StepInputs._make([*parts[:first_table], dict(zip(self.kinds, parts[first_table:], strict=True))])


def steps(
    model: LanguageModel,
    state: DeviceState,
    inputs: StepInputs,
    masks: Array,
    most: int,
    images: StepImages | None = None,
) -> tuple[DeviceState, Int[Array, "most samples report"], Float[Array, "tokens embed"]]:
    """Take `inputs.step_count` steps, or fewer if an answer ends. The reports of those not taken are -1.

    Above one step, each sequence has one token, and its next is the one just drawn.
    """
    if most == 1 or images is not None:
        state, reports, hidden = step(model, state, inputs, masks, images)
        return state, reports[None], hidden
    samples = len(inputs.sampled_tokens)
    position = jnp.arange(len(SamplerSettings._fields)) == SamplerSettings._fields.index("position")

    def goes_on(carry: _Carry) -> Array:
        taken, ids = carry[:2]
        return (taken == 0) | ((taken < inputs.step_count[0]) & (ids[:samples, None] != inputs.stop_ids).all())

    def advance(carry: _Carry) -> _Carry:
        taken, ids, state, reports, _ = carry
        tables = dict(inputs.page_tables)
        if RECURRENT in tables:
            # Later steps read the slot that the first one wrote.
            tables[RECURRENT] = jnp.where(taken > 0, tables[RECURRENT][:, 1:], tables[RECURRENT])
        moved = inputs._replace(
            ids=ids,
            whole_lengths=inputs.whole_lengths + taken,
            kv_lengths=inputs.kv_lengths + taken * (inputs.kv_lengths > 0),
            settings=inputs.settings + taken * position,
            page_tables=tables,
        )
        state, drawn, hidden = step(model, state, moved, masks)
        return taken + 1, ids.at[:samples].set(drawn[:, 0]), state, reports.at[taken].set(drawn), hidden

    reports = jnp.full((most, samples, REPORT_WIDTH), -1, jnp.int32)
    hidden = jnp.zeros((len(inputs.ids), model.description.spec.hidden_size), jnp.float32)
    return jax.lax.while_loop(goes_on, advance, (jnp.int32(0), inputs.ids, state, reports, hidden))[2:]


def step(
    model: LanguageModel, state: DeviceState, inputs: StepInputs, masks: Array, images: StepImages | None = None
) -> tuple[DeviceState, Reports, Float[Array, "tokens embed"]]:
    seqs, positions = (
        column[None] for column in locate_tokens(inputs.query_starts, inputs.kv_lengths, len(inputs.ids))
    )
    real = (positions >= 0).astype(jnp.int32)
    row = Inputs(inputs.ids[None], positions.clip(0), real, lengths=inputs.whole_lengths[seqs])
    if inputs.adapter_ids.size:
        row = row._replace(adapter_ids=real * inputs.adapter_ids[seqs])
    vision = model.description.vision
    if vision and vision.form.grid_positions:
        shifted = (row.positions + inputs.shifts[seqs])[..., None].repeat(3, axis=-1)
        row = row._replace(rope_positions=shifted if images is None else images.positions[None])
    if images is not None:
        index = jnp.where(images.is_image, jnp.arange(len(inputs.ids)), -1)
        row = row._replace(segment_ids=real * (seqs + 1), media=images.media[None], media_index=index[None])
    hidden, written, _ = model.forward(row, _caches(model, state.pools, inputs))
    assert written is not None
    logits = _logits(model, hidden[0, inputs.sampled_tokens])
    count, (rows, vocab) = inputs.sample_count[0], logits.shape
    settings, fed = SamplerSettings.unpack(inputs.settings), inputs.ids[inputs.sampled_tokens]
    # A sequence's rows are adjacent, and each but its first was fed a draft token.
    slots = settings.slot[:, 0]
    same_before = (slots[:, None] == slots) & np.tri(rows, dtype=bool)
    after_draft = same_before & (same_before.sum(-1) > 1)
    # With one width in all buckets, the sampler is traced once.
    drafted = jnp.pad(jnp.where(after_draft, fed, vocab), ((0, 0), (0, len(masks) - rows)), constant_values=vocab)
    by_row = logits, inputs.settings, masks[:rows], drafted

    def sample_row(row: Array, reports: Array) -> Array:
        one_row = (jax.lax.dynamic_slice_in_dim(x, row, 1) for x in by_row)
        return jax.lax.dynamic_update_slice_in_dim(reports, sample(*one_row, state.slots), row, 0)

    if rows > 1 and model.runtime.layout.platform == "cpu":
        # One row at a time stays in cache, skips padding, and pays only for the stages that it asks for.
        reports = jax.lax.fori_loop(0, count, sample_row, jnp.zeros((rows, REPORT_WIDTH), jnp.int32))
    else:
        reports = sample(*by_row, state.slots)
    is_kept = ~(after_draft & (fed != jnp.roll(reports[:, 0], 1))).any(-1)
    seen = state.slots.seen.at[slots, reports[:, 0]].add(2 * settings.adjusted[:, 0] * is_kept)
    return DeviceState(pools_of(written), state.slots._replace(seen=seen)), reports, hidden[0]


def score(
    model: LanguageModel, hidden: Float[Array, "rows embed"], targets: Int[Array, "rows"], with_top: Array
) -> Reports:
    return report(_logits(model, hidden), targets[:, None], with_top)


def set_slot(state: SlotState, slot: Array, row: SlotState) -> SlotState:
    return jax.tree.map(lambda table, values: table.at[slot].set(values), state, row)


def _caches(model: LanguageModel, pools: Pools, inputs: StepInputs) -> States:
    caches: States = {}
    for state in pool_layers(model.description.spec.blocks):
        pool, table = pools[state.key], inputs.page_tables[state.kind]
        if state.kind == RECURRENT:
            caches[state.key] = SlotCache(pool, table[:, 0], table[:, 1], inputs.commit_lengths, inputs.query_starts)
        else:
            lengths = inputs.source_lengths if state.kind == CROSS else inputs.kv_lengths
            caches[state.key] = KVCache._make((*pool, table, lengths, inputs.query_starts))
    return caches


def pools_of(caches: States) -> Pools:
    return {key: cache.pools if isinstance(cache, SlotCache) else cache[:2] for key, cache in caches.items()}


def _logits(model: LanguageModel, hidden: Float[Array, "rows embed"]) -> Float[Array, "rows vocab"]:
    return model.runtime.layout.constrain(model.vocabulary_head()(hidden[None])[0], None, None)
