"""Self-attention with grouped keys and values."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from elm.layers.architecture import Architecture
from elm.layers.linear import Linear, project
from elm.layers.norm import Norm
from elm.ops.attention import attend
from elm.ops.paged_attention import KVCache, attend_paged
from elm.ops.rope import Rotation, rotate
from elm.ops.runtime import Runtime
from elm.ops.scoring import NO_WINDOW, Scoring


class Biases(NamedTuple):
    """What an encoder-decoder's layers add to their scores, masks included, and the encoder's output."""

    own: Float[Array, "batch heads queries keys"]
    source: Float[Array, "batch 1 queries source"] | None = None
    encoded: Float[Array, "batch source embed"] | None = None


class Context(NamedTuple):
    """What one layer knows about its tokens and its place."""

    layer: Int[Array, ""]
    segment_ids: Int[Array, "batch seq"]
    rotation: Rotation | None
    window: Int[Array, ""]
    biases: Biases | None = None


class Attention(nnx.Module):
    def __init__(self, architecture: Architecture, runtime: Runtime) -> None:
        hidden, size = architecture.hidden_size, architecture.head_size
        queries, keys = architecture.heads * size, architecture.kv_heads * size
        linear = partial(Linear, runtime=runtime, std=architecture.init_std, transposed=architecture.transposed)
        to_heads = partial(linear, hidden, axes=("heads", "embed"), bias=architecture.qkv_bias)
        self.runtime = runtime
        self.head_size, self.qkv, self.qk_norm = size, architecture.qkv, architecture.qk_norm
        self.splits = queries, queries + keys
        scale = size**-0.5 if architecture.attention_scale is None else architecture.attention_scale
        self.scoring = Scoring(scale, architecture.causal, architecture.attention_cap)
        self.windows = tuple(sorted({kind.window or NO_WINDOW for kind in architecture.layers}))
        if self.qkv == "apart":
            self.q_proj, self.k_proj, self.v_proj = to_heads(queries), to_heads(keys), to_heads(keys)
        else:
            self.qkv_proj = to_heads(queries + 2 * keys)
        if self.qk_norm is not None:
            self.q_norm = Norm(size if self.qk_norm == "each_head" else queries, architecture, runtime)
            self.k_norm = Norm(size if self.qk_norm == "each_head" else keys, architecture, runtime)
        self.o_proj = linear(queries, hidden, ("embed", "heads"), bias=architecture.output_bias)

    def __call__(
        self, x: Float[Array, "batch seq embed"], context: Context, cache: KVCache | None
    ) -> tuple[Float[Array, "batch seq embed"], KVCache | None]:
        q, k, v = map(self.heads, self._project(x))
        if self.qk_norm is not None:
            q, k = self._normed(q, self.q_norm), self._normed(k, self.k_norm)
        if context.rotation is not None:
            q, k = rotate(q, context.rotation), rotate(k, context.rotation)
        if cache is None:
            mixed = attend(q, k, v, context.segment_ids, context.window, self.scoring, self.runtime, self.windows)
        else:
            mixed, cache = attend_paged(
                q[0], k[0], v[0], cache, context.layer, context.window, self.scoring, self.runtime
            )
        return self.o_proj(mixed.reshape(*x.shape[:2], -1)), cache

    def heads(self, x: Float[Array, "batch seq features"]) -> Float[Array, "batch seq heads dim"]:
        return self.runtime.layout.constrain(x.reshape(*x.shape[:2], -1, self.head_size), "batch", "seq", "heads", None)

    def _project(self, x: Array) -> list[Array]:
        if self.qkv == "apart":
            return project(x, [self.q_proj, self.k_proj, self.v_proj])
        if self.qkv == "fused":
            return jnp.split(self.qkv_proj(x), self.splits, axis=-1)
        return jnp.split(self.qkv_proj(x).reshape(*x.shape[:2], -1, 3 * self.head_size), 3, axis=-1)

    def _normed(self, x: Float[Array, "batch seq heads dim"], norm: Norm) -> Float[Array, "batch seq heads dim"]:
        normed = norm(x if self.qk_norm == "each_head" else x.reshape(*x.shape[:2], -1))
        return normed.reshape(x.shape).astype(x.dtype)
