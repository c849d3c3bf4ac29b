"""Size the engine's KV cache and batches, from the `inference` section and the devices' memory."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.experimental.buffer_callback import buffer_callback

from elm.config import InferenceConfig
from elm.console import notice
from elm.errors import ConfigError
from elm.infer.step_cost import StepCost
from elm.layers.spec import ModelSpec
from elm.layers.stack import pool_layers
from elm.layers.state import CROSS, RECURRENT, Pool, StateKind
from elm.layers.weights import named_weights
from elm.models.base import Model, shards, weight_bytes
from elm.ops.matmul.accelerator import MOST_TOKENS
from elm.ops.matmul.stored import is_stored
from elm.parallel.hardware import compile_targets, compute_capability, device_memory
from elm.parallel.hosts import least_of_hosts
from elm.quant.packed import Packed

# The keys are `StateSpec.key`s.
Pools = dict[str, Pool]
# A sequence that goes on from a snapshot reads one slot and writes another.
_SLOTS_PER_SEQUENCE = 2
MOST_SEQS = 256
"""The default of `max_num_seqs` on an accelerator with enough memory."""
# For each sequence and token id: the two tables of penalties, and the logits with three arrays like them.
_TABLE_BYTES, _LOGITS_BYTES = 8, 16


class StateLayout:
    def __init__(self, model: Model, kv_format: str | None) -> None:
        self._runtime, self._kv_format = model.runtime, kv_format
        self.layers = {state: int(row[-1]) + 1 for state, row in pool_layers(model.description.spec.blocks).items()}
        self.kinds = tuple(dict.fromkeys(state.kind for state in self.layers))

    def abstract(self, pages: Mapping[StateKind, int], page_size: int) -> Pools:
        return {
            state.key: state.arrays(layers, pages[state.kind], page_size, self._runtime, self._kv_format)
            for state, layers in self.layers.items()
        }

    def bytes_per_page(self, kind: StateKind, page_size: int) -> int:
        """Return a page's bytes on one device, over all layers of the kind. A recurrent page is a slot."""
        pools = self.abstract(dict.fromkeys(self.kinds, 1), page_size)
        arrays = jax.tree.leaves([pools[state.key] for state in self.layers if state.kind == kind])
        return sum(math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize for array in arrays)


def allocate(array: jax.ShapeDtypeStruct) -> Any:
    """Allocate uninitialized memory. On a CPU it is left unwritten, so it is not resident until it is used."""
    sharding = array.sharding
    if compile_targets():
        return array
    if sharding.mesh.devices.flat[0].platform != "cpu":
        return jnp.zeros(array.shape, array.dtype, device=sharding)
    unwritten = buffer_callback(lambda *_: None, jax.ShapeDtypeStruct(sharding.shard_shape(array.shape), array.dtype))
    return jax.jit(
        jax.shard_map(unwritten, mesh=sharding.mesh, in_specs=(), out_specs=sharding.spec, check_vma=False)
    )()


