"""A learned score for each head and distance. Near keys have a bucket each, and far ones share wider buckets."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from elm.layers.weights import declare
from elm.ops.runtime import Runtime


@dataclass(frozen=True, kw_only=True)
class RelativeBiasSpec:
    heads: int
    buckets: int
    max_distance: int
    causal: bool

    def build(self, runtime: Runtime, init_std: float) -> "RelativeBias":
        return RelativeBias(self, runtime, init_std)

    def bucket_table(self) -> np.ndarray:
        """The bucket of a key that is from `max_distance` behind its query to as far ahead."""
        ahead = np.arange(-self.max_distance, self.max_distance + 1)
        count = self.buckets if self.causal else self.buckets // 2
        distance, near = np.abs(ahead), count // 2
        # In fp32, as the checkpoints were trained: some distances lie exactly on a bucket's edge.
        spread = np.log(np.maximum(distance, near).astype(np.float32) / near) / math.log(self.max_distance / near)
        far = np.minimum(near + (spread * (count - near)).astype(int), count - 1)
        return np.where(distance < near, distance, far) + (0 if self.causal else count * (ahead > 0))


class RelativeBias(nnx.Module):
    def __init__(self, spec: RelativeBiasSpec, runtime: Runtime, init_std: float) -> None:
        self.spec = spec
        self.weight = declare((spec.buckets, spec.heads), runtime.param_dtype, (None, None), init_std)

    def matrix(self, length: int) -> Float[Array, "1 heads queries keys"]:
        reach = self.spec.max_distance
        ahead = (jnp.arange(length) - jnp.arange(length)[:, None]).clip(-reach, reach)
        return self._table()[None, :, ahead + reach]

    def by_distance_back(self) -> Float[Array, "heads distances"]:
        return self._table()[:, self.spec.max_distance :: -1]

    def _table(self) -> Array:
        return self.weight.get_value().astype(jnp.float32)[self.spec.bucket_table()].T
