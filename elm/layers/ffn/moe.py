"""A mixture of experts in place of the MLP, or beside it. Every token reaches all the experts that it chose."""

from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from elm.errors import CheckpointError
from elm.layers.cost import Cost
from elm.layers.ffn.mlp import ACTIVATIONS, FeedForwardSpec, MlpSpec, check_activation
from elm.layers.linear import Linear, Matrix
from elm.layers.lora import expert_factors
from elm.layers.norm import NormSpec
from elm.layers.weights import Buffer, Frozen, declare
from elm.ops.common import Hidden, Ids, contract
from elm.ops.matmul.stored import dense
from elm.ops.moe.experts import mix_experts
from elm.ops.moe.weights import ExpertWeights
from elm.ops.runtime import Runtime
from elm.parallel.mesh import Axes

# For each expert, over real tokens: how often it was chosen, and the sum of its probabilities.
Load = Float[Array, "2 experts"]


@dataclass(frozen=True, kw_only=True)
class RouterSpec:
    num_experts: int
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalized: bool = True
    """Whether the routing weights of the chosen experts are scaled to add up to 1."""
    scale: float = 1
    bias: bool = False
    selection_bias: bool = False
    """Whether a buffer is added to the scores to choose the experts. It does not enter the routing weights."""
    selection_bias_is_parameter: bool = False
    """Whether transformers counts that buffer as a parameter. It does not train either way."""
    expert_scales: bool = False
    """Whether each expert's routing weight has a learned factor."""
    groups: int = 1
    top_groups: int = 1
    """Group-limited routing: the groups that experts may come from, ranked by their `group_scorers` top scores."""
    group_scorers: int = 2
    balance_weight: float | None = None
    """The checkpoint's own weight for the load-balancing loss, or None if its family trains without one."""

    def __post_init__(self) -> None:
        if not 0 < self.top_groups <= self.groups or self.num_experts % self.groups:
            raise CheckpointError(
                f"it chooses {self.top_groups} of {self.groups} groups of {self.num_experts} experts."
            )
        if not 0 < self.top_k <= (candidates := self.num_experts // self.groups * self.top_groups):
            raise CheckpointError(f"it chooses {self.top_k} of {candidates} experts.")

    def balance_loss(self, load: Load) -> Float[Array, ""]:
        """Return the Switch Transformer's loss, unweighted. All layers' tokens are pooled, as in transformers."""
        counts, probabilities = load
        tokens = jnp.maximum(counts.sum() / self.top_k, 1)
        return self.num_experts * ((counts / tokens) * (probabilities / tokens)).sum()


class Routing(NamedTuple):
    choices: Int[Array, "batch seq top_k"]
    shares: Float[Array, "batch seq top_k"]
    load: Load


class Router(Matrix):
    def __init__(self, spec: RouterSpec, hidden_size: int, runtime: Runtime, init_std: float) -> None:
        super().__init__((spec.num_experts, hidden_size), (None, "embed"), runtime, init_std)
        shape, dtype = (spec.num_experts,), runtime.param_dtype
        self.spec = spec
        self.bias = nnx.data(declare(shape, dtype, (None,), "zeros") if spec.bias else None)
        self.expert_scales = nnx.data(declare(shape, dtype, (None,), "ones") if spec.expert_scales else None)
        # It is fp32, since the biases of a trained model differ by less than bf16 can resolve.
        kind = Frozen if spec.selection_bias_is_parameter else Buffer
        self.selection_bias = nnx.data(
            declare(shape, jnp.float32, (None,), "zeros", kind) if spec.selection_bias else None
        )

    @jax.named_scope("router")
    def __call__(self, x: Hidden, segment_ids: Ids) -> Routing:
        spec, real = self.spec, segment_ids[..., None] != 0
        logits = self.in_fp32(x) if self.bias is None else self.in_fp32(x) + self.bias.get_value()
        scores = jax.nn.softmax(logits) if spec.scoring == "softmax" else jax.nn.sigmoid(logits)
        choices = self._choose(jax.lax.stop_gradient(scores))
        shares = jnp.take_along_axis(scores, choices, axis=-1)
        if spec.normalized:
            shares /= shares.sum(-1, keepdims=True) + 1e-20
        if self.expert_scales is not None:
            shares *= self.expert_scales.get_value()[choices]
        # Padding goes to an expert that does not exist, and so costs nothing.
        choices = jnp.where(real, choices, spec.num_experts)
        return Routing(choices, shares * spec.scale, self._load(logits, real))

    def _load(self, logits: Float[Array, "batch seq experts"], real: Array) -> Load:
        """Count the load as transformers does: by a plain softmax, however the router scores and chooses."""
        probabilities = jax.nn.softmax(logits)
        likeliest = jax.lax.top_k(jax.lax.stop_gradient(probabilities), self.spec.top_k)[1]
        counts = jax.nn.one_hot(likeliest, self.spec.num_experts).sum(2)
        return (jnp.stack([counts, probabilities]) * real).sum((1, 2))

    def _choose(self, scores: Float[Array, "batch seq experts"]) -> Int[Array, "batch seq top_k"]:
        spec = self.spec
        if self.selection_bias is not None:
            scores += self.selection_bias.get_value()
        if spec.top_groups < spec.groups:
            grouped = scores.reshape(*scores.shape[:2], spec.groups, -1)
            group_scores = jax.lax.top_k(grouped, min(spec.group_scorers, grouped.shape[-1]))[0].sum(-1)
            allowed = (jax.lax.top_k(group_scores, spec.top_groups)[1][..., None] == jnp.arange(spec.groups)).any(-2)
            scores = jnp.where(allowed[..., None], grouped, -jnp.inf).reshape(scores.shape)
        return jax.lax.top_k(scores, spec.top_k)[1]


@dataclass(frozen=True)
class ClampedSwiglu:
    """A SwiGLU with a steeper gate, bounded inputs, and 1 added to its linear half."""

    alpha: float
    limit: float

    def __call__(self, gate: Array, up: Array) -> Array:
        gate = jnp.minimum(gate, self.limit)
        return gate * jax.nn.sigmoid(self.alpha * gate) * (up.clip(-self.limit, self.limit) + 1)


@dataclass(frozen=True, kw_only=True)
class MoESpec(FeedForwardSpec):
    hidden_size: int
    size: int
    """The intermediate size of each expert."""
    activation: str | ClampedSwiglu
    router: RouterSpec
    bias: bool = False
    shared: MlpSpec | None = None
    """An expert that every token passes through."""
    shared_gate: bool = False
    """Whether a learned sigmoid gate scales the shared expert's output."""
    gated: bool = True
    """Whether the experts have a gate projection."""
    scales_inputs: bool = False
    """Whether the routing weight scales an expert's input instead of its output."""
    latent_size: int | None = None
    """The width of the narrower space in which the experts work, between two projections, if there is one."""
    latent_bias: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.activation, str):
            check_activation(self.activation)

    @property
    def moe(self) -> "MoESpec":
        return self

    def activate(self, *projected: Array) -> Array:
        """Apply the activation to the gate and up projections' outputs, or to the up projection's alone."""
        if not isinstance(self.activation, str):
            return self.activation(*projected)
        activated = ACTIVATIONS[self.activation](projected[0])
        return activated * projected[1] if self.gated else activated

    def cost(self) -> Cost:
        inner, width = self.router.top_k * self.size, self.latent_size or self.hidden_size
        around = self.router.num_experts + self.shared_gate + 2 * (self.latent_size or 0)
        flops = 2 * width * (2 + self.gated) * inner + 2 * self.hidden_size * around
        # Each choice has a copy of its token, and a gradient for it.
        copies = 2 * self.router.top_k * width
        kept = (1 + self.gated) * inner
        routed = Cost(flops=flops, kept=kept, kept_by_experts=kept, working=5 * inner + copies)
        return routed + self.shared.cost() if self.shared else routed

    def build(self, runtime: Runtime, init_std: float) -> "MoE":
        return MoE(self, runtime, init_std)


