"""Mamba2 (Dao and Gu, 2024): linear attention whose state decays by a step size that each token chooses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from elm.errors import CheckpointError
from elm.layers.cost import Cost
from elm.layers.ffn.mlp import ACTIVATIONS, check_activation
from elm.layers.inputs import LayerContext
from elm.layers.linear import Linear, split_features
from elm.layers.mixers import MultiHeadSpec
from elm.layers.mixers.recurrent import CausalConv, chunk_values, recur
from elm.layers.norm import NormSpec, normed, optional_norm
from elm.layers.state import RECURRENT, RecurrentState
from elm.layers.weights import declare
from elm.ops.common import Hidden
from elm.ops.recurrent.linear_attention import Gated
from elm.ops.recurrent.slots import SlotCache
from elm.ops.runtime import Runtime


def step_limits(limits: Sequence[float] | None) -> tuple[float, float]:
    """Read a config's `time_step_limit`."""
    return (limits[0], limits[1]) if limits else (0, math.inf)


@dataclass(frozen=True, kw_only=True)
class Mamba2Spec(MultiHeadSpec):
    name = "mamba"

    head_size: int
    state_size: int
    groups: int
    """The heads of a group share B and C, which act as its keys and queries."""
    taps: int
    activation: str
    norm: NormSpec | None
    norm_before_gate: bool = False
    input_bias: bool = False
    output_bias: bool = False
    projection_scales: tuple[float, ...] | None = None
    """Multipliers on the gate, x, B, C and the step size."""
    conv_bias: bool = True
    step_limits: tuple[float, float] = (0, math.inf)

    def __post_init__(self) -> None:
        check_activation(self.activation)
        if self.heads % self.groups:
            raise CheckpointError(f"its {self.groups} Mamba groups do not divide its {self.heads} heads.")

    @property
    def inner_size(self) -> int:
        return self.heads * self.head_size

    @property
    def channels(self) -> int:
        """The width of x, B and C together."""
        return self.inner_size + 2 * self.groups * self.state_size

    @property
    def state(self) -> RecurrentState:
        return RecurrentState(RECURRENT, (self.taps - 1, self.channels), (self.heads, self.state_size, self.head_size))

    def cost(self, length: float) -> Cost:
        width = self.channels + 2 * self.inner_size + self.heads
        flops = 2 * self.hidden_size * width + 2 * self.taps * self.channels + 4 * self.inner_size * self.state_size
        return Cost(flops=flops, kept=width, working=3 * width + chunk_values(self.state), gathered=self.channels)

    def build(self, runtime: Runtime, init_std: float) -> "Mamba2":
        return Mamba2(self, runtime, init_std)


class Mamba2(nnx.Module):
    def __init__(self, spec: Mamba2Spec, runtime: Runtime, init_std: float) -> None:
        hidden, inner, projected = spec.hidden_size, spec.inner_size, spec.inner_size + spec.channels + spec.heads
        self.spec, self.runtime = spec, runtime
        self.in_proj = Linear(hidden, projected, ("heads", "embed"), runtime, std=init_std, bias=spec.input_bias)
        self.conv1d = CausalConv(spec.state, runtime, init_std, spec.conv_bias)
        # These two are fp32, since they pass through exponentials.
        self.A_log = declare((spec.heads,), jnp.float32, (None,), "log_rates")
        self.dt_bias = declare((spec.heads,), jnp.float32, (None,), "ones")
        self.D = declare((spec.heads,), runtime.param_dtype, (None,), "ones")
        self.norm = optional_norm(spec.norm, inner, runtime)
        self.out_proj = Linear(inner, hidden, ("embed", "heads"), runtime, std=init_std, bias=spec.output_bias)
        # PEFT refuses an adapter here, since Mamba's fused kernels would bypass it.
        self.out_proj.default_target = False

    def __call__(self, x: Hidden, context: LayerContext, state: SlotCache | None) -> tuple[Hidden, SlotCache | None]:
        spec, inner = self.spec, self.spec.inner_size
        projected, b_size = self.in_proj(x).astype(jnp.float32), spec.groups * spec.state_size
        if spec.projection_scales is not None:
            projected *= np.repeat(spec.projection_scales, [inner, inner, b_size, b_size, spec.heads])
        gate, xbc, dt = split_features(projected, [inner, inner + spec.channels], self.runtime)
        xbc, state = self.conv1d(xbc, context, state)
        values, bc = split_features(ACTIVATIONS[spec.activation](xbc), [inner], self.runtime)
        values = values.reshape(*x.shape[:2], spec.heads, -1)
        by_head = jnp.repeat(bc.reshape(*x.shape[:2], 2, spec.groups, -1), spec.heads // spec.groups, axis=3)
        step = jax.nn.softplus(dt + self.dt_bias.get_value()).clip(*spec.step_limits)
        log_decay = -jnp.exp(self.A_log.get_value()) * step
        tokens = Gated(q=by_head[:, :, 1], k=by_head[:, :, 0], v=values * step[..., None], log_decay=log_decay)
        output, state = recur(tokens, context, state, spec.state, self.runtime)
        output += values * self.D.get_value()[:, None]
        output, gate = output.reshape(gate.shape), jax.nn.silu(gate)
        output = normed(output, self.norm) * gate if spec.norm_before_gate else normed(output * gate, self.norm)
        return self.out_proj(output), state
