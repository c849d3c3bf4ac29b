"""Self-attention and cross-attention, with grouped KV heads."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from elm.errors import CheckpointError
from elm.layers.cost import Cost
from elm.layers.dropout import Dropout
from elm.layers.inputs import LayerContext
from elm.layers.linear import Linear, project
from elm.layers.mixers import MultiHeadSpec
from elm.layers.norm import Norm, NormSpec, optional_norm, unit_rms
from elm.layers.state import CROSS, PAGED, KVState, StateKind
from elm.layers.weights import declare
from elm.ops.attention.kv_cache import KVCache
from elm.ops.attention.paged import attend_paged, image_ends
from elm.ops.attention.sequences import attend
from elm.ops.attention.spec import NO_WINDOW, Scoring, mean_keys
from elm.ops.common import Hidden
from elm.ops.rope import QueryScale, rotate, rotate_pairs
from elm.ops.runtime import Runtime


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(MultiHeadSpec):
    name = "attention"

    kv_heads: int
    head_size: int
    window: int | None = None
    chunked: bool = False
    """The window does not slide: a token sees back to the last position that is a multiple of `window`."""
    interleaved: bool = False
    """Whether the rope pairs neighbouring features, and not the two halves."""
    rope_by_axis: bool = False
    """Each of the two position axes rotates its own half of the head."""
    sees_whole_images: bool = False
    """An image's tokens see its later ones too."""
    query_scale: QueryScale | None = None
    scale: float | None = None
    """The factor on the scores. None means 1/√head_size."""
    soft_cap: float | None = None
    """The soft cap on the scores. 0 turns it off, as in FlashAttention."""
    sinks: bool = False
    """A learned score for each head, which takes part in the softmax and has no value."""

    qkv: Literal["apart", "fused", "fused_by_head", "keys_as_values"] = "apart"
    qkv_bias: bool = False
    key_bias: bool = True
    """Whether `qkv_bias` is for the keys too, where they have their own projection."""
    output_bias: bool = False
    output_gate: Literal["beside_queries", "apart"] | None = None
    """A sigmoid gate on the output. It is the second half of each query head, or has its own projection."""
    qk_norm: NormSpec | None = None
    qk_norm_over: Literal["each_head", "all_heads"] = "each_head"
    qk_norm_after_rope: bool = False
    value_norm_eps: float | None = None
    """The epsilon of a weightless RMSNorm on the values, if there is one."""

    def __post_init__(self) -> None:
        if self.kv_heads < 1 or self.heads % self.kv_heads:
            raise CheckpointError(f"its {self.kv_heads} KV heads do not divide its {self.heads} heads.")
        if self.rope is not None and self.rope.size > self.head_size:
            raise CheckpointError(f"its rope rotates {self.rope.size} features, but a head has {self.head_size}.")

    @property
    def scoring(self) -> Scoring:
        scale = self.head_size**-0.5 if self.scale is None else self.scale
        return Scoring(scale, self.causal, self.soft_cap or None, self.window or NO_WINDOW, self.chunked)

    @property
    def state(self) -> KVState:
        kind = StateKind("windowed", self.window) if self.window else PAGED
        return KVState(kind, self.heads, self.kv_heads, self.head_size)

    def cost(self, length: float) -> Cost:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        projected_keys = 0 if self.reuses_state else keys if self.qkv == "keys_as_values" else 2 * keys
        width = (2 + bool(self.output_gate)) * queries + projected_keys
        flops = 2 * self.hidden_size * width + 4 * queries * mean_keys(length, self.window, self.causal)
        return Cost(flops=flops, kept=width, working=2 * width, scores=self.heads * length, gathered=2 * keys)

    def build(self, runtime: Runtime, init_std: float) -> "Attention":
        return Attention(self, runtime, init_std)