class ExpertMatrices(Matrix):
    """The same projection of every expert, in one array."""

    quantizable = True

    def __init__(self, shape: tuple[int, ...], axes: Axes, runtime: Runtime, std: float, bias: bool) -> None:
        super().__init__(shape, axes, runtime, std)
        self.bias = nnx.data(declare(shape[:2], runtime.param_dtype, axes[:2], "zeros") if bias else None)


class MoE(nnx.Module):
    def __init__(self, spec: MoESpec, runtime: Runtime, init_std: float) -> None:
        count, inner, hidden = spec.router.num_experts, spec.size, spec.hidden_size
        matrices = partial(ExpertMatrices, runtime=runtime, std=init_std, bias=spec.bias)
        self.spec, self.runtime = spec, runtime
        self.router = Router(spec.router, hidden, runtime, init_std)
        width = spec.latent_size or hidden
        if spec.gated:
            self.gate_experts = matrices((count, inner, width), ("experts", "mlp", "embed"))
        self.up_experts = matrices((count, inner, width), ("experts", "mlp", "embed"))
        self.down_experts = matrices((count, width, inner), ("experts", "embed", "mlp"))
        self.shared_experts = nnx.data(spec.shared.build(runtime, init_std) if spec.shared else None)
        if spec.shared_gate:
            self.shared_expert_gate = Matrix((1, hidden), (None, "embed"), runtime, init_std)
        if spec.latent_size:
            self.to_latent = Linear(hidden, width, (None, "embed"), runtime, std=init_std, bias=spec.latent_bias)
            self.from_latent = Linear(width, hidden, ("embed", None), runtime, std=init_std, bias=spec.latent_bias)

    def __call__(self, x: Hidden, segment_ids: Ids, routed_by: Array | None = None) -> tuple[Hidden, Load]:
        spec = self.spec
        choices, shares, load = self.router(x if routed_by is None else routed_by, segment_ids)
        output = self._routed(self.to_latent(x) if spec.latent_size else x, choices, shares)
        if spec.latent_size:
            output = self.from_latent(output)
        if self.shared_experts is not None:
            with jax.named_scope("shared_experts"):
                shared, _ = self.shared_experts(x, segment_ids)
            output += shared * jax.nn.sigmoid(self.shared_expert_gate.in_fp32(x)) if spec.shared_gate else shared
        return output, load

    def inward_experts(self) -> list[ExpertMatrices]:
        """Return the projections that come before the activation."""
        return [*([self.gate_experts] if self.spec.gated else []), self.up_experts]

    def share_of_each(self, choices: Array, shares: Array) -> Float[Array, "batch seq experts"]:
        """Return each expert's routing weight, which is 0 where a token did not choose it."""
        return (jax.nn.one_hot(choices, self.spec.router.num_experts) * shares[..., None]).sum(2)

    def _routed(self, x: Array, choices: Array, shares: Array) -> Array:
        spec = self.spec
        parts = [*self.inward_experts(), self.down_experts]
        for observer in (part.observer for part in parts if part.observer is not None):
            observer(x, choices, shares)
        biases = [dense(part.bias.get_value()) for part in parts if part.bias is not None]
        adapters = expert_factors(parts)
        experts = ExpertWeights(
            [part.stored() for part in parts], biases[:-1], spec.activate, spec.scales_inputs, adapters
        )
        output = mix_experts(x, choices, shares, experts, self.runtime)
        if biases:
            share_of_each = self.share_of_each(choices, shares)
            # The biases are replicated, or XLA would move the batch to the devices that hold them.
            down_biases = self.runtime.layout.constrain(biases[-1].astype(jnp.float32), None, None)
            output += contract("bse,ed->bsd", share_of_each, down_biases, self.runtime.precision)
        return output


