"""Steps of generation as pure functions, which run the model, the lm_head and the sampler."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from elm.infer.capacity import Pools
from elm.infer.requests.sequence import PENDING
from elm.infer.sampling.sampler import (
    REPORT_WIDTH,
    Reports,
    Rows,
    SamplerSettings,
    SlotState,
    Stages,
    record,
    report,
    sample,
)
from elm.layers.inputs import Inputs, States
from elm.layers.stack import pool_layers
from elm.layers.state import CROSS, RECURRENT, StateKind
from elm.models.lora import banks_of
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
PageTables = dict[StateKind, Int[Array, "slots pages"]]
_Carry = tuple[Array, Array, "DeviceState", Array, Array]


class DeviceState(NamedTuple):
    """What stays on the device between steps. It is donated to each."""

    pools: Pools
    slots: SlotState


class SequenceInputs(NamedTuple):
    """What a step must know of a sequence. Within the step, each field is an array over all sequences."""

    slot: Any
    whole_length: Any
    kv_length: Any
    source_length: Any
    shift: Any
    """The RoPE position minus the token index. An image may take fewer positions than tokens."""
    adapter_id: Any
    commit_length: Any = 0
    read_slot: Any = 0
    """This and the fields beside it are those of the recurrent state's `SlotCache`."""
    write_slot: Any = 0


class StepInputs(NamedTuple):
    """A step's integers: views into one flat array, on the host and on the device alike."""

    ids: StepArray
    sequences: StepArray
    """A row of `SequenceInputs` for each sequence."""
    query_starts: StepArray
    sample_count: StepArray
    sampled_tokens: StepArray
    settings: StepArray
    step_count: StepArray
    stop_ids: StepArray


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

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """The arrays' shapes, in the order of `StepInputs`."""
        by_seq = (self.seqs, len(SequenceInputs._fields)), (self.seqs + 1,)
        by_sample = (self.samples,), (self.samples, len(SamplerSettings._fields))
        return [(self.tokens,), *by_seq, (1,), *by_sample, (1,), (self.samples, STOPS_ON_DEVICE)]

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    def split(self, flat: StepArray) -> StepInputs:
        parts, start = [], 0
        for shape in self.shapes:
            end = start + math.prod(shape)
            parts.append(flat[start:end].reshape(shape))
            start = end
        return StepInputs._make(parts)


def steps(
    model: LanguageModel,
    state: DeviceState,
    inputs: StepInputs,
    tables: PageTables,
    images: StepImages | None,
    masks: Array,
    most: int,
) -> tuple[DeviceState, Int[Array, "most samples report"], Float[Array, "tokens embed"]]:
    """A CPU's program: take `inputs.step_count` steps, or fewer if an answer ends. Those not taken report -1.

    Above one step, each sequence has one token, and its next is the one just drawn.
    """
    samples = len(inputs.sampled_tokens)

    def step(state: DeviceState, inputs: StepInputs) -> tuple[DeviceState, Reports, Array]:
        state, rows, hidden = forward(model, state, inputs, tables, images, len(masks))

        def sample_row(row: Array, reports: Array) -> Array:
            one_row, mask = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, row, 1), (rows, masks))
            return jax.lax.dynamic_update_slice_in_dim(reports, sample(one_row, mask, state.slots, Stages()), row, 0)

        if samples > 1:
            # One row at a time stays in cache, skips padding, and pays only for the stages that it asks for.
            empty = jnp.zeros((samples, REPORT_WIDTH), jnp.int32)
            reports = jax.lax.fori_loop(0, inputs.sample_count[0], sample_row, empty)
        else:
            reports = sample(rows, masks[:1], state.slots, Stages())
        return state._replace(slots=record(state.slots, rows, reports)), reports, hidden

    if most == 1 or images is not None:
        state, reports, hidden = step(state, inputs)
        return state, reports[None], hidden
    position = jnp.arange(len(SamplerSettings._fields)) == SamplerSettings._fields.index("position")

    def goes_on(carry: _Carry) -> Array:
        taken, ids = carry[:2]
        return (taken == 0) | ((taken < inputs.step_count[0]) & (ids[:samples, None] != inputs.stop_ids).all())

    def advance(carry: _Carry) -> _Carry:
        taken, ids, state, reports, _ = carry
        first = SequenceInputs(*inputs.sequences.T)
        moved = first._replace(
            whole_length=first.whole_length + taken,
            kv_length=first.kv_length + taken * (first.kv_length > 0),
            # Later steps read the slot that the first one wrote.
            read_slot=jnp.where(taken > 0, first.write_slot, first.read_slot),
        )
        state, drawn, hidden = step(
            state, inputs._replace(ids=ids, sequences=jnp.stack(moved, 1), settings=inputs.settings + taken * position)
        )
        return taken + 1, ids.at[:samples].set(drawn[:, 0]), state, reports.at[taken].set(drawn), hidden

    reports = jnp.full((most, samples, REPORT_WIDTH), -1, jnp.int32)
    hidden = jnp.zeros((len(inputs.ids), model.description.spec.hidden_size), jnp.float32)
    return jax.lax.while_loop(goes_on, advance, (jnp.int32(0), inputs.ids, state, reports, hidden))[2:]