@dataclass(frozen=True, kw_only=True)
class Capacity:
    pages: Mapping[StateKind, int]
    """The size of each kind's pool. A recurrent state's pages are its slots."""
    page_bytes: Mapping[StateKind, int]
    """The bytes of a page on one device, for the model and its draft model together."""
    scratch_bytes: int = 0
    """A recurrent draft model has one more slot for each sequence, for its draft tokens."""
    table_bytes: int = 0
    """An accelerator's page tables, penalties and logits."""
    activation_bytes: int = 0
    """An estimate of the largest step's scratch memory on an accelerator."""
    free_bytes: int = 0
    """The memory that the weights leave on a device."""
    tuning_bytes: int = 0
    """What XLA takes on a GPU to time a product's kernels: a copy of its operand, which is a stack of all layers."""
    page_size: int
    kv_format: str | None = None
    """The value of `quantization.kv_cache`."""
    max_length: int
    source_length: int = 0
    """The fixed length of the encoder's input, if it has one. `max_length` does not bound it."""
    seqs: int
    samples: int
    """The most tokens that one step can sample."""
    buckets: tuple[int, ...]
    """The token counts for which a step is compiled."""
    tolerated_padding: int
    steps: int = 1
    """The most steps that the device takes before the host reads their tokens."""
    overlaps: bool = False
    """Whether the host starts each of those steps while the one before runs. Otherwise they are one dispatch."""
    ahead_tokens: int = 2**30
    """The most tokens that a dispatch of several steps samples, over all its sequences."""
    draft_tokens: int = 0
    """The most draft tokens for a sequence in one step."""
    step_cost: StepCost = field(default_factory=StepCost)

    @classmethod
    def plan(cls, config: InferenceConfig, models: Sequence[Model], kv_format: str | None) -> Self:
        """`models` are the model and its draft, if it has one. Their weights need not be loaded."""
        layout = models[0].runtime.layout
        # The paged kernel for these cards copies a head's part of a page in multiples of 4 kB.
        size = config.page_size or (64 if int(compute_capability()) == 8 and not config.num_pages else 16)
        on_cpu, layouts = layout.platform == "cpu", [StateLayout(model, kv_format) for model in models]
        kinds = dict.fromkeys(kind for state in layouts for kind in state.kinds)
        free = least_of_hosts(device_memory(layout.mesh.devices.flat[0]))
        free -= sum(weight_bytes(model, layout) for model in models)
        share, spec = config.hbm_utilization or (0.25 if on_cpu else 0.95), models[0].description.spec
        sampler_bytes = 0 if on_cpu else spec.vocab_size * (_TABLE_BYTES * len(models) + _LOGITS_BYTES)
        seqs = config.seqs
        # More sequences are of use only while they leave the KV cache most of its memory.
        while not (on_cpu or config.max_num_seqs) and seqs < MOST_SEQS and 2 * seqs * sampler_bytes < share * free / 8:
            seqs *= 2
        budget = config.max_num_batched_tokens or max(256 if on_cpu else 2048, seqs)
        # The same holds for a step's tokens.
        while (
            not (on_cpu or config.max_num_batched_tokens)
            and budget > max(seqs, 512)
            and _step_bytes(models[0], budget) > free / 4
        ):
            budget //= 2
        has_draft, default_steps, draft_tokens = len(models) > 1, _default_steps(models[0]), 0
        steps = config.decode_steps or (1 if has_draft else default_steps if on_cpu else 2)
        # An accelerator takes a few more tokens at almost no cost, and each size is a program to compile.
        sizes = (1, *((4, 8, 16) if on_cpu else (8,)), *(2**power for power in range(5, 20)))
        if config.speculation:
            draft_tokens = config.speculation.tokens or (3 if has_draft or RECURRENT in kinds else 15)
        capacity = cls(
            pages={},
            page_bytes={kind: sum(state.bytes_per_page(kind, size) for state in layouts) for kind in kinds},
            scratch_bytes=seqs * sum(state.bytes_per_page(RECURRENT, size) for state in layouts[1:]),
            free_bytes=free,
            tuning_bytes=_largest_operand(models[0]) * 5 // 4 if layout.platform == "gpu" else 0,
            page_size=size,
            kv_format=kv_format,
            max_length=longest_request(config, spec),
            source_length=spec.audio_positions,
            seqs=seqs,
            samples=max(seqs, 1 + draft_tokens),
            buckets=(*(count for count in sizes if count < budget), budget),
            tolerated_padding=24 if on_cpu else 256,
            steps=steps,
            overlaps=not on_cpu,
            ahead_tokens=4 * steps if on_cpu and not config.decode_steps else cls.ahead_tokens,
            draft_tokens=draft_tokens,
            step_cost=StepCost.of(models[0], default_steps),
        )
        if not on_cpu:
            # The page tables, and a step's rows of them.
            tables = 8 * len(kinds) * seqs * capacity.table_width + capacity.samples * sampler_bytes
            capacity = replace(capacity, table_bytes=tables, activation_bytes=_step_bytes(models[0], budget))
        pages = {kind: capacity._wanted_pages(kind) for kind in kinds}
        if config.num_pages:
            pages |= {kind: config.num_pages for kind in kinds if kind != RECURRENT}
        else:
            pages = capacity._pages_that_fit(pages, share)
        if (cross := pages.get(CROSS, 0)) < capacity._source_pages:
            key = "inference.num_pages" if config.num_pages else "inference.hbm_utilization"
            raise ConfigError(
                f"gives {cross} pages, but one audio window needs {capacity._source_pages}. Raise it.", key
            )
        held = min(capacity._longest_held(kind, count) for kind, count in pages.items())
        if held < capacity.max_length:
            notice(f"The KV cache holds {held:,} tokens, so that is the longest request, not {capacity.max_length:,}.")
        return replace(capacity, pages=pages, max_length=held)

    @property
    def pool_bytes(self) -> int:
        return self.scratch_bytes + sum(count * self.page_bytes[kind] for kind, count in self.pages.items())

    @property
    def spare_bytes(self) -> int:
        return self.free_bytes - self.pool_bytes - self.table_bytes

    @property
    def table_width(self) -> int:
        """The most pages of one kind that a sequence holds."""
        return max(math.ceil(self.max_length / self.page_size), self._source_pages)

    @property
    def _source_pages(self) -> int:
        return math.ceil(self.source_length / self.page_size)

    def bucket(self, tokens: int) -> int:
        return next(bucket for bucket in self.buckets if bucket >= tokens)

    def without_waste(self, tokens: int, fixed: int) -> int:
        """Round `tokens` down to a bucket if padding would cost more than another step, but keep `fixed` tokens."""
        if self.bucket(tokens) - tokens <= self.tolerated_padding:
            return tokens
        return max((bucket for bucket in self.buckets if fixed < bucket < tokens), default=tokens)

    def _wanted_pages(self, kind: StateKind) -> int:
        """Return the pool size at which no sequence ever waits for a page."""
        if kind == RECURRENT:
            return _SLOTS_PER_SEQUENCE * self.seqs
        if kind == CROSS and self.source_length:
            return self.seqs * self._source_pages
        whole = self.seqs * math.ceil(self.max_length / self.page_size)
        if kind.window is None:
            return whole
        # A state that cannot be rewound takes the accepted draft tokens again in the next step.
        ahead = max(self.draft_tokens * (1 + (RECURRENT in self.page_bytes)) + 1, self.steps)
        prefill = math.ceil(self.buckets[-1] / self.page_size)
        return min(whole, self.seqs * self._window_pages(kind.window, ahead) + prefill)

    def _window_pages(self, window: int, tokens: int) -> int:
        """Count the pages that a step of `tokens` attends to. The step need not begin on a page boundary."""
        return math.ceil((window - 1 + tokens) / self.page_size) + 1

    def _longest_held(self, kind: StateKind, pages: int) -> int:
        if kind == CROSS and self.source_length:
            return self.max_length
        slides = kind.window is not None and pages >= self._window_pages(kind.window, self.buckets[-1])
        return self.max_length if slides or kind == RECURRENT else min(pages * self.page_size, self.max_length)

    def _pages_that_fit(self, wanted: Mapping[StateKind, int], share: float) -> dict[StateKind, int]:
        """Recurrent slots take at most half of the memory. The other pools share one cap on their page counts."""
        free = self.free_bytes
        room: float = free - self.table_bytes - self.activation_bytes
        # Where little is free, the share alone would leave no margin for an error in the estimate.
        room = min(share * room, room - self.activation_bytes / 4)
        slots = {}
        if RECURRENT in wanted:
            affordable = int(room / min(len(wanted), 2) // self.page_bytes[RECURRENT])
            slots[RECURRENT] = min(wanted[RECURRENT], max(affordable, _SLOTS_PER_SEQUENCE))

        def capped(most: int) -> dict[StateKind, int]:
            return {kind: min(count, most) for kind, count in wanted.items()} | slots

        counts = range(1, max(wanted.values()) + 1)
        if not (most := bisect_right(counts, room, key=lambda most: replace(self, pages=capped(most)).pool_bytes)):
            raise ConfigError(
                f"of {share} leaves no room for the KV cache in the {max(free, 0) / 1e9:.1f} GB that the weights "
                "leave on each device. Raise it, quantize, or use more devices.",
                "inference.hbm_utilization",
            )
        return capped(most)


def longest_request(config: InferenceConfig, spec: ModelSpec) -> int:
    positions = spec.max_positions
    if (length := config.max_model_len or positions) > positions:
        raise ConfigError(f"is {length}, but the model has only {positions} positions.", "inference.max_model_len")
    return length


def _largest_operand(model: Model) -> int:
    """Return the bytes of the largest weight that XLA multiplies by. Kernels take experts and packed weights."""
    weights = named_weights(model)
    dense = {name for name, weight in weights if "experts" not in weight.axes and not is_stored(weight.get_value())}
    return max((count * size for name, count, size in shards(model, model.runtime.layout) if name in dense), default=0)


def _step_bytes(model: Model, tokens: int) -> int:
    """Estimate a step's scratch memory, which is that of its widest layer, and the results of the steps in flight."""
    spec, runtime = model.description.spec, model.runtime
    ways = runtime.layout.ways("heads")
    widest = max(block.cost(1).working for block in spec.blocks) / ways
    weights = (weight.get_value() for _, weight in named_weights(model) if "vocab" not in weight.axes)
    # For many tokens, XLA unpacks the projections that share an input together.
    unpacked = max((2 * math.prod(part.shape[-2:]) for part in weights if isinstance(part, Packed)), default=0) / ways
    scratch = tokens * (widest + 8 * spec.hidden_size) + unpacked * (tokens > MOST_TOKENS[runtime.layout.platform])
    return int(runtime.dtype.itemsize * scratch + 12 * tokens * spec.hidden_size)


def _default_steps(model: Model) -> int:
    """Return how many steps read the weights in about 0.1 s. On a CPU they are one dispatch, which streams wait for."""
    layout = model.runtime.layout
    readable = 2e9 if layout.platform == "cpu" else 1e11
    return min(max(int(readable // weight_bytes(model, layout)), 1), 8)
