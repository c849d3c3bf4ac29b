"""Per-layer embeddings: each token brings a small vector for every layer, which that layer mixes in through a gate."""

from dataclasses import dataclass

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from elm.layers.cost import Cost
from elm.layers.linear import Embedding, Linear
from elm.layers.mlp import ACTIVATIONS, check_activation
from elm.layers.norm import NormSpec
from elm.ops.runtime import Runtime


@dataclass(frozen=True, kw_only=True)
class PerLayerSpec:
    hidden_size: int
    size: int
    activation: str
    norm: NormSpec

    def __post_init__(self) -> None:
        check_activation(self.activation)

    def cost(self) -> Cost:
        """With the layer's share of the projection that makes all the vectors."""
        return Cost(flops=6 * self.hidden_size * self.size, kept=3 * self.size + self.hidden_size)


class PerLayerEmbedding(nnx.Module):
    def __init__(self, spec: PerLayerSpec, vocab_size: int, layers: int, runtime: Runtime, init_std: float) -> None:
        self.spec = spec
        self.table = Embedding(vocab_size, layers * spec.size, runtime, std=init_std)
        self.projection = Linear(spec.hidden_size, layers * spec.size, (None, "embed"), runtime, std=init_std)
        self.norm = spec.norm.build(spec.size, runtime)

    def __call__(
        self, ids: Int[Array, "batch seq"], embeddings: Float[Array, "batch seq embed"]
    ) -> Float[Array, "batch seq layers size"]:
        shape = (*ids.shape, -1, self.spec.size)
        looked_up = self.table(ids).reshape(shape) * self.spec.size**0.5
        projected = self.projection.in_fp32(embeddings).reshape(shape) * self.spec.hidden_size**-0.5
        return (looked_up + self.norm(projected)) * 2**-0.5


class PerLayerGate(nnx.Module):
    def __init__(self, spec: PerLayerSpec, runtime: Runtime, init_std: float) -> None:
        self.spec = spec
        self.gate = Linear(spec.hidden_size, spec.size, (None, "embed"), runtime, std=init_std)
        self.projection = Linear(spec.size, spec.hidden_size, ("embed", None), runtime, std=init_std)
        self.norm = spec.norm.build(spec.hidden_size, runtime)

    def __call__(self, x: Float[Array, "batch seq embed"], own: Float[Array, "batch seq size"]) -> Array:
        gate = ACTIVATIONS[self.spec.activation](self.gate(x).astype(jnp.float32))
        return self.norm(self.projection(gate * own))