class Attention(nnx.Module):
    def __init__(self, spec: AttentionSpec, runtime: Runtime, init_std: float) -> None:
        queries, keys = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
        linear = partial(Linear, runtime=runtime, std=init_std)
        to_heads = partial(linear, spec.hidden_size, axes=("heads", "embed"), bias=spec.qkv_bias)
        each_head = spec.qk_norm_over == "each_head"
        self.spec, self.runtime = spec, runtime
        if spec.qkv in ("fused", "fused_by_head"):
            self.qkv_proj = to_heads(queries + 2 * keys)
        else:
            self.q_proj = to_heads(2 * queries if spec.output_gate == "beside_queries" else queries)
            key_bias = spec.qkv_bias and spec.key_bias
            self.k_proj: Any = nnx.data(None if spec.reuses_state else to_heads(keys, bias=key_bias))
            self.v_proj: Any = nnx.data(None if spec.reuses_state or spec.qkv == "keys_as_values" else to_heads(keys))
        if spec.output_gate == "apart":
            self.gate_proj = to_heads(queries, bias=False)
        self.q_norm = optional_norm(spec.qk_norm, spec.head_size if each_head else queries, runtime)
        key_norm = None if spec.reuses_state else spec.qk_norm
        self.k_norm = optional_norm(key_norm, spec.head_size if each_head else keys, runtime)
        self.sinks = nnx.data(declare((spec.heads,), runtime.param_dtype, (None,), init_std) if spec.sinks else None)
        self.o_proj = linear(queries, spec.hidden_size, ("embed", "heads"), bias=spec.output_bias)

    def __call__(self, x: Hidden, context: LayerContext, state: Any) -> tuple[Hidden, Any]:
        """Without a cache, `state` holds the keys and values that later layers reuse, if any do."""
        spec = self.spec
        q, *new = self._project(x)
        if spec.output_gate == "beside_queries":
            q, gate = jnp.split(q.reshape(*x.shape[:2], spec.heads, -1), 2, axis=-1)
        elif spec.output_gate == "apart":
            gate = self.heads(self.gate_proj(x))
        q, inputs = self._positioned(self.heads(q), self.q_norm, context), context.shared.inputs
        if spec.query_scale is not None:
            q = spec.query_scale(q, inputs.positions)
        if new:
            k, v = self.heads(new[0]), self.heads(new[-1])
            if spec.value_norm_eps is not None:
                v = unit_rms(v, spec.value_norm_eps).astype(v.dtype)
            new = [self._positioned(k, self.k_norm, context), v]

        options: dict[str, Any] = {
            "sinks": None if self.sinks is None else self.sinks.get_value(),
            "bias": context.shared.bias,
        }
        if spec.sees_whole_images and inputs.media_index is not None:
            ends = image_ends(inputs.media_index >= 0, inputs.segment_ids)
            options["ends"] = ends[0] if isinstance(state, KVCache) else ends
        if isinstance(state, KVCache):
            rows, layer = tuple(part[0] for part in new), context.pool_layers[spec.state.key]
            output, state = attend_paged(
                q[0], rows, state, layer, spec.scoring, self.runtime, kv_heads=spec.kv_heads, **options
            )
        else:
            k, v = new or state
            segment_ids, scoring = spec.scoring.with_chunks_as_segments(inputs.segment_ids, inputs.positions)
            most = None if inputs.segments is None or spec.chunked else inputs.segments.most
            options["dropout"] = attention_dropout(q, k, context, self.runtime)
            output = attend(q, k, v, segment_ids, scoring, self.runtime, most_segments=most, **options)
            state = None if state is None else (k, v)
        if spec.output_gate:
            output = output * jax.nn.sigmoid(gate.astype(jnp.float32))
        return self.o_proj(output.reshape(*x.shape[:2], -1)), state

    def heads(self, x: Array) -> Float[Array, "batch seq heads dim"]:
        x = x.reshape(*x.shape[:2], -1, self.spec.head_size)
        return self.runtime.layout.constrain(x, "batch", "seq", "heads", None)

    def _project(self, x: Array) -> list[Array]:
        """Return the queries, then the keys and values that the layer projects itself."""
        spec = self.spec
        if spec.qkv == "fused":
            ends = [heads * spec.head_size for heads in (spec.heads, spec.heads + spec.kv_heads)]
            return jnp.split(self.qkv_proj(x), ends, axis=-1)
        if spec.qkv == "fused_by_head":
            return jnp.split(self.qkv_proj(x).reshape(*x.shape[:2], -1, 3 * spec.head_size), 3, axis=-1)
        return project(x, [linear for linear in (self.q_proj, self.k_proj, self.v_proj) if linear is not None])

    def _positioned(self, x: Float[Array, "batch seq heads dim"], norm: Norm | None, context: LayerContext) -> Array:
        spec = self.spec
        if not spec.qk_norm_after_rope:
            x = self._normed(x, norm)
        if spec.rope_by_axis:
            x = x.reshape(*x.shape[:-1], 2, 2, -1).swapaxes(-3, -2).reshape(x.shape)
        if context.rotation is not None:
            x = (rotate_pairs if spec.interleaved else rotate)(x, context.rotation)
        return self._normed(x, norm) if spec.qk_norm_after_rope else x

    def _normed(self, x: Float[Array, "batch seq heads dim"], norm: Norm | None) -> Array:
        if norm is None:
            return x
        over = x if self.spec.qk_norm_over == "each_head" else x.reshape(*x.shape[:2], -1)
        return norm(over).reshape(x.shape).astype(x.dtype)


def attention_dropout(
    q: Array, k: Array, context: LayerContext, runtime: Runtime, *, cross: bool = False
) -> Array | None:
    dropout = Dropout(runtime, context.shared.inputs, context.layer)
    return dropout.scales("attention", (q.shape[2], q.shape[1], k.shape[1]), cross=cross)


@dataclass(frozen=True, kw_only=True)
class CrossAttentionSpec(AttentionSpec):
    name = "cross_attention"

    causal: bool = False

    @property
    def state(self) -> KVState:
        return replace(super().state, kind=CROSS)

    def build(self, runtime: Runtime, init_std: float) -> "CrossAttention":
        return CrossAttention(self, runtime, init_std)


class CrossAttention(Attention):
    def __call__(self, x: Hidden, context: LayerContext, state: KVCache | None) -> tuple[Hidden, KVCache | None]:
        """A KV cache already holds the encoder's keys and values."""
        q, scoring, shared = self.heads(self.q_proj(x)), self.spec.scoring, context.shared
        if state is not None:
            output, state = attend_paged(
                q[0],
                (),
                state,
                context.pool_layers[self.spec.state.key],
                scoring,
                self.runtime,
                kv_heads=self.spec.kv_heads,
            )
        else:
            assert shared.encoded is not None
            k, v = self.keys_values(shared.encoded)
            segment_ids, source_ids = shared.inputs.segment_ids, shared.encoded_segment_ids
            dropout = attention_dropout(q, k, context, self.runtime, cross=True)
            output = attend(q, k, v, segment_ids, scoring, self.runtime, key_segment_ids=source_ids, dropout=dropout)
        return self.o_proj(output.reshape(*x.shape[:2], -1)), state

    def keys_values(self, encoded: Float[Array, "batch source embed"]) -> list[Float[Array, "batch source heads dim"]]:
        return [self.heads(part) for part in project(encoded, [self.k_proj, self.v_proj])]
