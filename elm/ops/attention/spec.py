"""What an attention call computes, as far as that is known before it is compiled."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from elm.ops.common import Ids

NO_WINDOW = 2**30
# This is finite, so that a query with nothing to see does not give NaN.
MASKED = -1e30
# Flash attention's backward pass computes the scores again, and so has five products to the forward pass's two.
BACKWARD_FLOPS_RATIO = 2.5
# For each query, the first key that it sees and the one after the last.
Spans = tuple[Int[Array, "batch queries"], Int[Array, "batch queries"]]
# The output, and the log-sum-exp of each query's scores where the back end gives it.
Attended = tuple[Float[Array, "... heads dim"], Float[Array, "... heads"] | None]


@dataclass(frozen=True)
class Scoring:
    """How a query scores a key, and which keys it sees."""

    scale: float
    causal: bool = True
    soft_cap: float | None = None
    window: int = NO_WINDOW
    chunked: bool = False
    """The window begins at the last multiple of its size. Only calls over pages take this."""

    def __call__(self, products: Array) -> Array:
        scores = products * self.scale
        return scores if self.soft_cap is None else self.soft_cap * jnp.tanh(scores / self.soft_cap)

    def first_key(self, positions: Array) -> Array:
        return positions // self.window * self.window if self.chunked else (positions + 1 - self.window).clip(0)

    def with_chunks_as_segments(self, segment_ids: Array, positions: Array) -> tuple[Array, "Scoring"]:
        """Turn chunks into segments for a call over rows, so that every back end can compute chunked attention."""
        if not self.chunked:
            return segment_ids, self
        begins = (segment_ids != jnp.roll(segment_ids, 1, axis=1)) | (positions % self.window == 0)
        numbers = (begins & (segment_ids != 0)).at[:, 0].set(segment_ids[:, 0] != 0).cumsum(1)
        return jnp.where(segment_ids != 0, numbers, 0), replace(self, window=NO_WINDOW, chunked=False)

    def spans(self, segment_ids: Ids) -> Spans:
        """A token sees its own segment, as far as the window reaches. Padding sees itself alone, which costs least."""
        length = segment_ids.shape[1]
        places = jnp.arange(length)
        starts_run = (segment_ids != jnp.roll(segment_ids, 1, axis=1)) | (segment_ids == 0)
        first = jax.lax.cummax(jnp.where(starts_run, places, 0), axis=1)
        ends_run = jnp.roll(starts_run, -1, axis=1) | self.causal
        end = jax.lax.cummin(jnp.where(ends_run, places + 1, length), axis=1, reverse=True)
        return jnp.maximum(first, places + 1 - self.window), jnp.minimum(end, places + self.window)


class Mask(NamedTuple):
    """The same mask in two forms, since back ends differ in which they take, and a bias for the scores."""

    spans: Spans
    segment_ids: Int[Array, "batch queries"]
    bias: Float[Array, "batch heads queries keys"] | None = None
    dropout: Float[Array, "batch heads queries keys"] | None = None
    """This multiplies the softmax's weights. Only plain attention takes it."""


@dataclass(frozen=True, kw_only=True)
class CallSpec:
    """One device's share of a call. Each back end says whether it supports it."""

    platform: str
    dtype: np.dtype
    precision: str
    heads: int
    kv_heads: int
    head_size: int
    scoring: Scoring
    biased: bool = False
    needs_lse: bool = False

    flash: bool = True
    """False where `loader.attention` asks for the whole score matrix."""
    value_size: int | None = None
    """By default `head_size`, which is the most that it may be."""
    rows: int = 1
    queries: int = 1
    """The number of queries in each row, or over pages in the whole step."""
    keys: int = 1
    """The number of keys in each row. It differs from `queries` under `sp` and in cross-attention."""
    same_tokens: bool = True
    """Whether a row's queries and keys are the same tokens."""
    most_segments: int | None = None
    """A bound on a row's runs of equal segment ids. With 1, a row is one sequence with any padding at its right."""

    page_size: int | None = None
    """This is set if the keys are in a paged KV cache."""
    kv_format: str | None = None
    """This is `int8` or `fp8` if the pool is quantized."""
    latent: bool = False
    """Each token has one row in the pool, which is both its key and its value."""
    pool_pages: tuple[int, ...] = (1, 1)
    """The pool's layers, and the pages in each."""
    table_shape: tuple[int, ...] = (1, 1)
    """The sequences of a step, and the pages that each may have."""

    @property
    def paged(self) -> bool:
        return self.page_size is not None

    @property
    def pool_shape(self) -> tuple[int, ...]:
        assert self.page_size is not None
        return *self.pool_pages, self.page_size, 1 if self.latent else 2 * self.kv_heads, self.head_size

    def mean_keys(self) -> float:
        """Return how many keys a query sees on average, if each row is one sequence."""
        return mean_keys(self.keys, self.scoring.window, self.scoring.causal)

    def scores(self) -> float:
        """Return the number of query-key pairs that are not masked."""
        return self.rows * self.heads * self.queries * self.mean_keys()

    def forward_flops(self) -> float:
        return 4 * self.head_size * self.scores()


def pad_tokens(x: Array, multiple: int, mode: str = "constant") -> Array:
    return jnp.pad(x, [(0, 0), (0, -x.shape[1] % multiple)] + [(0, 0)] * (x.ndim - 2), mode)


def mean_keys(length: float, window: int | None, causal: bool) -> float:
    """Return how many keys a query sees on average, in a sequence of `length`."""
    reach = min(window or length, length)
    behind = reach - reach * (reach - 1) / (2 * length)
    return behind if causal else 2 * behind - 1


def with_sinks(attended: Attended, sinks: Float[Array, "heads"] | None) -> Array:
    """A sink is one more score in each softmax, with no value. It only scales the output down."""
    output, lse = attended
    if sinks is None:
        return output
    assert lse is not None
    return (output * jax.nn.sigmoid(lse - sinks.astype(jnp.float32))[..., None]).astype(output.dtype)
