"""How attention scores a key, and which keys a query sees."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

NO_WINDOW = 2**30
# Finite, so that a query with nothing to see gives numbers and not NaN.
MASKED = -1e30
# For each query, the first key that it sees and the one after the last.
Spans = tuple[Int[Array, "batch queries"], Int[Array, "batch queries"]]


@dataclass(frozen=True)
class Scoring:
    scale: float
    causal: bool = True
    soft_cap: float | None = None

    def __call__(self, products: Array) -> Array:
        scores = products * self.scale
        return scores if self.soft_cap is None else self.soft_cap * jnp.tanh(scores / self.soft_cap)

    def spans(self, segment_ids: Int[Array, "batch seq"], window: Int[Array, ""]) -> Spans:
        """A token sees its own segment, as far as `window` reaches. Padding sees itself alone, which costs least."""
        length = segment_ids.shape[1]
        places = jnp.arange(length)
        starts_run = (segment_ids != jnp.roll(segment_ids, 1, axis=1)) | (segment_ids == 0)
        first = jax.lax.cummax(jnp.where(starts_run, places, 0), axis=1)
        ends_run = jnp.roll(starts_run, -1, axis=1) | self.causal
        end = jax.lax.cummin(jnp.where(ends_run, places + 1, length), axis=1, reverse=True)
        return jnp.maximum(first, places + 1 - window), jnp.minimum(end, places + window)
