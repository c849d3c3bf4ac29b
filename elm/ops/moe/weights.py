"""The experts of one layer, as the products take them."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
from jax import Array

from elm.ops.matmul.stored import Indexed, Stored


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Experts:
    weights: list[Stored]
    """The gate projection if there is one, the up projection, and the down projection. Each is [experts, out, in]."""
    biases: list[Array]
    """None, or one for each projection but the last."""
    activation: Callable[..., Array] = field(metadata={"static": True})
    """From the outputs of the projections before the last to the input of the last."""
    scales_inputs: bool = field(default=False, metadata={"static": True})
    """Whether a token's share scales the expert's input, and not its output."""

    @property
    def count(self) -> int:
        return self.weights[0].shape[0]


def expert_weights(weights: Stored, experts: Array) -> Indexed:
    """Where these experts lie, in a stack that may hold those of every layer. Nothing is copied."""
    if not isinstance(weights, Indexed):
        return Indexed(weights, experts)
    every_layer = jax.tree.map(lambda part: part.reshape(-1, *part.shape[2:]), weights.stack)
    return Indexed(every_layer, weights.layer * weights.shape[0] + experts)
