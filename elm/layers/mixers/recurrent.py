"""What recurrent mixers share: the short causal convolution, which is also a mixer itself, and the recurrence."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from elm.layers.cost import Cost
from elm.layers.inputs import LayerContext
from elm.layers.linear import Linear, split_features
from elm.layers.mixers import MixerSpec
from elm.layers.state import RECURRENT, RecurrentState
from elm.layers.weights import declare
from elm.ops.common import Hidden
from elm.ops.matmul.stored import dense
from elm.ops.recurrent.linear_attention import CHUNK, Gated, linear_attention, linear_attention_in_slots
from elm.ops.recurrent.slots import SlotCache, causal_conv, causal_conv_in_slots
from elm.ops.runtime import Runtime


class ConvTaps(nnx.Module):
    def __init__(self, channels: int, taps: int, runtime: Runtime, init_std: float) -> None:
        self.weight = declare((channels, taps), runtime.param_dtype, (None, None), init_std)

    def taps(self) -> Float[Array, "channels taps"]:
        return dense(self.weight.get_value()).astype(jnp.float32)


class CausalConv(ConvTaps):
    def __init__(self, state: RecurrentState, runtime: Runtime, init_std: float, bias: bool) -> None:
        history, channels = state.conv
        super().__init__(channels, history + 1, runtime, init_std)
        self.key = state.key
        self.bias = nnx.data(declare((channels,), runtime.param_dtype, (None,), "zeros") if bias else None)

    def __call__(
        self, x: Float[Array, "batch seq channels"], context: LayerContext, state: SlotCache | None
    ) -> tuple[Float[Array, "batch seq channels"], SlotCache | None]:
        output, state = convolve(x, self.taps(), context, state, self.key)
        return output if self.bias is None else output + self.bias.get_value(), state


@jax.named_scope("convolution")
def convolve(
    x: Float[Array, "batch seq channels"], taps: Array, context: LayerContext, state: SlotCache | None, key: str
) -> tuple[Float[Array, "batch seq channels"], SlotCache | None]:
    """Apply the causal convolution. Its history is the first pool of the layer's `state`, which `key` names."""
    x = x.astype(jnp.float32)
    if state is None:
        return causal_conv(x, taps, context.shared.inputs.segment_ids), None
    output, pool = causal_conv_in_slots(x[0], taps, state.pools[0], state, context.pool_layers[key])
    return output[None], state._replace(pools=(pool, *state.pools[1:]))


@dataclass(frozen=True, kw_only=True)
class ShortConvSpec(MixerSpec):
    """A mixer that is a short convolution between two gates."""

    name = "conv"

    taps: int
    bias: bool = False

    @property
    def state(self) -> RecurrentState:
        return RecurrentState(RECURRENT, (self.taps - 1, self.hidden_size))

    @property
    def parallel_units(self) -> int:
        return self.hidden_size

    def cost(self, length: float) -> Cost:
        hidden = self.hidden_size
        return Cost(flops=2 * hidden * (4 * hidden + self.taps), kept=3 * hidden, working=8 * hidden)

    def build(self, runtime: Runtime, init_std: float) -> "ShortConv":
        return ShortConv(self, runtime, init_std)


class ShortConv(nnx.Module):
    def __init__(self, spec: ShortConvSpec, runtime: Runtime, init_std: float) -> None:
        linear = partial(Linear, runtime=runtime, std=init_std, bias=spec.bias)
        self.runtime = runtime
        self.in_proj = linear(spec.hidden_size, 3 * spec.hidden_size, ("mlp", "embed"))
        self.conv = CausalConv(spec.state, runtime, init_std, spec.bias)
        self.out_proj = linear(spec.hidden_size, spec.hidden_size, ("embed", "mlp"))

    def __call__(self, x: Hidden, context: LayerContext, state: SlotCache | None) -> tuple[Hidden, SlotCache | None]:
        parts = split_features(self.in_proj(x), 3, self.runtime)
        input_gate, output_gate, values = (self.runtime.layout.constrain(p, "batch", "seq", "mlp") for p in parts)
        output, state = self.conv(input_gate * values, context, state)
        return self.out_proj(output_gate * output), state


@jax.named_scope("recurrence")
def recur(
    tokens: Gated, context: LayerContext, state: SlotCache | None, spec: RecurrentState, runtime: Runtime
) -> tuple[Float[Array, "batch seq heads value"], SlotCache | None]:
    """Apply gated linear attention. Its matrices are the second pool of the layer's `state`."""
    if state is None:
        return linear_attention(tokens, context.shared.inputs.segment_ids, runtime), None
    flat = jax.tree.map(lambda part: part[0], tokens)
    output, pool = linear_attention_in_slots(flat, state.pools[1], state, context.pool_layers[spec.key], runtime)
    return output[None], state._replace(pools=(state.pools[0], pool))


def l2_normalize(x: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-6)


def chunk_values(spec: RecurrentState) -> float:
    """Count the values that the backward pass holds for each token: its part of a chunk's state, scores and keys."""
    assert spec.matrices is not None
    heads, key_size, value_size = spec.matrices
    return heads * (key_size * value_size / CHUNK + 6 * CHUNK + 8 * key_size)
