"""A model of how long a step takes. It never reads a clock, so every run and every host drafts the same tokens."""

import math
import os
from dataclasses import dataclass
from typing import Self

import jax

from elm.layers.weights import named_weights
from elm.models.base import Model
from elm.parallel.hardware import cpu_features
from elm.parallel.hosts import least_of_hosts

# How many tokens the cores multiply by a weight in the time that memory delivers one byte, with AVX-512.
_INTEGER_TOKENS_PER_BYTE, _FLOAT_TOKENS_PER_BYTE = 14, 4
# Unpacking four bits into floats takes longer than reading them, and is also done once for all tokens.
_LEAST_KNEE = 3
# An H100 has about 150, but attention and sampling grow with the tokens too.
_ACCELERATOR_TOKENS_PER_BYTE = 32
# The usual share of a token's weights that are its experts'.
_EXPERT_SHARE = 2 / 3


@dataclass(frozen=True)
class StepCost:
    """The unit of time is a step of one token."""

    knee: float = 8
    """The number of tokens whose arithmetic takes as long as reading the weights."""
    dispatch: float = 0
    """The host's time between dispatches."""
    active_experts: float = 1
    """The share of a layer's experts that one token uses."""

    @classmethod
    def of(cls, model: Model, default_steps: int) -> Self:
        runtime, router = model.runtime, model.description.spec.router
        weights = [weight.get_value() for _, weight in named_weights(model)]
        size = sum(math.prod(part.shape) * part.dtype.itemsize for part in jax.tree.leaves(weights))
        bytes_per_weight = size / sum(math.prod(weight.shape) for weight in weights)
        rate = _ACCELERATOR_TOKENS_PER_BYTE
        if runtime.layout.platform == "cpu":
            is_wide = "avx512bw" in cpu_features() and os.environ.get("ELM_KERNELS") not in ("avx2", "portable", "none")
            in_integers = runtime.int8_activations and bytes_per_weight < 2
            rate = _INTEGER_TOKENS_PER_BYTE if in_integers else _FLOAT_TOKENS_PER_BYTE
            rate = least_of_hosts(rate if is_wide else rate // 2)
        knee = max(rate * bytes_per_weight, _LEAST_KNEE)
        # The quicker a step is, the more of them share a dispatch by default.
        return cls(knee, default_steps / 64, router.top_k / router.num_experts if router else 1)

    def __call__(self, tokens: int) -> float:
        """A step takes the longer of reading and multiplying, and a little more where they are close."""
        experts_read = (1 - (1 - self.active_experts) ** tokens) / self.active_experts
        reading = 1 + _EXPERT_SHARE * (experts_read - 1)
        return float((reading**3 + (tokens / self.knee) ** 3) ** (1 / 3))
