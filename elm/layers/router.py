"""Which experts each token goes to, and with what share."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from elm.errors import CheckpointError
from elm.layers.linear import Matrix
from elm.layers.weights import Buffer, Frozen, declare
from elm.ops.runtime import Runtime

# For each expert, over real tokens: how often it was chosen, and the sum of its probabilities.
Load = Float[Array, "2 experts"]


@dataclass(frozen=True, kw_only=True)
class RouterSpec:
    num_experts: int
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalized: bool = True
    """Whether the chosen experts' shares are scaled to add up to 1."""
    scale: float = 1
    bias: bool = False
    selection_bias: bool = False
    """A buffer that is added to the scores to choose the experts, and does not enter their shares."""
    selection_bias_is_parameter: bool = False
    """Whether transformers counts it as one. It does not train either way."""
    expert_scales: bool = False
    """A learned factor on each expert's share."""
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
        """The Switch Transformer's loss, unweighted. The tokens of all layers are one pool, as in transformers."""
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
        # In fp32, since the biases of a trained model differ by less than a step of bf16.
        kind = Frozen if spec.selection_bias_is_parameter else Buffer
        self.selection_bias = nnx.data(
            declare(shape, jnp.float32, (None,), "zeros", kind) if spec.selection_bias else None
        )

    @jax.named_scope("router")
    def __call__(self, x: Float[Array, "batch seq embed"], segment_ids: Int[Array, "batch seq"]) -> Routing:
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
        """As transformers counts it: by a plain softmax, however the router scores and chooses."""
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
