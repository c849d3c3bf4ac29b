"""Many low-rank adapters of one layer, among which each token chooses. Only the engine runs them."""

from dataclasses import dataclass
from typing import Any, TypeVar

import jax
from flax import nnx
from jaxtyping import Array, Float, Int

from elm.layers.weights import declare
from elm.ops.multi_lora.factors import JoinedFactors
from elm.ops.multi_lora.products import add_adapters
from elm.ops.runtime import Runtime

Module = TypeVar("Module")


class LoraBank(nnx.Module):
    """Its weights are as in `JoinedFactors`, in the type that products round them to anyway."""

    def __init__(self, weight: nnx.Variable, ranks: tuple[int, ...], dtype: Any) -> None:
        layers, outputs, inputs = weight.get_value().shape
        output_axis, input_axis = weight.axes
        self.ranks = ranks
        self.a = declare((layers, sum(ranks), inputs), dtype, (None, input_axis), "zeros", nnx.LoRAParam)
        self.b = declare((layers, sum(ranks), outputs), dtype, (None, output_axis), "zeros", nnx.LoRAParam)

    def add(self, x: Float[Array, "batch seq in"], product: Float[Array, "batch seq out"], runtime: Runtime) -> Array:
        """Without adapter ids, every token uses the base model."""
        return product


@dataclass(frozen=True)
class _RoutedBank:
    bank: LoraBank
    adapter_ids: Int[Array, "batch seq"]

    def add(self, x: Float[Array, "batch seq in"], product: Float[Array, "batch seq out"], runtime: Runtime) -> Array:
        factors = JoinedFactors(self.bank.a.get_value(), self.bank.b.get_value(), self.bank.ranks)
        return add_adapters(product, x, self.adapter_ids, factors, runtime)


def with_adapter_ids(block: Module, adapter_ids: Int[Array, "batch seq"] | None) -> Module:
    """The block, with banks that apply each token's adapter."""
    if adapter_ids is None:
        return block

    def routed(node: object) -> object:
        return _RoutedBank(node, adapter_ids) if isinstance(node, LoraBank) else node

    return jax.tree.map(routed, block, is_leaf=lambda node: isinstance(node, LoraBank))
