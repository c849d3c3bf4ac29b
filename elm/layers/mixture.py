"""A mixture of experts in place of the MLP. Every token reaches all the experts that it chose."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from elm.layers.architecture import Architecture, Experts
from elm.layers.linear import Matrix
from elm.layers.mlp import ACTIVATIONS
from elm.ops.experts import mix_experts
from elm.ops.runtime import Runtime

# For each expert, over real tokens: how often it was chosen, and the sum of its probabilities.
Load = Float[Array, "2 experts"]


class ExpertMatrices(Matrix):
    """The same projection of every expert, in one array."""

    quantizable = True


class Mixture(nnx.Module):
    def __init__(self, architecture: Architecture, runtime: Runtime) -> None:
        assert architecture.experts is not None
        count, inner, hidden = architecture.experts.count, architecture.experts.mlp_size, architecture.hidden_size
        matrices = partial(ExpertMatrices, runtime=runtime, std=architecture.init_std)
        self.runtime, self.experts, self.activation = runtime, architecture.experts, architecture.activation
        self.router = Matrix((count, hidden), (None, "embed"), runtime, architecture.init_std)
        self.gate_experts = matrices((count, inner, hidden), ("experts", "mlp", "embed"))
        self.up_experts = matrices((count, inner, hidden), ("experts", "mlp", "embed"))
        self.down_experts = matrices((count, hidden, inner), ("experts", "embed", "mlp"))

    def __call__(
        self, x: Float[Array, "batch seq embed"], segment_ids: Int[Array, "batch seq"]
    ) -> tuple[Float[Array, "batch seq embed"], Load]:
        probabilities, real = jax.nn.softmax(self.router.in_fp32(x)), segment_ids[..., None] != 0
        shares, choices = jax.lax.top_k(probabilities, self.experts.chosen)
        if self.experts.normalized:
            shares /= shares.sum(-1, keepdims=True)
        # Padding goes to an expert that does not exist, and so costs nothing.
        choices = jnp.where(real, choices, self.experts.count)
        weights = [part.stored() for part in (self.gate_experts, self.up_experts, self.down_experts)]
        mixed = mix_experts(x, choices, shares, weights, ACTIVATIONS[self.activation], self.runtime)
        counts = jax.nn.one_hot(choices, self.experts.count).sum((0, 1, 2))
        return mixed, jnp.stack([counts, (probabilities * real).sum((0, 1))])


def balance_loss(load: Load, experts: Experts) -> Float[Array, ""]:
    """The Switch Transformer's loss, with the tokens of all layers in one pool, as transformers has it."""
    counts, probabilities = load
    tokens = jnp.maximum(counts.sum() / experts.chosen, 1)
    return experts.balance_weight * experts.count * ((counts / tokens) * (probabilities / tokens)).sum()
