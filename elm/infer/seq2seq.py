"""The engine's runner for an encoder-decoder. Sequences that begin in one step stay together, in a dense cache."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from elm.infer.runner import IDLE, slot_row
from elm.infer.sampler import Settings, SlotState, sample
from elm.infer.sequence import Chunk, Sequence
from elm.layers.biased_attention import DecoderCache
from elm.models.base import Tokens, padded_batch, rounded_up
from elm.models.seq2seq import Seq2Seq

FIRST_LENGTH = 64
# The most pairs of source tokens that are encoded at once, which bounds the score matrices.
MAX_PAIRS = 2**24


@dataclass
class Cohort:
    members: list[Sequence]
    cache: DecoderCache
    slots: SlotState
    steps: int = 0


class Seq2SeqRunner:
    def __init__(self, model: Seq2Seq) -> None:
        self.model, self._vocab = model, model.description.architecture.vocab_size
        self.reset()

    def reset(self) -> None:
        self._cohorts: list[Cohort] = []
        self._admitted: list[Sequence] = []

    def set_weights(self, model: Seq2Seq) -> None:
        self.model = model

    def warm_up(self) -> None:
        """Only for one short request. Other shapes compile when they first come."""
        cache = _begin(self.model, padded_batch([[self.model.start_id]]))
        slots = SlotState._make(np.zeros((1, self._vocab), dtype) for dtype in (np.int32, np.float32))
        _step(self.model, cache, jax.device_put(slots), *self._idle_inputs(1))

    def admit(self, sequence: Sequence) -> None:
        self._admitted.append(sequence)

    def run(self, chunks: list[Chunk], step_count: int = 1) -> tuple[np.ndarray, None]:
        """Every running sequence has a chunk of one token in each step."""
        assert step_count == 1
        running = {chunk.sequence for chunk in chunks}
        self._cohorts = [cohort for cohort in self._cohorts if running.intersection(cohort.members)]
        self._cohorts += map(self._encode, _groups(self._admitted))
        self._admitted = []
        reports: dict[Sequence, np.ndarray] = {}
        for cohort in self._cohorts:
            reports.update(zip(cohort.members, self._advance(cohort, running), strict=False))
        return np.stack([reports[chunk.sequence] for chunk in chunks])[None], None

    def _encode(self, members: list[Sequence]) -> Cohort:
        source = padded_batch([member.request.result.prompt_token_ids for member in members])
        rows = [slot_row(member, self._vocab) for member in members]
        rows += rows[:1] * (len(source.ids) - len(rows))
        return Cohort(members, _begin(self.model, source), jax.tree.map(lambda *x: jnp.asarray(np.stack(x)), *rows))

    def _advance(self, cohort: Cohort, running: set[Sequence]) -> np.ndarray:
        if cohort.steps == (own := cohort.cache.own).shape[3]:
            cohort.cache = cohort.cache._replace(own=jnp.concatenate([own, jnp.zeros_like(own)], axis=3))
        ids, settings, masks = self._idle_inputs(own.shape[2])
        for row, member in enumerate(cohort.members):
            if member in running:
                ids[row], settings[row] = member.tokens[-1], (row, cohort.steps, *member.settings)
                if member.matcher is not None:
                    masks[row] = np.frombuffer(member.matcher.compute_bitmask(), np.int32, masks.shape[1])
        cohort.cache, cohort.slots, reports = _step(self.model, cohort.cache, cohort.slots, ids, settings, masks)
        cohort.steps += 1
        return np.asarray(reports)

    def _idle_inputs(self, rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        settings = np.tile(np.array([0, 0, *IDLE], np.int32), (rows, 1))
        return np.zeros(rows, np.int32), settings, np.zeros((rows, -(-self._vocab // 32)), np.int32)


def _groups(sequences: list[Sequence]) -> Iterator[list[Sequence]]:
    rest = sorted(sequences, key=lambda sequence: -len(sequence.request.result.prompt_token_ids))
    while rest:
        count = max(MAX_PAIRS // rounded_up(len(rest[0].request.result.prompt_token_ids)) ** 2, 1)
        yield rest[:count]
        rest = rest[count:]


@jax.jit
def _begin(model: Seq2Seq, source: Tokens) -> DecoderCache:
    return model.begin_decoding(source, FIRST_LENGTH)


@partial(jax.jit, donate_argnums=(1, 2))
def _step(model: Seq2Seq, cache: DecoderCache, slots: SlotState, ids: Array, table: Array, masks: Array) -> Any:
    logits, cache = model.decode(ids, cache)
    reports = sample(model.runtime.layout.constrain(logits, None, None), table, slots, masks)
    seen = slots.seen.at[jnp.arange(len(ids)), reports[:, 0]].add(2 * Settings.unpack(table).adjusted[:, 0])
    return cache, slots._replace(seen=seen), reports
