"""Run a model's compiled steps on its KV cache. This is the only place where the host calls the devices."""

from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from elm.config.schema.sampling import MAX_TOP_LOGPROBS
from elm.data.media.images import Tile
from elm.errors import ConfigError
from elm.infer.capacity import Capacity, StateLayout, allocate
from elm.infer.encoder_cache import SourceWriter
from elm.infer.multihost import Leader, mirrored
from elm.infer.requests.sequence import Chunk, Logprob, Sequence
from elm.infer.sampling.params import SamplingParams
from elm.infer.sampling.sampler import STAGE_VARIANTS, Rows, SlotState, Stages, pack_settings, record, sample
from elm.infer.step import DeviceState, LanguageModel, SequenceInputs, StepImages, StepShape, forward, score, steps
from elm.layers.inputs import Inputs
from elm.layers.state import CROSS, RECURRENT
from elm.models.image_models import VisionEncoder, VisionLanguageModel
from elm.models.lora import banks_of, with_banks, with_settled_dora
from elm.parallel.compilation import generation_options

SCORED_AT_ONCE = 64
_THREADS = 4
_SMALLEST_IMAGE_STEP = 128
IDLE = pack_settings(SamplingParams(temperature=0), np.zeros(2, np.uint32), adjusted=False, masked=False)


# The shapes of the writes to tables on the device are fixed, so that each compiles once.
_PAGES_AT_ONCE, _MASKS_AT_ONCE, _SEEN_AT_ONCE = 512, 4, 1024


