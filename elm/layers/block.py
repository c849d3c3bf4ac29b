"""One transformer layer."""

from flax import nnx
from jaxtyping import Array, Float

from elm.layers.architecture import Architecture
from elm.layers.attention import Attention, Context
from elm.layers.mlp import Mlp
from elm.layers.norm import Norm
from elm.ops.paged_attention import KVCache
from elm.ops.runtime import Runtime


class Block(nnx.Module):
    def __init__(self, architecture: Architecture, runtime: Runtime) -> None:
        self.runtime = runtime
        self.attention_norm = Norm(architecture.hidden_size, architecture, runtime)
        self.attention = Attention(architecture, runtime)
        self.mlp_norm = Norm(architecture.hidden_size, architecture, runtime)
        self.mlp = Mlp(architecture, runtime)

    def __call__(
        self, x: Float[Array, "batch seq embed"], context: Context, cache: KVCache | None
    ) -> tuple[Float[Array, "batch seq embed"], KVCache | None]:
        x = self.runtime.layout.constrain(x, "batch", "seq", None)
        mixed, cache = self.attention(self.attention_norm(x), context, cache)
        x = self.runtime.layout.constrain(x + mixed, "batch", "seq", None)
        return x + self.mlp(self.mlp_norm(x)), cache
