"""Run a model's compiled steps on its KV cache. This is the only place where the host calls the devices."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, cast

import jax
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
from elm.infer.sampling.sampler import SlotState, pack_settings
from elm.infer.step import DeviceState, LanguageModel, StepImages, StepInputs, StepShape, score, set_slot, steps
from elm.layers.inputs import Inputs
from elm.layers.state import CROSS, RECURRENT
from elm.models.image_models import VisionEncoder, VisionLanguageModel
from elm.models.lora import banks_of, with_banks, with_settled_dora
from elm.parallel.compilation import generation_options

SCORED_AT_ONCE = 64
_SMALLEST_IMAGE_STEP = 128
IDLE = pack_settings(SamplingParams(temperature=0), np.zeros(2, np.uint32), adjusted=False, masked=False)


class Program(NamedTuple):
    run: jax.stages.Compiled
    flat: np.ndarray
    inputs: StepInputs


class Runner:
    leader: Leader | None = None
    """This is set if other hosts follow this one, so any use of the devices must be in a `mirrored` method."""

    def __init__(self, model: LanguageModel, capacity: Capacity, *, drafts: bool = False) -> None:
        self.model, self.capacity = model, capacity
        self._structure: Any
        self._weights, self._structure = jax.tree.flatten(with_settled_dora(model))
        self._whole = whole = model.runtime.layout.sharding()
        self._vocab = model.description.spec.vocab_size
        shape = (capacity.seqs, self._vocab)
        slots = SlotState._make(jax.ShapeDtypeStruct(shape, dtype, sharding=whole) for dtype in (np.int32, np.float32))
        layout, pages = StateLayout(model, capacity.kv_format), dict(capacity.pages)
        if drafts and RECURRENT in pages:
            pages[RECURRENT] += capacity.seqs
        self._kinds = layout.kinds
        self._banks = banks_of(model)
        self._abstract = DeviceState(layout.abstract(pages, capacity.page_size), slots)
        self._shardings = jax.tree.map(lambda array: array.sharding, self._abstract)
        self._masks = np.zeros((capacity.samples, -(-self._vocab // 32)), np.int32)
        self._no_masks = model.runtime.layout.put(self._masks.copy())
        self._programs: dict[tuple[int, bool], Program] = {}
        """The keys are the bucket, and whether the step has images."""
        # A draft model does not see the images.
        self._reads_images = model.description.vision is not None and not drafts
        self._set_slot = jax.jit(set_slot, donate_argnums=0, out_shardings=whole)
        self._score = jax.jit(
            lambda weights, *inputs: score(self._structure.unflatten(weights), *inputs), out_shardings=whole
        )
        audio = model.description.spec.audio
        self._sources = (
            SourceWriter(self._structure, capacity, self._shardings.pools, audio) if CROSS in pages else None
        )
        self.reset()

    @mirrored
    def reset(self) -> None:
        """Allocate new pools. A step that failed may have consumed the donated old ones."""
        self._state: Any = None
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
        """Compile all but towers and the longer sources. XLA compiles one bucket while Python traces the next."""
        with ThreadPoolExecutor(4) as threads:
            kinds = [(bucket, False) for bucket in self.capacity.buckets]
            kinds += [(bucket, True) for bucket in self._image_buckets() if self._reads_images]
            compiling = [
                threads.submit(self._compile, key, self.lower(*key)) for key in kinds if key not in self._programs
            ]
        for job in compiling:
            job.result()
        self.score(np.asarray(self.run([])[1]), [0], 0)
        self._write_slot(0, np.zeros(self._vocab, np.int32), np.zeros(self._vocab, np.float32))
        if self._sources is not None:
            self._state = self._state._replace(pools=self._sources.warm_up(self._weights, self._state.pools))

    def lower(self, bucket: int, with_images: bool = False) -> jax.stages.Lowered:
        shape, whole = self._shape(bucket), self._whole

        def run(weights: PyTree, state: DeviceState, flat: Array, masks: Array, images: StepImages | None) -> PyTree:
            model = self._structure.unflatten(weights)
            return steps(model, state, shape.split(flat), masks, self.capacity.steps, images)

        flat = jax.ShapeDtypeStruct((shape.size,), np.int32, sharding=whole)
        options = generation_options(self.model.runtime.layout, bucket)
        compiled = jax.jit(
            run, donate_argnums=1, out_shardings=(self._shardings, whole, whole), compiler_options=options
        )
        images = self._no_images(bucket) if with_images else None
        images = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=whole), images)
        return compiled.lower(self._weights, self._abstract, flat, self._no_masks, images)

    def admit(self, sequences: list[Sequence]) -> None:
        """Write what new sequences need before their first step: their penalties, and their encoded sources."""
        for sequence in sequences:
            if sequence.adjusted:
                self._write_slot(sequence.slot, *_slot_row(sequence, self._vocab))
        if self._sources is not None:
            for batch, pages in self._sources.batches(sequences):
                self._write_sources(batch, pages)

    def run(self, chunks: list[Chunk], step_count: int = 1) -> tuple[np.ndarray, jax.Array]:
        """Run the chunks. Return the sampler's reports as [steps, samples], and each token's hidden state."""
        ids = [token for chunk in chunks for token in chunk.tokens]
        bucket, images = self.capacity.bucket(len(ids)), None
        if self._reads_images and any(map(_has_images, chunks)):
            bucket = next(size for size in self._image_buckets() if size >= bucket)
            images = self._images_of(chunks, bucket)
        key = bucket, images is not None
        _, flat, inputs = self._programs.get(key) or self._add_program(*key)
        inputs.ids[: len(ids)] = ids
        masks = None
        end = row = 0
        for seq, chunk in enumerate(chunks):
            sequence, length = chunk.sequence, chunk.start + len(chunk.tokens)
            end += len(chunk.tokens)
            inputs.query_starts[seq + 1] = end
            self._place(chunk, inputs, seq)
            for back in range(chunk.samples, 0, -1):
                settings = inputs.settings[row]
                settings[0], settings[1], settings[2:] = sequence.slot, length - back, sequence.settings
                inputs.sampled_tokens[row] = end - back
                row += 1
            if chunk.samples and sequence.matcher is not None:
                masks = self._masks
                for mask_row, mask in enumerate(
                    chunk.masks or [sequence.matcher.compute_bitmask()], row - chunk.samples
                ):
                    masks[mask_row] = np.frombuffer(mask, np.int32, masks.shape[1])
        inputs.kv_lengths[len(chunks) :], inputs.query_starts[len(chunks) + 1 :] = 0, end
        inputs.sample_count[0], inputs.step_count[0], inputs.settings[row:, 2:] = row, step_count, IDLE
        if step_count > 1:
            inputs.stop_ids[:] = -1
            for stop_row, chunk in zip(inputs.stop_ids, chunks, strict=False):
                stop_ids = list(chunk.sequence.request.stop_ids)[: len(stop_row)]
                stop_row[: len(stop_ids)] = stop_ids
        reports, hidden = self._dispatch(bucket, flat, masks, images)
        return reports[reports[:, 0, 0] >= 0, :row], hidden

    def score(self, hidden: np.ndarray, targets: list[int], top: int) -> list[Logprob]:
        scored = []
        for start in range(0, len(targets), SCORED_AT_ONCE):
            ids = np.array(targets[start : start + SCORED_AT_ONCE], np.int32)
            padding = (0, SCORED_AT_ONCE - len(ids))
            block = np.pad(hidden[start : start + len(ids)], (padding, (0, 0)))
            reports = self._score_block(block, np.pad(ids, padding), top)
            scored += [read_report(report, top) for report in reports[: len(ids)]]
        return scored

    @mirrored
    def _add_program(self, bucket: int, with_images: bool) -> Program:
        return self._compile((bucket, with_images), self.lower(bucket, with_images))

    @mirrored
    def _dispatch(
        self, bucket: int, flat: np.ndarray, masks: np.ndarray | None, images: StepImages | None
    ) -> tuple[np.ndarray, jax.Array]:
        run = self._programs[bucket, images is not None].run
        self._state, drawn, hidden = run(
            self._weights, self._state, flat, self._no_masks if masks is None else masks, images
        )
        return np.asarray(drawn), hidden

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

    def _place(self, chunk: Chunk, inputs: StepInputs, seq: int) -> None:
        """Tell the step where the chunk's sequence keeps its state."""
        sequence, count = chunk.sequence, len(chunk.tokens)
        inputs.whole_lengths[seq], inputs.kv_lengths[seq] = len(sequence.tokens), chunk.start + count
        inputs.source_lengths[seq] = len(sequence.source)
        inputs.shifts[seq] = images.shift_at(chunk.start) if (images := sequence.request.images) else 0
        if self._banks:
            inputs.adapter_ids[seq] = sequence.request.adapter_id
        for kind, table in inputs.page_tables.items():
            pages = sequence.pages[kind]
            table[seq, : len(pages)] = pages
        if RECURRENT not in inputs.page_tables:
            return
        known = len(sequence.tokens) - chunk.start
        inputs.commit_lengths[seq] = min(count, known) if known > 0 else count
        if known <= 0:
            # A draft model continues in a scratch slot, so that the sequence's slot holds no draft tokens.
            scratch = self.capacity.pages[RECURRENT] + sequence.slot
            inputs.page_tables[RECURRENT][seq] = scratch if known else sequence.pages[RECURRENT][1], scratch

    def _shape(self, bucket: int) -> StepShape:
        capacity = self.capacity
        pages = capacity.table_width
        seqs, samples = min(bucket, capacity.seqs), min(bucket, capacity.samples)
        return StepShape(bucket, seqs, samples, pages, self._kinds, bool(self._banks))

    def _compile(self, key: tuple[int, bool], lowered: jax.stages.Lowered) -> Program:
        shape = self._shape(key[0])
        flat = np.zeros(shape.size, np.int32)
        self._programs[key] = Program(lowered.compile(), flat, shape.split(flat))
        return self._programs[key]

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
    def _write_slot(self, slot: int, seen: np.ndarray, bias: np.ndarray) -> None:
        slots = self._set_slot(self._state.slots, np.int32(slot), SlotState._make((seen, bias)))
        self._state = self._state._replace(slots=slots)


def _has_images(chunk: Chunk) -> bool:
    images = chunk.sequence.request.images
    return images is not None and images.lie_in(chunk.start, chunk.start + len(chunk.tokens))


def _slot_row(sequence: Sequence, vocab: int) -> tuple[np.ndarray, np.ndarray]:
    seen = 2 * np.bincount(np.array(sequence.output.token_ids, int), minlength=vocab).astype(np.int32)
    seen[[token for token in sequence.tokens[: sequence.prompt_length] if token < vocab]] |= 1
    bias, given = np.zeros(vocab, np.float32), sequence.request.params.logit_bias
    bias[list(given)] = list(given.values())
    return seen, bias


def read_report(report: np.ndarray, top: int) -> Logprob:
    floats = report.view(np.float32)
    best = zip(report[2 : 2 + top].tolist(), floats[2 + MAX_TOP_LOGPROBS :].tolist(), strict=False)
    return Logprob(int(report[0]), float(floats[1]), dict(best))
