"""How much the engine holds and runs at once, from the `inference` section and the devices' memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from elm.config import InferenceConfig
from elm.console import notice
from elm.errors import ConfigError
from elm.infer.pool import PoolFormat
from elm.layers.architecture import Architecture
from elm.models.causal_lm import CausalLM
from elm.models.footprint import weight_bytes
from elm.parallel.hardware import device_memory


@dataclass(frozen=True)
class Capacity:
    pages: int
    page_size: int
    max_length: int
    seqs: int
    samples: int
    """Tokens that one step can draw."""
    buckets: tuple[int, ...]
    """The token counts for which a step is compiled."""
    tolerated_padding: int
    least_free_slots: int = 1
    """Sequences are admitted only in a step that begins with so many."""
    steps: int = 1
    """The most that one dispatch takes."""
    ahead_tokens: int = 2**30
    """The most that a dispatch of several steps draws, over all its sequences."""

    @classmethod
    def in_cohorts(cls, config: InferenceConfig, architecture: Architecture) -> Self:
        """For a runner with a cache of its own, whose sequences share a pass only if they begin together."""
        length, seqs = longest_request(config, architecture), config.max_num_seqs
        return cls(seqs, length + 1, length, seqs, seqs, (seqs,), seqs, max(seqs // 2, 1))

    @classmethod
    def plan(cls, config: InferenceConfig, models: Sequence[CausalLM], int8: bool) -> Self:
        """`models` are the model and its draft, if it has one. Their weights need not be loaded."""
        on_cpu, size = models[0].runtime.layout.platform == "cpu", config.page_size
        length = longest_request(config, models[0].description.architecture)
        pages = config.num_pages or min(
            _pages_that_fit(config, models, int8), config.max_num_seqs * math.ceil(length / size)
        )
        if pages * size < length:
            notice(f"The KV pool holds {pages * size:,} tokens, so that is the longest request, and not {length:,}.")
        budget = config.max_num_batched_tokens or max(256 if on_cpu else 2048, config.max_num_seqs)
        buckets = (*(count for count in (1, *(2**power for power in range(2, 20))) if count < budget), budget)
        samples = max(config.max_num_seqs, 1 + (config.speculation.tokens if config.speculation else 0))
        padding = 24 if on_cpu else 256
        capacity = cls(pages, size, min(length, pages * size), config.max_num_seqs, samples, buckets, padding)
        if config.decode_steps or config.speculation:
            return replace(capacity, steps=config.decode_steps or 1)
        # Streams and new requests wait for a dispatch, so it reads no more than takes about a tenth of a second.
        readable = 2e9 if on_cpu else 1e11
        steps = min(max(int(readable // weight_bytes(models[0], models[0].runtime.layout)), 1), 8)
        return replace(capacity, steps=steps, ahead_tokens=4 * steps if on_cpu else capacity.ahead_tokens)

    def bucket(self, tokens: int) -> int:
        return next(bucket for bucket in self.buckets if bucket >= tokens)

    def without_waste(self, tokens: int, fixed: int) -> int:
        """`tokens`, or the bucket below, if padding would cost more than another step. `fixed` ones must stay."""
        if self.bucket(tokens) - tokens <= self.tolerated_padding:
            return tokens
        return max((bucket for bucket in self.buckets if fixed < bucket < tokens), default=tokens)


def longest_request(config: InferenceConfig, architecture: Architecture) -> int:
    positions = architecture.max_positions
    if (length := config.max_model_len or positions) > positions:
        raise ConfigError(f"is {length}, and the model has only {positions} positions.", "inference.max_model_len")
    return length


def _pages_that_fit(config: InferenceConfig, models: Sequence[CausalLM], int8: bool) -> int:
    layout = models[0].runtime.layout
    weights = sum(weight_bytes(model, layout) for model in models)
    share = config.hbm_utilization or (0.25 if layout.platform == "cpu" else 0.8)
    room = share * (device_memory(layout.mesh.devices.flat[0]) - weights)
    page = sum(PoolFormat(model, int8).bytes_per_token for model in models) * config.page_size
    if room < page:
        raise ConfigError(
            f"of {share} leaves no room for keys and values beside {weights / 1e9:.1f} GB of weights on each device. "
            "Raise it, quantize, or use more devices.",
            "inference.hbm_utilization",
        )
    return int(room // page)
