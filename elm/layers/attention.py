"""Self-attention with grouped keys and values."""

from functools import partial
from typing import NamedTuple

from flax import nnx
from jaxtyping import Array, Float, Int

from elm.layers.architecture import Architecture
from elm.layers.linear import Linear, project
from elm.ops.attention import attend
from elm.ops.paged_attention import KVCache, attend_paged
from elm.ops.rope import Rotation, rotate
from elm.ops.runtime import Runtime
from elm.ops.scoring import Scoring


class Context(NamedTuple):
    """What one layer knows about its tokens and its place."""

    layer: Int[Array, ""]
    segment_ids: Int[Array, "batch seq"]
    rotation: Rotation | None
    window: Int[Array, ""]


class Attention(nnx.Module):
    def __init__(self, architecture: Architecture, runtime: Runtime) -> None:
        hidden, size = architecture.hidden_size, architecture.head_size
        linear = partial(Linear, runtime=runtime, std=architecture.init_std)
        to_heads = partial(linear, hidden, axes=("heads", "embed"), bias=architecture.qkv_bias)
        self.runtime = runtime
        self.head_size = size
        self.scoring = Scoring(size**-0.5)
        self.q_proj = to_heads(architecture.heads * size)
        self.k_proj = to_heads(architecture.kv_heads * size)
        self.v_proj = to_heads(architecture.kv_heads * size)
        self.o_proj = linear(architecture.heads * size, hidden, ("embed", "heads"), bias=architecture.output_bias)

    def __call__(
        self, x: Float[Array, "batch seq embed"], context: Context, cache: KVCache | None
    ) -> tuple[Float[Array, "batch seq embed"], KVCache | None]:
        q, k, v = map(self._heads, project(x, [self.q_proj, self.k_proj, self.v_proj]))
        if context.rotation is not None:
            q, k = rotate(q, context.rotation), rotate(k, context.rotation)
        if cache is None:
            mixed = attend(q, k, v, context.segment_ids, context.window, self.scoring, self.runtime)
        else:
            mixed, cache = attend_paged(
                q[0], k[0], v[0], cache, context.layer, context.window, self.scoring, self.runtime
            )
        return self.o_proj(mixed.reshape(*x.shape[:2], -1)), cache

    def _heads(self, x: Float[Array, "batch seq features"]) -> Float[Array, "batch seq heads dim"]:
        return self.runtime.layout.constrain(x.reshape(*x.shape[:2], -1, self.head_size), "batch", "seq", "heads", None)
