"""An encoder-decoder's attention. Its scores take a bias, so the whole score matrix is built."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from elm.layers.architecture import Architecture, Encoder
from elm.layers.attention import Attention, Context
from elm.layers.linear import project
from elm.layers.weights import declare
from elm.ops.contract import contract
from elm.ops.runtime import Runtime
from elm.ops.scoring import MASKED


class DecoderCache(NamedTuple):
    """Keys and values, stacked in that order, for rows that advance together."""

    own: Float[Array, "layers 2 batch length heads dim"]
    source: Float[Array, "layers 2 batch source heads dim"]
    source_mask: Bool[Array, "batch source"]
    position: Int[Array, ""]


class DistanceBias(nnx.Module):
    """A learned score for each head and distance. Near keys have a bucket each, and far ones share wider buckets."""

    def __init__(self, encoder: Encoder, architecture: Architecture, runtime: Runtime) -> None:
        self.causal, self.buckets, self.max_distance = architecture.causal, encoder.buckets, encoder.max_distance
        shape = encoder.buckets, architecture.heads
        self.weight = declare(shape, runtime.param_dtype, (None, None), architecture.init_std)

    def __call__(self, queries: Int[Array, "queries"], length: int) -> Float[Array, "1 heads queries keys"]:
        ahead = (jnp.arange(length) - queries[:, None]).clip(-self.max_distance, self.max_distance)
        by_distance = self.weight.get_value().astype(jnp.float32)[self._buckets()]
        bias = by_distance.T[None, :, ahead + self.max_distance]
        return jnp.where(ahead > 0, MASKED, bias) if self.causal else bias

    def _buckets(self) -> np.ndarray:
        ahead = np.arange(-self.max_distance, self.max_distance + 1)
        count = self.buckets if self.causal else self.buckets // 2
        distance, near = np.abs(ahead), count // 2
        # In fp32, as the checkpoints were trained: some distances lie exactly on a bucket's edge.
        spread = np.log(np.maximum(distance, near).astype(np.float32) / near) / math.log(self.max_distance / near)
        far = np.minimum(near + (spread * (count - near)).astype(int), count - 1)
        return np.where(distance < near, distance, far) + (0 if self.causal else count * (ahead > 0))


class BiasedAttention(Attention):
    def __call__(self, x: Array, context: Context, cache: Any) -> tuple[Array, Any]:
        assert context.biases is not None
        keys_values = self.keys_values(x)
        if cache is not None:
            place = context.layer, 0, 0, cache.position, 0, 0
            cache = cache._replace(own=jax.lax.dynamic_update_slice(cache.own, keys_values[None], place))
            keys_values = cache.own[context.layer]
        return self._mix(x, keys_values, context.biases.own), cache

    def keys_values(self, x: Float[Array, "batch seq embed"]) -> Float[Array, "2 batch seq heads dim"]:
        return jnp.stack([self.heads(part) for part in project(x, [self.k_proj, self.v_proj])])

    def _mix(self, x: Array, keys_values: Array, bias: Array) -> Array:
        dtype, precision = self.runtime.dtype, self.runtime.precision
        q, (k, v) = self.heads(self.q_proj(x)).astype(dtype), keys_values.astype(dtype)
        weights = jax.nn.softmax(self.scoring(contract("bqhd,bkhd->bhqk", q, k, precision)) + bias)
        return self.o_proj(contract("bhqk,bkhd->bqhd", weights.astype(dtype), v, precision).reshape(*x.shape[:2], -1))


class CrossAttention(BiasedAttention):
    def __call__(self, x: Array, context: Context, cache: Any) -> tuple[Array, Any]:
        biases: Any = context.biases
        keys_values = self.keys_values(biases.encoded) if cache is None else cache.source[context.layer]
        return self._mix(x, keys_values, biases.source), cache
