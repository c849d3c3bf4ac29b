"""A model with its pool and its compiled steps: the one place where the host meets the device."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from elm.errors import ConfigError
from elm.infer.capacity import Capacity
from elm.infer.params import MAX_TOP_LOGPROBS, SamplingParams
from elm.infer.pool import PoolFormat, allocate
from elm.infer.results import Logprob
from elm.infer.sampler import SlotState, pack_settings
from elm.infer.sequence import Chunk, Sequence
from elm.infer.step import Plan, PlanShape, State, score, set_slot, steps
from elm.models.causal_lm import CausalLM

SCORED_AT_ONCE = 64
IDLE = pack_settings(SamplingParams(temperature=0), np.zeros(2, np.uint32), adjusted=False, masked=False)


class Program(NamedTuple):
    run: Any
    flat: np.ndarray
    plan: Plan


class Runner:
    def __init__(self, model: CausalLM, capacity: Capacity, int8: bool) -> None:
        self.model, self.capacity = model, capacity
        self._structure: Any
        self._weights, self._structure = jax.tree.flatten(model)
        self._whole = whole = model.runtime.layout.sharding()
        self._vocab = model.description.architecture.vocab_size
        shape = (capacity.seqs, self._vocab)
        slots = SlotState._make(jax.ShapeDtypeStruct(shape, dtype, sharding=whole) for dtype in (np.int32, np.float32))
        self._abstract = State(*PoolFormat(model, int8).abstract(capacity.pages, capacity.page_size), slots)
        self._masks = np.zeros((capacity.seqs, -(-self._vocab // 32)), np.int32)
        self._no_masks = jax.device_put(self._masks.copy(), whole)
        self._programs: dict[int, Program] = {}
        self._set_slot = jax.jit(set_slot, donate_argnums=0, out_shardings=whole)
        self._score = jax.jit(lambda weights, *inputs: score(self._structure.unflatten(weights), *inputs))
        self.reset()

    def reset(self) -> None:
        """Start with a new pool. A step that failed may have taken the old one with it."""
        self._state: Any = None
        self._state = jax.tree.map(allocate, self._abstract)

    def set_weights(self, model: CausalLM) -> None:
        weights, structure = jax.tree.flatten(model)
        if self._structure != structure or any(
            (new.shape, new.dtype) != (old.shape, old.dtype) for new, old in zip(weights, self._weights, strict=True)
        ):
            raise ConfigError("The new weights must have the architecture, dtypes, adapter and mesh of the old.")
        self.model, self._weights = model, jax.device_put(weights, [old.sharding for old in self._weights])

    def warm_up(self) -> None:
        """Compile all that any request can need. XLA compiles one bucket while Python traces the next."""
        with ThreadPoolExecutor(4) as threads:
            missing = [bucket for bucket in self.capacity.buckets if bucket not in self._programs]
            compiling = [threads.submit(self._compile, bucket, self.lower(bucket)) for bucket in missing]
        for job in compiling:
            job.result()
        self.score(np.asarray(self.run([])[1]), [0], 0)
        self._write_slot(0, np.zeros(self._vocab, np.int32), np.zeros(self._vocab, np.float32))

    def lower(self, bucket: int) -> Any:
        shape, whole = self._shape(bucket), self._whole

        def run(weights: list[Any], state: State, flat: Any, masks: Any) -> Any:
            return steps(self._structure.unflatten(weights), state, shape.split(flat), masks, self.capacity.steps)

        places = jax.tree.map(lambda array: array.sharding, self._abstract)
        flat = jax.ShapeDtypeStruct((shape.size,), np.int32, sharding=whole)
        compiled = jax.jit(run, donate_argnums=1, out_shardings=(places, whole, whole))
        return compiled.lower(self._weights, self._abstract, flat, self._no_masks)

    def admit(self, sequence: Sequence) -> None:
        if sequence.adjusted:
            self._write_slot(sequence.slot, *slot_row(sequence, self._vocab))

    def run(self, chunks: list[Chunk], step_count: int = 1) -> tuple[np.ndarray, jax.Array]:
        """For each step taken, a report for each sample, in order. And each token's hidden state."""
        ids = [token for chunk in chunks for token in chunk.tokens]
        bucket = self.capacity.bucket(len(ids))
        run, flat, plan = self._programs.get(bucket) or self._compile(bucket, self.lower(bucket))
        plan.ids[: len(ids)] = ids
        masks: Any = self._no_masks
        end = row = 0
        for at, chunk in enumerate(chunks):
            sequence, length = chunk.sequence, chunk.start + len(chunk.tokens)
            end += len(chunk.tokens)
            plan.whole_lengths[at], plan.kv_lengths[at], plan.query_starts[at + 1] = len(sequence.tokens), length, end
            plan.page_table[at, : len(sequence.pages)] = sequence.pages
            for back in range(chunk.samples, 0, -1):
                settings = plan.settings[row]
                settings[0], settings[1], settings[2:] = sequence.slot, length - back, sequence.settings
                plan.sampled_tokens[row] = end - back
                row += 1
            if chunk.samples and sequence.matcher is not None:
                masks = self._masks
                masks[sequence.slot] = np.frombuffer(sequence.matcher.compute_bitmask(), np.int32, masks.shape[1])
        plan.kv_lengths[len(chunks) :], plan.query_starts[len(chunks) + 1 :] = 0, end
        plan.sample_count[0], plan.step_count[0], plan.settings[row:, 2:] = row, step_count, IDLE
        if step_count > 1:
            plan.stop_ids[:] = -1
            for own, chunk in zip(plan.stop_ids, chunks, strict=False):
                stop_ids = list(chunk.sequence.request.stop_ids)[: len(own)]
                own[: len(stop_ids)] = stop_ids
        self._state, drawn, hidden = run(self._weights, self._state, flat, masks)
        reports = np.asarray(drawn)
        return reports[reports[:, 0, 0] >= 0, :row], hidden

    def score(self, hidden: np.ndarray, targets: list[int], top: int) -> list[Logprob]:
        scored = []
        for start in range(0, len(targets), SCORED_AT_ONCE):
            ids = np.array(targets[start : start + SCORED_AT_ONCE], np.int32)
            padding = (0, SCORED_AT_ONCE - len(ids))
            block = np.pad(hidden[start : start + len(ids)], (padding, (0, 0)))
            reports = np.asarray(self._score(self._weights, block, np.pad(ids, padding), np.bool_(top)))
            scored += [read_report(report, top) for report in reports[: len(ids)]]
        return scored

    def _shape(self, bucket: int) -> PlanShape:
        capacity = self.capacity
        pages = -(-capacity.max_length // capacity.page_size)
        return PlanShape(bucket, min(bucket, capacity.seqs), min(bucket, capacity.samples), pages)

    def _compile(self, bucket: int, lowered: Any) -> Program:
        shape = self._shape(bucket)
        flat = np.zeros(shape.size, np.int32)
        self._programs[bucket] = Program(lowered.compile(), flat, shape.split(flat))
        return self._programs[bucket]

    def _write_slot(self, slot: int, seen: np.ndarray, bias: np.ndarray) -> None:
        slots = self._set_slot(self._state.slots, np.int32(slot), SlotState._make((seen, bias)))
        self._state = self._state._replace(slots=slots)


def slot_row(sequence: Sequence, vocab: int) -> Any:
    seen = 2 * np.bincount(np.array(sequence.output.token_ids, int), minlength=vocab).astype(np.int32)
    seen[sequence.tokens[: sequence.prompt_length]] |= 1
    bias, given = np.zeros(vocab, np.float32), sequence.request.params.logit_bias
    bias[list(given)] = list(given.values())
    return SlotState._make((seen, bias))


def read_report(report: np.ndarray, top: int) -> Logprob:
    floats = report.view(np.float32)
    best = zip(report[2 : 2 + top].tolist(), floats[2 + MAX_TOP_LOGPROBS :].tolist(), strict=False)
    return Logprob(int(report[0]), float(floats[1]), dict(best))
