"""Rotary position embeddings."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

Rotation = tuple[Float[Array, "batch seq half"], Float[Array, "batch seq half"]]


@dataclass(frozen=True)
class Rope:
    """Plain rotary embeddings over `size` features of each head. Each kind of scaling is a subclass."""

    size: int
    theta: float

    def frequencies(self) -> np.ndarray:
        return self.theta ** -(np.arange(0, self.size, 2) / self.size)

    def rotation(self, positions: Int[Array, "batch seq"]) -> Rotation:
        angles = positions[..., None].astype(jnp.float32) * self.frequencies().astype(np.float32)
        return jnp.cos(angles), jnp.sin(angles)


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
        kept = np.clip((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor), 0, 1)
        return plain * (kept + (1 - kept) / self.factor)


@jax.custom_vjp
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
