"""KDA (Moonshot AI, 2025): the gated delta rule with a rate of decay for each feature of a key."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from elm.layers.cost import Cost
from elm.layers.inputs import LayerContext
from elm.layers.linear import Linear, project
from elm.layers.mixer import MixerSpec
from elm.layers.mlp import ACTIVATIONS, check_activation
from elm.layers.norm import NormSpec
from elm.layers.recurrence import l2_normalize, recur
from elm.layers.short_conv import ConvTaps, convolve
from elm.layers.state import RECURRENT, RecurrentState
from elm.layers.weights import declare
from elm.ops.recurrent.chunk import Gated
from elm.ops.recurrent.linear_attention import SHORT_CHUNK
from elm.ops.recurrent.slots import SlotCache
from elm.ops.runtime import Runtime


@dataclass(frozen=True, kw_only=True)
class KdaSpec(MixerSpec):
    name = "linear_attention"

    heads: int
    head_size: int
    taps: int
    activation: str
    norm: NormSpec

    def __post_init__(self) -> None:
        check_activation(self.activation)

    @property
    def state(self) -> RecurrentState:
        matrices = self.heads, self.head_size, self.head_size
        return RecurrentState(RECURRENT, (self.taps - 1, 3 * self.heads * self.head_size), matrices)

    @property
    def parallel_units(self) -> int:
        return self.heads

    def cost(self, length: float) -> Cost:
        inner = self.heads * self.head_size
        weights = self.hidden_size * (4 * inner + 2 * self.head_size + self.heads) + 2 * self.head_size * inner
        flops = 2 * weights + 6 * inner * (self.taps + self.head_size)
        in_chunks = inner * (self.head_size / SHORT_CHUNK + 3 * SHORT_CHUNK + 10)
        return Cost(flops=flops, kept=6 * inner, working=18 * inner + in_chunks, gathered=4 * inner)

    def build(self, runtime: Runtime, init_std: float) -> "Kda":
        return Kda(self, runtime, init_std)


class Kda(nnx.Module):
    def __init__(self, spec: KdaSpec, runtime: Runtime, init_std: float) -> None:
        hidden, rank, inner = spec.hidden_size, spec.head_size, spec.heads * spec.head_size
        linear = partial(Linear, runtime=runtime, std=init_std)
        to_heads = partial(linear, axes=("heads", "embed"))
        self.spec, self.runtime = spec, runtime
        self.q_proj, self.k_proj, self.v_proj = (to_heads(hidden, inner) for _ in range(3))
        self.q_conv1d, self.k_conv1d, self.v_conv1d = (ConvTaps(inner, spec.taps, runtime, init_std) for _ in range(3))
        self.b_proj = to_heads(hidden, spec.heads)
        # The forget gate and the output gate are both of low rank.
        self.f_a_proj, self.g_a_proj = (linear(hidden, rank, (None, "embed")) for _ in range(2))
        self.f_b_proj, self.g_b_proj = (to_heads(rank, inner) for _ in range(2))
        # In fp32, since these two pass through exponentials.
        self.A_log = declare((spec.heads,), jnp.float32, (None,), "log_rates")
        self.dt_bias = declare((inner,), jnp.float32, (None,), "zeros")
        self.o_norm = spec.norm.build(spec.head_size, runtime)
        self.o_proj = linear(inner, hidden, ("embed", "heads"))

    def __call__(
        self, x: Float[Array, "batch seq embed"], context: LayerContext, state: SlotCache | None
    ) -> tuple[Float[Array, "batch seq embed"], SlotCache | None]:
        spec = self.spec
        by_head = *x.shape[:2], spec.heads, spec.head_size
        qkv = jnp.concatenate(project(x, [self.q_proj, self.k_proj, self.v_proj]), axis=-1)
        taps = jnp.concatenate([conv.taps() for conv in (self.q_conv1d, self.k_conv1d, self.v_conv1d)])
        qkv, state = convolve(qkv, taps, context, state, spec.state.key)
        q, k, v = (part.reshape(by_head) for part in jnp.split(ACTIVATIONS[spec.activation](qkv), 3, axis=-1))
        forget, gate = project(x, [self.f_a_proj, self.g_a_proj])
        step = jax.nn.softplus(self.f_b_proj(forget).astype(jnp.float32) + self.dt_bias.get_value())
        tokens = Gated(
            q=l2_normalize(q) * spec.head_size**-0.5,
            k=l2_normalize(k),
            v=v,
            log_decay=-jnp.exp(self.A_log.get_value())[:, None] * step.reshape(by_head),
            beta=jax.nn.sigmoid(self.b_proj(x).astype(jnp.float32)),
        )
        output, state = recur(tokens, context, state, spec.state, self.runtime)
        gate = jax.nn.sigmoid(self.g_b_proj(gate).astype(jnp.float32))
        return self.o_proj(self.o_norm(output).reshape(gate.shape) * gate), state
