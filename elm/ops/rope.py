"""Rotary position embeddings."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from elm.errors import CheckpointError

Rotation = tuple[Float[Array, "batch seq half"], Float[Array, "batch seq half"]]


@dataclass(frozen=True)
class Rope:
    """Plain rotary embeddings over `size` features of each head. Each kind of scaling is a subclass."""

    size: int
    theta: float
    axes: tuple[int, ...] = field(default=(), kw_only=True)
    """Where positions have several axes, such as time, height and width: the axis that turns each frequency."""

    def __post_init__(self) -> None:
        with np.errstate(all="ignore"):
            if not np.isfinite(self.frequencies()).all():
                raise CheckpointError("its rope_theta and the factor of its rope scaling must be above 0.")

    def frequencies(self) -> np.ndarray:
        return self.theta ** -(np.arange(0, self.size, 2) / self.size)

    def era(self, length: int) -> int:
        """A key for the frequencies at this sequence length. It is constant unless they depend on the length."""
        return 0

    def reach(self) -> int:
        """The length that the scaling extends the model to, where the config's own limit may not say so."""
        return 0

    def rotation(self, positions: Int[Array, "batch seq *axes"], lengths: Any = None) -> Rotation:
        """`lengths` are those of each token's sequence. Only the kinds that have eras need them."""
        return self._rotation(positions, self.frequencies())

    def _rotation(self, positions: Array, frequencies: Any, amplitude: float = 1) -> Rotation:
        by_frequency = positions[..., None] if positions.ndim == 2 else positions[..., np.array(self.axes)]
        angles = by_frequency.astype(jnp.float32) * frequencies.astype(np.float32)
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        return (cos, sin) if amplitude == 1 else (cos * amplitude, sin * amplitude)


@dataclass(frozen=True)
class AxialRope(Rope):
    """For patches. Rows turn one half of the frequencies, and columns the other."""

    alternating: bool
    """Whether they take a whole head's frequencies in turn, and do not each have those of half a head."""

    @classmethod
    def over(cls, size: int, theta: float, *, axes: tuple[int, int] = (0, 1), alternating: bool = False) -> "AxialRope":
        return cls(size, theta, alternating, axes=tuple(axis for axis in axes for _ in range(size // 4)))

    def frequencies(self) -> np.ndarray:
        whole = super().frequencies()
        return np.concatenate([whole[::2], whole[int(self.alternating) :: 2]])


@dataclass(frozen=True)
class ProportionalRope(Rope):
    """Has the frequencies of a whole head, and stops all but the fastest `proportion` of them."""

    proportion: float
    factor: float

    def frequencies(self) -> np.ndarray:
        turning = np.arange(self.size // 2) < self.proportion * self.size // 2
        return super().frequencies() * turning / self.factor


@dataclass(frozen=True)
class LinearRope(Rope):
    factor: float

    def frequencies(self) -> np.ndarray:
        return super().frequencies() / self.factor


@dataclass(frozen=True)
class DynamicRope(Rope):
    """Plain up to the trained length. Beyond it, `theta` grows with the sequence."""

    factor: float
    original_max_position_embeddings: int

    def era(self, length: int) -> int:
        return max(length - self.original_max_position_embeddings, 0)

    def reach(self) -> int:
        return int(self.factor * self.original_max_position_embeddings)

    def rotation(self, positions: Int[Array, "batch seq *axes"], lengths: Any = None) -> Rotation:
        excess = jnp.maximum(lengths[..., None] / self.original_max_position_embeddings - 1, 0)
        slowing = (1 + self.factor * excess) ** (np.arange(0, self.size, 2) / (self.size - 2))
        return self._rotation(positions, self.frequencies() / slowing)


@dataclass(frozen=True)
class YarnRope(Rope):
    """Slows waves that turn under `beta_slow` times in the trained length, and keeps those over `beta_fast`."""

    factor: float
    original_max_position_embeddings: int
    attention_factor: float
    beta_fast: float
    beta_slow: float
    truncate: bool

    def frequencies(self) -> np.ndarray:
        wavelengths = self.original_max_position_embeddings / np.array([self.beta_fast, self.beta_slow])
        first, last = self.size / 2 * np.log(wavelengths / (2 * np.pi)) / np.log(self.theta)
        if self.truncate:
            first, last = np.floor(first), np.ceil(last)
        first, last = max(first, 0), min(last, self.size - 1)
        slowed = np.clip((np.arange(self.size // 2) - first) / (last - first or 1e-3), 0, 1)
        return super().frequencies() * (1 - slowed + slowed / self.factor)

    def reach(self) -> int:
        return int(self.factor * self.original_max_position_embeddings)

    def rotation(self, positions: Int[Array, "batch seq *axes"], lengths: Any = None) -> Rotation:
        return self._rotation(positions, self.frequencies(), self.attention_factor)


@dataclass(frozen=True)
class LongRope(Rope):
    """Slows each wave by a factor of its own, from one list up to the trained length and from another beyond it."""

    short_factor: tuple[float, ...]
    long_factor: tuple[float, ...]
    original_max_position_embeddings: int
    attention_factor: float

    def era(self, length: int) -> int:
        return int(length > self.original_max_position_embeddings)

    def rotation(self, positions: Int[Array, "batch seq *axes"], lengths: Any = None) -> Rotation:
        short, long = (self.frequencies() / np.array(factors) for factors in (self.short_factor, self.long_factor))
        is_long = lengths[..., None] > self.original_max_position_embeddings
        return self._rotation(positions, jnp.where(is_long, long, short), self.attention_factor)


@dataclass(frozen=True)
class Llama3Rope(Rope):
    """Slows the long waves by `factor`, keeps the short ones, and blends those between."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int

    def frequencies(self) -> np.ndarray:
        plain = super().frequencies()
        turns = self.original_max_position_embeddings * plain / (2 * np.pi)
        kept = np.interp(turns, (self.low_freq_factor, self.high_freq_factor), (0, 1))
        return plain * (kept + (1 - kept) / self.factor)


@dataclass(frozen=True)
class QueryScale:
    """Sharpens attention at far positions: queries grow with the logarithm of the count of `period`s before them."""

    beta: float
    period: int
    offset: int = 0

    def __call__(self, q: Float[Array, "batch seq heads dim"], positions: Int[Array, "batch seq"]) -> Array:
        factor = 1 + self.beta * jnp.log1p((positions + self.offset) // self.period)
        return (q * factor[:, :, None, None]).astype(q.dtype)


def rotate_pairs(x: Float[Array, "batch seq heads dim"], rotation: Rotation) -> Float[Array, "batch seq heads dim"]:
    """Turn neighbouring features together. They come back as two halves, which changes no product of two results."""
    turned, rest = jnp.split(x, [2 * rotation[0].shape[-1]], axis=-1)
    return rotate(jnp.concatenate([turned[..., ::2], turned[..., 1::2], rest], axis=-1), rotation)


@jax.custom_vjp
@jax.named_scope("rope")
def rotate(x: Float[Array, "batch seq heads dim"], rotation: Rotation) -> Float[Array, "batch seq heads dim"]:
    cos, sin = (table[:, :, None, :] for table in rotation)
    half = cos.shape[-1]
    first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1).astype(x.dtype)


# The gradient is the opposite rotation. Autodiff would pad and add the halves, which is several times slower.
rotate.defvjp(
    lambda x, rotation: (rotate.fun(x, rotation), rotation),
    lambda rotation, cotangent: (rotate.fun(cotangent, (rotation[0], -rotation[1])), None),
)
