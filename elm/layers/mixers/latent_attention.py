"""Multi-head latent attention (Liu et al., 2024). All heads' keys and values are expanded from one small latent."""

from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from elm.layers.cost import Cost
from elm.layers.inputs import LayerContext
from elm.layers.linear import Linear
from elm.layers.mixers import MultiHeadSpec
from elm.layers.mixers.attention import attention_dropout
from elm.layers.norm import NormSpec
from elm.layers.state import PAGED, LatentState
from elm.ops.attention.kv_cache import KVCache
from elm.ops.attention.paged import attend_paged
from elm.ops.attention.sequences import attend
from elm.ops.attention.spec import Scoring, mean_keys
from elm.ops.common import Hidden, StepHeads, contract
from elm.ops.rope import QueryScale, rotate, rotate_pairs
from elm.ops.runtime import Runtime


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec(MultiHeadSpec):
    name = "attention"

    q_rank: int | None
    """The rank of the queries' latent, or None if they have none."""
    kv_rank: int
    nope_size: int
    """The part of each query and key that is not rotated."""
    rope_size: int
    value_size: int
    scale: float
    norm: NormSpec
    interleaved: bool
    """Whether the rope pairs neighbouring features, and not the two halves."""
    bias: bool = False
    query_scale: QueryScale | None = None

    @property
    def state(self) -> LatentState:
        return LatentState(PAGED, self.kv_rank + self.rope_size)

    def cost(self, length: float) -> Cost:
        queries, values = self.heads * (self.nope_size + self.rope_size), self.heads * self.value_size
        expanded = self.heads * self.nope_size + values
        weights = self.hidden_size * queries if self.q_rank is None else self.q_rank * (self.hidden_size + queries)
        weights += self.hidden_size * (self.state.size + values) + self.kv_rank * expanded
        flops = 2 * weights + 2 * (queries + values) * mean_keys(length, None, self.causal)
        kept = 2 * queries + expanded
        return Cost(flops=flops, kept=kept, working=8 * queries, scores=self.heads * length, gathered=2 * queries)

    def build(self, runtime: Runtime, init_std: float) -> "LatentAttention":
        return LatentAttention(self, runtime, init_std)


class LatentAttention(nnx.Module):
    def __init__(self, spec: LatentAttentionSpec, runtime: Runtime, init_std: float) -> None:
        hidden, queries = spec.hidden_size, spec.heads * (spec.nope_size + spec.rope_size)
        linear = partial(Linear, runtime=runtime, std=init_std)
        self.spec, self.runtime = spec, runtime
        if spec.q_rank is None:
            self.q_proj = linear(hidden, queries, ("heads", "embed"))
        else:
            self.q_a_proj = linear(hidden, spec.q_rank, (None, "embed"), bias=spec.bias)
            self.q_a_layernorm = spec.norm.build(spec.q_rank, runtime)
            self.q_b_proj = linear(spec.q_rank, queries, ("heads", "embed"))
        self.kv_a_proj_with_mqa = linear(hidden, spec.state.size, (None, "embed"), bias=spec.bias)
        self.kv_a_layernorm = spec.norm.build(spec.kv_rank, runtime)
        self.kv_b_proj = linear(spec.kv_rank, spec.heads * (spec.nope_size + spec.value_size), ("heads", "embed"))
        self.o_proj = linear(spec.heads * spec.value_size, hidden, ("embed", "heads"), bias=spec.bias)

    def __call__(self, x: Hidden, context: LayerContext, state: KVCache | None) -> tuple[Hidden, KVCache | None]:
        spec, scoring = self.spec, Scoring(self.spec.scale, self.spec.causal)
        q = self.q_proj(x) if spec.q_rank is None else self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x)))
        q = self._heads(q)
        if spec.query_scale is not None:
            q = spec.query_scale(q, context.shared.inputs.positions)
        q_nope, q_rope = jnp.split(q, [spec.nope_size], axis=-1)
        latent, k_rope = jnp.split(self.kv_a_proj_with_mqa(x), [spec.kv_rank], axis=-1)
        latent = self.kv_a_layernorm(latent).astype(q.dtype)
        q_rope, k_rope = self._rotated(q_rope, context), self._rotated(k_rope[:, :, None], context)
        if state is None:
            k_nope, v = jnp.split(self._heads(self.kv_b_proj(latent)), [spec.nope_size], axis=-1)
            k = jnp.concatenate([k_nope, jnp.broadcast_to(k_rope, q_rope.shape)], axis=-1)
            q = jnp.concatenate([q_nope, q_rope], axis=-1)
            dropout = attention_dropout(q, k, context, self.runtime)
            output = attend(q, k, v, context.shared.inputs.segment_ids, scoring, self.runtime, dropout=dropout)
        else:
            # Weight absorption: kv_b_proj is folded into the queries and the output, so heads attend to the latents.
            expansion = self.kv_b_proj.merged().astype(self.runtime.dtype).reshape(spec.heads, -1, spec.kv_rank)
            to_keys, to_values = jnp.split(expansion, [spec.nope_size], axis=1)
            q = jnp.concatenate([self._product("htn,hnr->thr", q_nope[0], to_keys), q_rope[0]], axis=-1)
            rows = jnp.concatenate([latent[0, :, None], k_rope[0]], axis=-1)
            output, state = attend_paged(
                q, (rows,), state, context.pool_layers[spec.state.key], scoring, self.runtime, kv_heads=1
            )
            output = self._product("htr,hvr->thv", output[..., : spec.kv_rank], to_values)
        return self.o_proj(output.reshape(*x.shape[:2], -1)), state

    def _product(self, equation: str, x: StepHeads, weight: Array) -> Array:
        # Heads go first: before jax 0.12, a CPU cannot multiply bf16 with the batch axis in the middle.
        return contract(equation, x.swapaxes(0, 1).astype(weight.dtype), weight, self.runtime.precision)

    def _heads(self, x: Array) -> Float[Array, "batch seq heads dim"]:
        return self.runtime.layout.constrain(
            x.reshape(*x.shape[:2], self.spec.heads, -1), "batch", "seq", "heads", None
        )

    def _rotated(self, x: Float[Array, "batch seq heads dim"], context: LayerContext) -> Array:
        if context.rotation is None:
            return x
        return (rotate_pairs if self.spec.interleaved else rotate)(x, context.rotation)
