"""A decoder's attention to the output of an encoder."""

from dataclasses import dataclass, replace

from jaxtyping import Array, Float

from elm.layers.attention import Attention, AttentionSpec, attention_dropout
from elm.layers.inputs import LayerContext
from elm.layers.linear import project
from elm.layers.state import CROSS, KVState
from elm.ops.attention.kv_cache import KVCache
from elm.ops.attention.paged import attend_paged
from elm.ops.attention.sequences import attend
from elm.ops.runtime import Runtime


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
    def __call__(
        self, x: Float[Array, "batch seq embed"], context: LayerContext, state: KVCache | None
    ) -> tuple[Float[Array, "batch seq embed"], KVCache | None]:
        """A cache holds the source's keys and values already."""
        q, scoring, shared = self.heads(self.q_proj(x)), self.spec.scoring, context.shared
        if state is not None:
            output, state = attend_paged(
                q[0], (), state, context.pool_layers[self.spec.state.key], scoring, self.runtime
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
