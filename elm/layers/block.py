"""One transformer layer."""

from typing import Any

from flax import nnx
from jaxtyping import Array, Float

from elm.layers.architecture import Architecture
from elm.layers.attention import Attention, Context
from elm.layers.biased_attention import BiasedAttention, CrossAttention
from elm.layers.mixture import Load, Mixture
from elm.layers.mlp import Mlp
from elm.layers.norm import Norm
from elm.ops.runtime import Runtime


class Block(nnx.Module):
    def __init__(self, architecture: Architecture, runtime: Runtime, sparse: bool = False) -> None:
        place = architecture.norm_place
        crosses = architecture.encoder is not None and architecture.causal

        def norm(wanted: bool) -> Any:
            return nnx.data(Norm(architecture.hidden_size, architecture, runtime) if wanted else None)

        self.runtime = runtime
        self.norms_sum, self.parallel = place == "sum", architecture.parallel_residual
        self.residual_scale = architecture.residual_scale
        self.attention_norm = norm(place in ("input", "both"))
        self.attention = (Attention if architecture.encoder is None else BiasedAttention)(architecture, runtime)
        self.attention_output_norm = norm(place != "input")
        self.cross_norm = norm(crosses)
        self.cross_attention = nnx.data(CrossAttention(architecture, runtime) if crosses else None)
        self.mlp_norm = norm(place in ("input", "both"))
        self.mlp = Mixture(architecture, runtime) if sparse else Mlp(architecture, runtime)
        self.mlp_output_norm = norm(place != "input")

    def __call__(
        self, x: Float[Array, "batch seq embed"], context: Context, cache: Any
    ) -> tuple[Float[Array, "batch seq embed"], Any, Load | None]:
        start = self.runtime.layout.constrain(x, "batch", "seq", None)
        mixed, cache = self.attention(_normed(start, self.attention_norm), context, cache)
        x = self.runtime.layout.constrain(self._add(start, mixed, self.attention_output_norm), "batch", "seq", None)
        if self.cross_attention is not None:
            x += self.cross_attention(self.cross_norm(x), context, cache)[0]
        inputs = _normed(start if self.parallel else x, self.mlp_norm)
        fed, load = self.mlp(inputs, context.segment_ids) if isinstance(self.mlp, Mixture) else (self.mlp(inputs), None)
        return self._add(x, fed, self.mlp_output_norm), cache, load

    def _add(self, x: Array, change: Array, norm: Norm | None) -> Array:
        if self.norms_sum:
            return _normed(x + change, norm)
        change = _normed(change, norm)
        return x + (change if self.residual_scale == 1 else change.astype(x.dtype) * self.residual_scale)


def _normed(x: Array, norm: Norm | None) -> Array:
    return x if norm is None else norm(x)