def forward(
    model: LanguageModel,
    state: DeviceState,
    inputs: StepInputs,
    tables: PageTables,
    images: StepImages | None,
    most_samples: int,
) -> tuple[DeviceState, Rows, Float[Array, "tokens embed"]]:
    """Run the model and the lm_head. This is an accelerator's whole program, which leaves sampling to others."""
    sequences = SequenceInputs(*inputs.sequences.T)
    seqs, positions = (
        column[None] for column in locate_tokens(inputs.query_starts, sequences.kv_length, len(inputs.ids))
    )
    real = (positions >= 0).astype(jnp.int32)
    ids = jnp.where(inputs.ids == PENDING, state.slots.last_token[sequences.slot[seqs]], inputs.ids)
    row = Inputs(ids, positions.clip(0), real, lengths=sequences.whole_length[seqs])
    if banks_of(model):
        row = row._replace(adapter_ids=real * sequences.adapter_id[seqs])
    vision = model.description.vision
    if vision and vision.form.grid_positions:
        shifted = (row.positions + sequences.shift[seqs])[..., None].repeat(3, axis=-1)
        row = row._replace(rope_positions=shifted if images is None else images.positions[None])
    if images is not None:
        index = jnp.where(images.is_image, jnp.arange(len(inputs.ids)), -1)
        row = row._replace(segment_ids=real * (seqs + 1), media=images.media[None], media_index=index[None])
    hidden, written, _ = model.forward(row, _caches(model, state.pools, tables, sequences, inputs.query_starts))
    assert written is not None
    logits = _logits(model, hidden[0, inputs.sampled_tokens])
    (rows, vocab), slots = logits.shape, SamplerSettings.unpack(inputs.settings).slot
    # A sequence's rows are adjacent, and each but its first was fed a draft token.
    same_before = (slots == slots.T) & jnp.tri(rows, dtype=bool)
    drafted = jnp.where(same_before & (same_before.sum(-1) > 1), inputs.ids[inputs.sampled_tokens], vocab)
    # With one width in all buckets, a CPU's sampler is traced once.
    drafted = jnp.pad(drafted, ((0, 0), (0, most_samples - rows)), constant_values=vocab)
    return state._replace(pools=pools_of(written)), Rows(logits, inputs.settings, drafted), hidden[0]


def score(
    model: LanguageModel, hidden: Float[Array, "rows embed"], targets: Int[Array, "rows"], with_top: Array
) -> Reports:
    return report(_logits(model, hidden), targets[:, None], with_top)


def _caches(model: LanguageModel, pools: Pools, tables: PageTables, sequences: SequenceInputs, starts: Array) -> States:
    caches: States = {}
    for state in pool_layers(model.description.spec.blocks):
        if state.kind == RECURRENT:
            slots = sequences.read_slot, sequences.write_slot
            caches[state.key] = SlotCache(pools[state.key], *slots, sequences.commit_length, starts)
        else:
            lengths = sequences.source_length if state.kind == CROSS else sequences.kv_length
            caches[state.key] = KVCache._make((*pools[state.key], tables[state.kind][sequences.slot], lengths, starts))
    return caches


def pools_of(caches: States) -> Pools:
    return {key: cache.pools if isinstance(cache, SlotCache) else cache[:2] for key, cache in caches.items()}


def _logits(model: LanguageModel, hidden: Float[Array, "rows embed"]) -> Float[Array, "rows vocab"]:
    return model.runtime.layout.constrain(model.vocabulary_head()(hidden[None])[0], None, None)
