"""The experts of one layer, as the products take them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import jax
from jaxtyping import Array, Float, Int

from elm.ops.matmul.stored import Indexed, Stored

Tokens = Float[Array, "tokens embed"]
Choices = Int[Array, "tokens top_k"]
Shares = Float[Array, "tokens top_k"]
"""The routing weight of each chosen expert."""
# Multiplies each row by the matrix of its expert.
Multiply = Callable[[Array, Stored], Array]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Factors:
    """Adds `scale * b @ a` to each expert's weight."""

    a: Stored | None
    """[experts, rank, in]. None for a gate that shares the up projection's."""
    b: Stored
    """[experts, out, rank]"""
    scale: float = field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ExpertWeights:
    weights: list[Stored]
    """The gate projection if there is one, the up projection, and the down projection. Each is [experts, out, in]."""
    biases: list[Array]
    """A bias for each projection but the last, or none."""
    activation: Callable[..., Array] = field(metadata={"static": True})
    """Maps the outputs of the gate and up projections to the input of the down projection."""
    scales_inputs: bool = field(default=False, metadata={"static": True})
    """Whether the routing weight scales an expert's input instead of its output."""
    adapters: dict[int, Factors] = field(default_factory=dict)
    """The LoRA factors, by the index of their projection in `weights`."""

    @property
    def count(self) -> int:
        return self.weights[0].shape[0]

    @property
    def matrices(self) -> list[Stored]:
        """The weights and the adapters' factors."""
        factors = [factor for lora in self.adapters.values() for factor in (lora.a, lora.b) if factor is not None]
        return [*self.weights, *factors]

    def project(self, multiply: Multiply, rows: Array) -> list[Array]:
        """Return the outputs of the projections before the last."""
        return self._products(multiply, rows, range(len(self.weights) - 1))

    def project_down(self, multiply: Multiply, rows: Array) -> Array:
        return self._products(multiply, rows, [len(self.weights) - 1])[0]

    def _products(self, multiply: Multiply, rows: Array, places: Sequence[int]) -> list[Array]:
        """An adapter is two more grouped products, so no expert's weight is unpacked or copied for it."""
        adapters = {index: self.adapters[index] for index in places if index in self.adapters}
        inner = {index: multiply(rows, lora.a) * lora.scale for index, lora in adapters.items() if lora.a is not None}
        products = {index: multiply(rows, self.weights[index]) for index in places}
        for index, lora in adapters.items():
            products[index] += multiply(inner[index + 1 if lora.a is None else index], lora.b)
        return list(products.values())


def expert_weights(weights: Stored, experts: Array) -> Indexed:
    """Index these experts without copying them, in a stack that may hold the experts of every layer."""
    if not isinstance(weights, Indexed):
        return Indexed(weights, experts)
    every_layer = jax.tree.map(lambda part: part.reshape(-1, *part.shape[2:]), weights.stack)
    return Indexed(every_layer, weights.layer * weights.shape[0] + experts)
