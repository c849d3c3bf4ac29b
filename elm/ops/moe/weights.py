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
# Each row by the matrix of its own expert.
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
    """Empty, or one for each projection but the last."""
    activation: Callable[..., Array] = field(metadata={"static": True})
    """From the outputs of the projections before the last to the input of the last."""
    scales_inputs: bool = field(default=False, metadata={"static": True})
    """Whether a token's share scales the expert's input, and not its output."""
    adapters: dict[int, Factors] = field(default_factory=dict)
    """By the index of their projection in `weights`."""

    @property
    def count(self) -> int:
        return self.weights[0].shape[0]

    @property
    def matrices(self) -> list[Stored]:
        """The weights and the adapters' factors."""
        factors = [
            factor for adapter in self.adapters.values() for factor in (adapter.a, adapter.b) if factor is not None
        ]
        return [*self.weights, *factors]

    def project(self, multiply: Multiply, rows: Array) -> list[Array]:
        """The outputs of the projections before the last."""
        return self._products(multiply, rows, range(len(self.weights) - 1))

    def project_down(self, multiply: Multiply, rows: Array) -> Array:
        return self._products(multiply, rows, [len(self.weights) - 1])[0]

    def _products(self, multiply: Multiply, rows: Array, places: Sequence[int]) -> list[Array]:
        """An adapter is two more grouped products, so no expert's weight is unpacked or copied for it."""
        adapters = {index: self.adapters[index] for index in places if index in self.adapters}
        inner = {
            index: multiply(rows, adapter.a) * adapter.scale
            for index, adapter in adapters.items()
            if adapter.a is not None
        }
        products = {index: multiply(rows, self.weights[index]) for index in places}
        for index, adapter in adapters.items():
            products[index] += multiply(inner[index + 1 if adapter.a is None else index], adapter.b)
        return list(products.values())


def expert_weights(weights: Stored, experts: Array) -> Indexed:
    """Where these experts lie, in a stack that may hold those of every layer. Nothing is copied."""
    if not isinstance(weights, Indexed):
        return Indexed(weights, experts)
    every_layer = jax.tree.map(lambda part: part.reshape(-1, *part.shape[2:]), weights.stack)
    return Indexed(every_layer, weights.layer * weights.shape[0] + experts)
