"""Gated DeltaNet (Yang et al., 2024) and KDA: linear attention whose state decays and follows the delta rule."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from elm.errors import CheckpointError
from elm.layers.cost import Cost
from elm.layers.ffn.mlp import ACTIVATIONS, check_activation
from elm.layers.inputs import LayerContext
from elm.layers.linear import Linear, project, split_features
from elm.layers.mixers import MixerSpec, MultiHeadSpec
from elm.layers.mixers.recurrent import CausalConv, ConvTaps, chunk_values, convolve, l2_normalize, recur
from elm.layers.norm import NormSpec
from elm.layers.state import RECURRENT, RecurrentState
from elm.layers.weights import declare
from elm.ops.common import Hidden
from elm.ops.recurrent.linear_attention import SHORT_CHUNK, Gated
from elm.ops.recurrent.slots import SlotCache
from elm.ops.runtime import Runtime


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec(MixerSpec):
    name = "linear_attention"

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int
    activation: str
    norm: NormSpec
    fused: bool = False
    """Whether two projections give all six inputs, one key head after another."""

    def __post_init__(self) -> None:
        check_activation(self.activation)
        if self.value_heads % self.key_heads:
            raise CheckpointError(f"its {self.key_heads} key heads do not divide its {self.value_heads} value heads.")

    @property
    def channels(self) -> int:
        """The width of the queries, keys and values together."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def state(self) -> RecurrentState:
        matrices = self.value_heads, self.key_size, self.value_size
        return RecurrentState(RECURRENT, (self.taps - 1, self.channels), matrices)

    @property
    def parallel_units(self) -> int:
        return self.value_heads

    def cost(self, length: float) -> Cost:
        values = self.value_heads * self.value_size
        width = self.channels + 2 * values + 2 * self.value_heads
        flops = 2 * self.hidden_size * width + 2 * self.taps * self.channels + 6 * values * self.key_size
        return Cost(flops=flops, kept=width, working=3 * width + chunk_values(self.state), gathered=self.channels)

    def build(self, runtime: Runtime, init_std: float) -> "DeltaNet":
        return DeltaNet(self, runtime, init_std)


class DeltaNet(nnx.Module):
    def __init__(self, spec: DeltaNetSpec, runtime: Runtime, init_std: float) -> None:
        heads, values = spec.value_heads, spec.value_heads * spec.value_size
        to_heads = partial(Linear, spec.hidden_size, axes=("heads", "embed"), runtime=runtime, std=init_std)
        self.spec, self.runtime = spec, runtime
        if spec.fused:
            self.in_proj_qkvz, self.in_proj_ba = to_heads(spec.channels + values), to_heads(2 * heads)
        else:
            self.in_proj_qkv, self.in_proj_z = to_heads(spec.channels), to_heads(values)
            self.in_proj_a, self.in_proj_b = to_heads(heads), to_heads(heads)
        self.conv1d = CausalConv(spec.state, runtime, init_std, bias=False)
        # These two are fp32, since they pass through exponentials.
        self.A_log = declare((heads,), jnp.float32, (None,), "log_rates")
        self.dt_bias = declare((heads,), jnp.float32, (None,), "ones")
        self.norm = spec.norm.build(spec.value_size, runtime)
        self.out_proj = Linear(values, spec.hidden_size, ("embed", "heads"), runtime, std=init_std)

    def __call__(self, x: Hidden, context: LayerContext, state: SlotCache | None) -> tuple[Hidden, SlotCache | None]:
        spec, keys = self.spec, self.spec.key_heads * self.spec.key_size
        qkv, gate, a, b = (part.astype(jnp.float32) for part in self._project(x))
        qkv, state = self.conv1d(qkv, context, state)
        q, k, v = split_features(ACTIVATIONS[spec.activation](qkv), [keys, 2 * keys], self.runtime)
        tokens = Gated(
            q=self._unit_heads(q) * spec.key_size**-0.5,
            k=self._unit_heads(k),
            v=v.reshape(*x.shape[:2], spec.value_heads, -1),
            log_decay=-jnp.exp(self.A_log.get_value()) * jax.nn.softplus(a + self.dt_bias.get_value()),
            beta=jax.nn.sigmoid(b),
        )
        output, state = recur(tokens, context, state, spec.state, self.runtime)
        output = self.norm(output).reshape(gate.shape) * jax.nn.silu(gate)
        return self.out_proj(output), state

    def _project(self, x: Array) -> list[Array]:
        # Cast once, so that under `tp` the projections' input gradients share one 16-bit all-reduce.
        spec, x = self.spec, x.astype(self.runtime.activation_dtype)
        if not spec.fused:
            return [*project(x, [self.in_proj_qkv, self.in_proj_z]), *project(x, [self.in_proj_a, self.in_proj_b])]
        qkvz, ba = (
            y.reshape(*x.shape[:2], spec.key_heads, -1) for y in project(x, [self.in_proj_qkvz, self.in_proj_ba])
        )
        qk, vz = jnp.split(qkvz, [2 * spec.key_size], axis=-1)
        halves = (half for pair in (qk, vz, ba) for half in jnp.split(pair, 2, axis=-1))
        q, k, v, z, b, a = (half.reshape(*x.shape[:2], -1) for half in halves)
        return [jnp.concatenate([q, k, v], axis=-1), z, a, b]

    def _unit_heads(self, x: Array) -> Float[Array, "batch seq value_heads key"]:
        x = l2_normalize(x.reshape(*x.shape[:2], self.spec.key_heads, -1))
        return jnp.repeat(x, self.spec.value_heads // self.spec.key_heads, axis=2)


@dataclass(frozen=True, kw_only=True)
class KdaSpec(MultiHeadSpec):
    name = "linear_attention"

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
        # These two are fp32, since they pass through exponentials.
        self.A_log = declare((spec.heads,), jnp.float32, (None,), "log_rates")
        self.dt_bias = declare((inner,), jnp.float32, (None,), "zeros")
        self.o_norm = spec.norm.build(spec.head_size, runtime)
        self.o_proj = linear(inner, hidden, ("embed", "heads"))

    def __call__(self, x: Hidden, context: LayerContext, state: SlotCache | None) -> tuple[Hidden, SlotCache | None]:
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
