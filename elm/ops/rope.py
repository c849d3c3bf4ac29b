"""Rotary position embeddings."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from elm.errors import CheckpointError
from elm.ops.common import Ids

Rotation = tuple[Float[Array, "batch seq half"], Float[Array, "batch seq half"]]


@dataclass(frozen=True)
class Rope:
    """Rotary embeddings over the first `size` features of each head, with the base `theta`, such as `Rope(128, 1e6)`.

    This class applies no scaling. Each kind of scaling is a subclass.
    """

    size: int
    theta: float
    axes: tuple[int, ...] = field(default=(), kw_only=True)
    """The position axis that each frequency reads, if there are several, such as time, height and width."""

    def __post_init__(self) -> None:
        with np.errstate(all="ignore"):
            if not np.isfinite(self.frequencies()).all():
                raise CheckpointError("its rope_theta and the factor of its rope scaling must be above 0.")

    def frequencies(self) -> np.ndarray:
        return self.theta ** -(np.arange(0, self.size, 2) / self.size)

    def length_range(self, length: int) -> int:
        """Return a number that changes with the sequence length only when the frequencies do."""
        return 0

    def reach(self) -> int:
        """Return the length to which the scaling extends the model, which the config's limit may not show."""
        return 0

    def rotation(self, positions: Int[Array, "batch seq *axes"], lengths: Array | None = None) -> Rotation:
        """`lengths` are those of each token's sequence. Only dynamic and long rope need them."""
        return self._rotation(positions, self.frequencies())

    def _rotation(self, positions: Array, frequencies: Array | np.ndarray, amplitude: float = 1) -> Rotation:
        by_frequency = positions[..., None] if positions.ndim == 2 else positions[..., np.array(self.axes)]
        angles = by_frequency.astype(jnp.float32) * frequencies.astype(np.float32)
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        return (cos, sin) if amplitude == 1 else (cos * amplitude, sin * amplitude)


@dataclass(frozen=True)
class AxialRope(Rope):
    """2D rope for patches: half of the frequencies read the row, and half the column."""

    alternating: bool
    """Whether the two axes take a head's even and odd frequencies. Otherwise both take the even ones."""

    @classmethod
    def over(cls, size: int, theta: float, *, axes: tuple[int, int] = (0, 1), alternating: bool = False) -> "AxialRope":
        return cls(size, theta, alternating, axes=tuple(axis for axis in axes for _ in range(size // 4)))

    def frequencies(self) -> np.ndarray:
        whole = super().frequencies()
        return np.concatenate([whole[::2], whole[int(self.alternating) :: 2]])


@dataclass(frozen=True)
class ProportionalRope(Rope):
    """Keeps the highest `proportion` of a whole head's frequencies, and sets the others to 0."""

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

    def length_range(self, length: int) -> int:
        return max(length - self.original_max_position_embeddings, 0)

    def reach(self) -> int:
        return int(self.factor * self.original_max_position_embeddings)

    def rotation(self, positions: Int[Array, "batch seq *axes"], lengths: Array | None = None) -> Rotation:
        assert lengths is not None
        excess = jnp.maximum(lengths[..., None] / self.original_max_position_embeddings - 1, 0)
        slowing = (1 + self.factor * excess) ** (np.arange(0, self.size, 2) / (self.size - 2))
        return self._rotation(positions, self.frequencies() / slowing)


@dataclass(frozen=True)
class YarnRope(Rope):
    """Interpolates frequencies below `beta_slow` rotations per trained length, and keeps those above `beta_fast`."""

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

    def rotation(self, positions: Int[Array, "batch seq *axes"], lengths: Array | None = None) -> Rotation:
        return self._rotation(positions, self.frequencies(), self.attention_factor)


@dataclass(frozen=True)
class LongRope(Rope):
    """Divides each frequency by its `short_factor` up to the trained length, and by its `long_factor` beyond it."""

    short_factor: tuple[float, ...]
    long_factor: tuple[float, ...]
    original_max_position_embeddings: int
    attention_factor: float

    def length_range(self, length: int) -> int:
        return int(length > self.original_max_position_embeddings)

    def rotation(self, positions: Int[Array, "batch seq *axes"], lengths: Array | None = None) -> Rotation:
        short, long = (self.frequencies() / np.array(factors) for factors in (self.short_factor, self.long_factor))
        assert lengths is not None
        is_long = lengths[..., None] > self.original_max_position_embeddings
        return self._rotation(positions, jnp.where(is_long, long, short), self.attention_factor)


@dataclass(frozen=True)
class Llama3Rope(Rope):
    """Divides the low frequencies by `factor`, keeps the high ones, and blends those between."""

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
    """Attention temperature tuning: queries are scaled by 1 + beta * log(1 + (position + offset) // period)."""

    beta: float
    period: int
    offset: int = 0

    def __call__(self, q: Float[Array, "batch seq heads dim"], positions: Ids) -> Array:
        factor = 1 + self.beta * jnp.log1p((positions + self.offset) // self.period)
        return (q * factor[:, :, None, None]).astype(q.dtype)


def rotate_pairs(x: Float[Array, "batch seq heads dim"], rotation: Rotation) -> Float[Array, "batch seq heads dim"]:
    """Interleaved rope. The result is de-interleaved, which changes no dot product of a query and a key."""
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