@dataclass(frozen=True, kw_only=True)
class MlpBesideMoESpec(FeedForwardSpec):
    """The sum of an MLP and experts. Each of the two, and the router, normalises the residual stream for itself."""

    hidden_size: int
    mlp: MlpSpec
    experts: MoESpec
    norm: NormSpec

    @property
    def moe(self) -> MoESpec:
        return self.experts

    def cost(self) -> Cost:
        return self.mlp.cost() + self.experts.cost()

    def build(self, runtime: Runtime, init_std: float) -> "MlpBesideMoE":
        return MlpBesideMoE(self, runtime, init_std)


class MlpBesideMoE(nnx.Module):
    def __init__(self, spec: MlpBesideMoESpec, runtime: Runtime, init_std: float) -> None:
        norm = partial(spec.norm.build, spec.mlp.hidden_size, runtime)
        self.dense, self.moe = spec.mlp.build(runtime, init_std), spec.experts.build(runtime, init_std)
        self.dense_norm, self.dense_output_norm = norm(), norm()
        self.moe_norm, self.moe_output_norm = norm(), norm()
        self.router_norm = norm()

    def __call__(self, x: Hidden, segment_ids: Ids) -> tuple[Hidden, Load]:
        dense, _ = self.dense(self.dense_norm(x), segment_ids)
        routed, load = self.moe(self.moe_norm(x), segment_ids, self.router_norm(x) * x.shape[-1] ** -0.5)
        return self.dense_output_norm(dense) + self.moe_output_norm(routed), load