class Runner:
    leader: Leader | None = None
    """This is set if other hosts follow this one, so any use of the devices must be in a `mirrored` method."""

    def __init__(self, model: LanguageModel, capacity: Capacity, *, drafts: bool = False) -> None:
        self.model, self.capacity = model, capacity
        self._structure: Any
        self._weights, self._structure = jax.tree.flatten(with_settled_dora(model))
        self._whole = whole = model.runtime.layout.sharding()
        self._vocab = model.description.spec.vocab_size
        array, by_token = partial(jax.ShapeDtypeStruct, sharding=whole), (capacity.seqs, self._vocab)
        slots = SlotState._make(map(array, (by_token, by_token, by_token[:1]), (np.int32, np.float32, np.int32)))
        layout, pages = StateLayout(model, capacity.kv_format), dict(capacity.pages)
        if drafts and RECURRENT in pages:
            pages[RECURRENT] += capacity.seqs
        self._paged_kinds = [kind for kind in layout.kinds if kind != RECURRENT]
        self._is_recurrent = RECURRENT in layout.kinds
        self._banks = banks_of(model)
        self._abstract = DeviceState(layout.abstract(pages, capacity.page_size), slots)
        self._shardings = jax.tree.map(lambda array: array.sharding, self._abstract)
        self._programs: dict[tuple[int, bool], jax.stages.Compiled] = {}
        """The keys are the bucket, and whether the step has images."""
        # A draft model does not see the images.
        self._reads_images = model.description.vision is not None and not drafts
        self._set = jax.jit(_set, donate_argnums=0, out_shardings=whole)
        self._set_slot = jax.jit(_set_slot, donate_argnums=0, out_shardings=whole)
        audio = model.description.spec.audio
        self._sources = (
            SourceWriter(self._structure, capacity, self._shardings.pools, audio) if CROSS in pages else None
        )
        self.reset()

    @mirrored
    def reset(self) -> None:
        """Allocate new pools. A step that failed may have consumed the donated old ones."""
        self._state: Any = None
        capacity, put = self.capacity, self.model.runtime.layout.put
        self._page_tables = put(np.zeros((len(self._paged_kinds), capacity.seqs, capacity.table_width), np.int32))
        self._pages_sent = [[0] * capacity.seqs for _ in self._paged_kinds]
        """For each kind and slot, how many entries of its row the device has. A row only grows."""
        self._masks = put(np.zeros((capacity.samples, -(-self._vocab // 32)), np.int32))
        self._unread: deque[tuple[Array, Array]] = deque()
        # If the pools will leave XLA no room to tune its products, the steps are compiled first.
        if capacity.tuning_bytes > max(capacity.spare_bytes, 0) and not self.model.runtime.layout.only_compiles:
            self._compile_steps(capacity.free_bytes)
        self._state = jax.tree.map(allocate, self._abstract)

    def set_weights(self, model: LanguageModel) -> None:
        model = with_banks(model, self._banks)
        weights, structure = jax.tree.flatten(with_settled_dora(model))
        if self._structure != structure or any(
            (new.shape, new.dtype) != (old.shape, old.dtype) for new, old in zip(weights, self._weights, strict=True)
        ):
            raise ConfigError("The new weights must have the architecture, dtypes, adapter and mesh of the old.")
        self.model, self._weights = model, jax.device_put(weights, [old.sharding for old in self._weights])

    @mirrored
    def warm_up(self) -> None:
        """Compile all but towers and the longer sources."""
        self._compile_steps(self.capacity.spare_bytes)
        if self.capacity.overlaps:
            with ThreadPoolExecutor(_THREADS) as threads:
                list(threads.map(self._compile_sampler, {self._shape(size).samples for size in self.capacity.buckets}))
        self.run([])
        self.read()
        self._write_slot(0, True, np.zeros((3, _SEEN_AT_ONCE), np.int32))
        self._write_pages(np.zeros((4, _PAGES_AT_ONCE), np.int32))
        self._write_masks(np.zeros((_MASKS_AT_ONCE, 1 + self._masks.shape[1]), np.int32))
        if self._sources is not None:
            self._state = self._state._replace(pools=self._sources.warm_up(self._weights, self._state.pools))

    def _compile_steps(self, room: int) -> None:
        """XLA compiles one bucket while Python traces the next. Each compile takes `tuning_bytes` of the `room`."""
        tuning = self.capacity.tuning_bytes
        with ThreadPoolExecutor(min(max(room // tuning, 1), _THREADS) if tuning else _THREADS) as threads:
            kinds = [(bucket, False) for bucket in self.capacity.buckets]
            kinds += [(bucket, True) for bucket in self._image_buckets() if self._reads_images]
            compiling = [
                threads.submit(self._compile, key, self.lower(*key)) for key in kinds if key not in self._programs
            ]
        for job in compiling:
            job.result()
        _ = self._score

    def _compile_sampler(self, count: int) -> None:
        shapes = (self._vocab, np.float32), (2 + len(IDLE), np.int32), (self.capacity.samples, np.int32)
        rows = Rows(*(jnp.zeros((count, width), dtype, device=self._whole) for width, dtype in shapes))
        for stages in STAGE_VARIANTS:
            reports = sample(rows, self._masks, self._state.slots, Stages(*stages))
            record.lower(self._state.slots, rows, reports).compile()

    @cached_property
    def _score(self) -> jax.stages.Compiled:
        def run(weights: PyTree, *inputs: Array) -> Array:
            return score(self._structure.unflatten(weights), *inputs)

        shapes = (SCORED_AT_ONCE, self.model.description.spec.hidden_size), (SCORED_AT_ONCE,), ()
        inputs = map(partial(jax.ShapeDtypeStruct, sharding=self._whole), shapes, (np.float32, np.int32, np.bool_))
        return jax.jit(run, out_shardings=self._whole).lower(self._weights, *inputs).compile()

    def lower(self, bucket: int, with_images: bool = False) -> jax.stages.Lowered:
        shape, whole, capacity = self._shape(bucket), self._whole, self.capacity

        def run(weights: PyTree, state: DeviceState, flat: Array, pages: Array, masks: Array, images: Any) -> PyTree:
            tables = dict(zip(self._paged_kinds, pages, strict=True))
            inputs = self._structure.unflatten(weights), state, shape.split(flat), tables, images
            return forward(*inputs, len(masks)) if capacity.overlaps else steps(*inputs, masks, capacity.steps)

        flat = jax.ShapeDtypeStruct((shape.size,), np.int32, sharding=whole)
        options = generation_options(self.model.runtime.layout, bucket, capacity.tuning_bytes <= capacity.free_bytes)
        compiled = jax.jit(
            run, donate_argnums=1, out_shardings=(self._shardings, whole, whole), compiler_options=options
        )
        images = self._no_images(bucket) if with_images else None
        images = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=whole), images)
        return compiled.lower(self._weights, self._abstract, flat, self._page_tables, self._masks, images)

    def admit(self, sequences: list[Sequence]) -> None:
        """Write what new sequences need before their first step: their penalties, and their encoded sources."""
        for sequence in sequences:
            for sent in self._pages_sent:
                sent[sequence.slot] = 0
            if sequence.adjusted:
                for index, block in enumerate(_in_blocks(_slot_entries(sequence), _SEEN_AT_ONCE)):
                    self._write_slot(sequence.slot, index == 0, block.T)
        if self._sources is not None:
            for batch, pages in self._sources.batches(sequences):
                self._write_sources(batch, pages)

    def run(self, chunks: list[Chunk], step_count: int = 1) -> None:
        """Start the chunks on the device, without waiting for it. `read` returns the results."""
        ids = [token for chunk in chunks for token in chunk.tokens]
        bucket, images = self.capacity.bucket(len(ids)), None
        if self._reads_images and any(map(_has_images, chunks)):
            bucket = next(size for size in self._image_buckets() if size >= bucket)
            images = self._images_of(chunks, bucket)
        if (bucket, images is not None) not in self._programs:
            self._add_program(bucket, images is not None)
        self._send_pages(chunks, step_count)
        self._send_masks(chunks)
        self._dispatch(bucket, self._flatten(chunks, ids, self._shape(bucket), step_count), images)

    @mirrored
    def read(self) -> tuple[np.ndarray, jax.Array]:
        """Wait for the oldest unread run. Return its reports as [steps, rows], and its hidden states, unread."""
        drawn, hidden = self._unread.popleft()
        reports = np.asarray(drawn).reshape(-1, *drawn.shape[-2:])
        return reports[reports[:, 0, 0] >= 0], hidden

    def _flatten(self, chunks: list[Chunk], ids: list[int], shape: StepShape, step_count: int) -> np.ndarray:
        # The array is new, since a step that is still running may be reading the last one.
        flat = np.zeros(shape.size, np.int32)
        sequences: list[int] = []
        samples: list[int] = []
        inputs, ends, settings, end = shape.split(flat), [], [], 0
        for chunk in chunks:
            sequences += self._describe(chunk)
            ends.append(end := end + len(chunk.tokens))
            for back in range(chunk.samples, 0, -1):
                samples += end - back, chunk.sequence.slot, chunk.start + len(chunk.tokens) - back
                settings.append(chunk.sequence.settings)
        inputs.ids[: len(ids)], inputs.sequences.ravel()[: len(sequences)] = ids, sequences
        inputs.query_starts[1:] = ends + [end] * (shape.seqs - len(chunks))
        # Unused rows have a slot past the last, so that nothing is recorded for them.
        unused = shape.samples - len(settings)
        by_row = np.array(samples + [0, self.capacity.seqs, 0] * unused).reshape(-1, 3)
        inputs.sampled_tokens[:], inputs.settings[:, :2] = by_row[:, 0], by_row[:, 1:]
        inputs.settings[:, 2:] = settings + [IDLE] * unused
        inputs.sample_count[0], inputs.step_count[0] = len(settings), step_count
        if step_count > 1:
            inputs.stop_ids[:] = -1
            for stop_row, chunk in zip(inputs.stop_ids, chunks, strict=False):
                stop_ids = list(chunk.sequence.request.stop_ids)[: len(stop_row)]
                stop_row[: len(stop_ids)] = stop_ids
        return flat

    def _send_pages(self, chunks: list[Chunk], step_count: int) -> None:
        """Add the pages that the chunks reach for the first time to the device's page tables."""
        entries: list[tuple[int, int, int, int]] = []
        for table, (kind, sent) in enumerate(zip(self._paged_kinds, self._pages_sent, strict=True)):
            is_cross = kind == CROSS
            for chunk in chunks:
                slot, sequence = chunk.sequence.slot, chunk.sequence
                length = len(sequence.source) if is_cross else chunk.start + len(chunk.tokens) + step_count - 1
                if (count := -(-length // self.capacity.page_size)) > sent[slot]:
                    pages = sequence.pages[kind]
                    entries += ((table, slot, index, pages[index]) for index in range(sent[slot], count))
                    sent[slot] = count
        for block in _in_blocks(entries, _PAGES_AT_ONCE):
            self._write_pages(block.T)

    def _send_masks(self, chunks: list[Chunk]) -> None:
        entries, row = [], 0
        for chunk in chunks:
            if chunk.samples and (matcher := chunk.sequence.matcher) is not None:
                for index, mask in enumerate(chunk.masks or [matcher.compute_bitmask()], row):
                    entries.append(np.append(np.int32(index), np.frombuffer(mask, np.int32, self._masks.shape[1])))
            row += chunk.samples
        for block in _in_blocks(entries, _MASKS_AT_ONCE):
            self._write_masks(block)

    def score(self, hidden: np.ndarray, targets: list[int], top: int) -> list[Logprob]:
        scored = []
        for start in range(0, len(targets), SCORED_AT_ONCE):
            ids = np.array(targets[start : start + SCORED_AT_ONCE], np.int32)
            padding = (0, SCORED_AT_ONCE - len(ids))
            block = np.pad(hidden[start : start + len(ids)].astype(np.float32), (padding, (0, 0)))
            reports = self._score_block(block, np.pad(ids, padding), top)
            scored += [read_report(report, top) for report in reports[: len(ids)]]
        return scored

    @mirrored
    def _add_program(self, bucket: int, with_images: bool) -> None:
        self._compile((bucket, with_images), self.lower(bucket, with_images))

    @mirrored
    def _dispatch(self, bucket: int, flat: np.ndarray, images: StepImages | None) -> None:
        run = self._programs[bucket, images is not None]
        self._state, result, hidden = run(self._weights, self._state, flat, self._page_tables, self._masks, images)
        if self.capacity.overlaps:
            rows, slots = result, self._state.slots
            result = sample(rows, self._masks, slots, Stages.needed_by(self._shape(bucket).split(flat).settings))
            self._state = self._state._replace(slots=record(slots, rows, result))
            result.copy_to_host_async()
        self._unread.append((result, hidden))

    @mirrored
    def _write_pages(self, entries: np.ndarray) -> None:
        self._page_tables = self._set(self._page_tables, tuple(entries[:3]), entries[3])

    @mirrored
    def _write_masks(self, entries: np.ndarray) -> None:
        self._masks = self._set(self._masks, entries[:, 0], entries[:, 1:])

    @mirrored
    def _score_block(self, hidden: np.ndarray, targets: np.ndarray, top: int) -> np.ndarray:
        return np.asarray(self._score(self._weights, hidden, targets, np.bool_(top)))

    @mirrored
    def _write_sources(self, batch: Inputs | np.ndarray, pages: list[list[int]]) -> None:
        assert self._sources is not None
        self._state = self._state._replace(pools=self._sources.write(self._weights, self._state.pools, batch, pages))

    @property
    def _tower(self) -> VisionEncoder:
        return cast(VisionLanguageModel, self.model).vision

    @mirrored
    def _run_tower(self, tiles: list[Tile]) -> None:
        self._tower.features(tiles)

    def _image_features(self, tiles: list[Tile]) -> list[np.ndarray]:
        # A tile keeps its features, and followers must encode only those that this host does.
        if self.leader is not None and (new := [tile for tile in dict.fromkeys(tiles) if not tile.features]):
            self._run_tower(new)
        return self._tower.features(tiles)

    def _describe(self, chunk: Chunk) -> SequenceInputs:
        sequence, count = chunk.sequence, len(chunk.tokens)
        request, length = sequence.request, sequence.length
        shift = request.images.shift_at(chunk.start) if request.images else 0
        common = sequence.slot, length, chunk.start + count, len(sequence.source), shift, request.adapter_id
        if not self._is_recurrent:
            return SequenceInputs(*common)
        (read, write), known = sequence.pages[RECURRENT], length - chunk.start
        if known > 0:
            return SequenceInputs(*common, min(count, known), read, write)
        # A draft model continues in a scratch slot, so that the sequence's slot holds no draft tokens.
        scratch = self.capacity.pages[RECURRENT] + sequence.slot
        return SequenceInputs(*common, count, scratch if known else write, scratch)

    def _shape(self, bucket: int) -> StepShape:
        return StepShape(bucket, min(bucket, self.capacity.seqs), min(bucket, self.capacity.samples))

    def _compile(self, key: tuple[int, bool], lowered: jax.stages.Lowered) -> None:
        self._programs[key] = lowered.compile()

    def _image_buckets(self) -> list[int]:
        *smaller, largest = self.capacity.buckets
        return [*(bucket for bucket in smaller if bucket >= _SMALLEST_IMAGE_STEP), largest]

    def _no_images(self, bucket: int) -> StepImages:
        media = np.zeros((bucket, self._tower.width), self.model.runtime.exchange_dtype)
        return StepImages(media, np.zeros(bucket, bool), np.zeros((bucket, 3), np.int32))

    def _images_of(self, chunks: list[Chunk], bucket: int) -> StepImages:
        step, offset = self._no_images(bucket), 0
        for chunk in chunks:
            start, stop, images = chunk.start, chunk.start + len(chunk.tokens), chunk.sequence.request.images
            span = slice(offset, offset + stop - start)
            step.positions[span] = images.positions(start, stop) if images else np.arange(start, stop)[:, None]
            if images and images.lie_in(start, stop):
                places, features = images.features(start, stop, self._image_features)
                step.media[span][places - start], step.is_image[span][places - start] = features, True
            offset = span.stop
        return step

    @mirrored
    def _write_slot(self, slot: int, clears: bool, entries: np.ndarray) -> None:
        slots = self._set_slot(self._state.slots, np.int32(slot), np.bool_(clears), entries)
        self._state = self._state._replace(slots=slots)


def _set(table: Array, places: Array | tuple[Array, ...], values: Array) -> Array:
    return table.at[places].set(values)


def _set_slot(state: SlotState, slot: Array, clears: Array, entries: Array) -> SlotState:
    def written(table: Array, values: Array) -> Array:
        row = jnp.where(clears, 0, table[slot]).at[entries[0]].set(values.view(table.dtype), mode="drop")
        return table.at[slot].set(row)

    return state._replace(seen=written(state.seen, entries[1]), bias=written(state.bias, entries[2]))


def _in_blocks(entries: Any, size: int) -> Iterator[np.ndarray]:
    """Yield the rows of `entries` in blocks of `size`. The last block repeats some, which writes nothing new."""
    for start in range(0, len(entries), size):
        block = np.asarray(entries[start : start + size], np.int32)
        yield block[np.arange(size) % len(block)]


def _has_images(chunk: Chunk) -> bool:
    images = chunk.sequence.request.images
    return images is not None and images.lie_in(chunk.start, chunk.start + len(chunk.tokens))


def _slot_entries(sequence: Sequence) -> list[tuple[int, int, int]]:
    """Return each token that has an entry in the sequence's row of `SlotState`, its count and its bias's bits."""
    counts, prompt = Counter(sequence.output.token_ids), set(sequence.tokens[: sequence.prompt_length])
    given = sequence.request.params.logit_bias
    bias = dict(zip(given, np.array(list(given.values()), np.float32).view(np.int32).tolist(), strict=True))
    return [(token, 2 * counts[token] + (token in prompt), bias.get(token, 0)) for token in {*prompt, *counts, *bias}]


def read_report(report: np.ndarray, top: int) -> Logprob:
    floats = report.view(np.float32)
    best = zip(report[2 : 2 + top].tolist(), floats[2 + MAX_TOP_LOGPROBS :].tolist(), strict=False)
    return Logprob(int(report[0]), float(floats[1]), dict(best))
