"""Low-rank adapters."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, UInt32

from elm.layers.dropout import draw_kept
from elm.layers.weights import Start, declare
from elm.ops.common import Ids
from elm.ops.matmul.products import matmul
from elm.ops.matmul.stored import dense
from elm.ops.moe.weights import Factors
from elm.ops.multi_lora import JoinedFactors, add_adapters
from elm.ops.runtime import Runtime
from elm.ops.scopes import keep
from elm.parallel.mesh import Axes

if TYPE_CHECKING:
    from elm.layers.linear import Matrix

Module = TypeVar("Module")
# DoRA clips norms to this before it divides by them, since a padded head has rows of zeros.
SHORTEST = 1e-12


@jax.named_scope("lora")
def low_rank_product(x: Array, a: nnx.Variable, b: nnx.Variable, scale: float, runtime: Runtime) -> Array:
    inner = keep(matmul(x, [a.get_value()], a.axes, runtime)[0] * scale, runtime.dtype)
    return matmul(inner, [b.get_value()], b.axes, runtime)[0]


def expert_factors(parts: Sequence["Matrix"]) -> dict[int, Factors]:
    """Join each expert projection's fixed adapter and `lora` into one. The keys are indices into `parts`."""
    factors = {index: part.lora.factors() for index, part in enumerate(parts) if part.lora is not None}
    if all(part.adapter_a is None for part in parts):
        return factors
    factors = {i: replace(lora, a=factors[i + 1].a) if lora.a is None else lora for i, lora in factors.items()}
    for index, part in ((index, part) for index, part in enumerate(parts) if part.adapter_a is not None):
        a, b = part.adapter_a.get_value(), part.adapter_b.get_value()
        if (lora := factors.get(index)) is not None:
            assert lora.a is not None
            a = jnp.concatenate([dense(a), dense(lora.a)], -2)
            b = jnp.concatenate([dense(b), lora.scale * dense(lora.b)], -1)
        factors[index] = Factors(a, b, 1.0)
    return factors


class Lora(nnx.Module):
    """Adds `scale * b @ a` to a weight. It is kept in fp32, whatever the weight is.

    With a `magnitude` it is DoRA (Liu et al., 2024): each output's weights are then scaled to that norm.
    """

    def __init__(
        self,
        weight: nnx.Variable,
        rank: int,
        scale: float,
        *,
        rslora: bool = False,
        dora: bool = False,
        is_table: bool = False,
        shares_a: bool = False,
    ) -> None:
        """`is_table` marks embeddings. With `shares_a`, the experts' gate uses their up projection's `a`."""
        *stack, outputs, inputs = weight.get_value().shape
        *experts, output_axis, input_axis = weight.axes

        def factor(shape: tuple[int, ...], axes: Axes, start: Start) -> nnx.Param:
            return declare((*stack, *shape), jnp.float32, (*experts, *axes), start, nnx.LoRAParam)

        self.scale, self.rslora, self.is_table = scale, rslora, is_table
        self.dropout = 0.0
        self.settled = False
        """Whether `magnitude` is already divided by the weight's norms, so that generation skips them."""
        a = factor((rank, inputs), (None, input_axis), 1.0 if is_table else "fan_in")
        self.a: Any = nnx.data(None if shares_a else a)
        self.b = factor((outputs, rank), (output_axis, None), "zeros")
        size, axis = (inputs, input_axis) if is_table else (outputs, output_axis)
        self.magnitude: Any = nnx.data(factor((size,), (axis,), "ones") if dora else None)

    @property
    def rank(self) -> int:
        return self.b.get_value().shape[-1]

    @property
    def alpha(self) -> float:
        return round(self.scale * (self.rank**0.5 if self.rslora else self.rank), 9)

    def __call__(self, x: Float[Array, "... in"], runtime: Runtime) -> Float[Array, "... out"]:
        return low_rank_product(x, self.a, self.b, self.scale, runtime)

    def adapt(self, x: Float[Array, "... in"], product: Float[Array, "... out"], base: "Matrix") -> Array:
        """Return the adapted layer's output, given the base layer's `product`."""
        product += self(x, base.runtime)
        return product if self.magnitude is None else product * self.gain(base)

    @jax.named_scope("lora")
    def adapt_rows(self, ids: Int[Array, "..."], rows: Float[Array, "... embed"], base: "Matrix") -> Array:
        rows += self.scale * jnp.matmul(self.b.get_value()[ids], self.a.get_value(), precision="highest")
        return rows if self.magnitude is None else rows * self.gain(base)

    def factors(self) -> Factors:
        return Factors(None if self.a is None else self.a.get_value(), self.b.get_value(), self.scale)

    def merged(self, base: "Matrix") -> Float[Array, "out in"]:
        weight = self._summed(base)
        return weight if self.magnitude is None else weight * self.gain(base)[:, None]

    def lengths(self, base: "Matrix") -> Float[Array, "out"]:
        return jnp.linalg.norm(self._summed(base), axis=0 if self.is_table else 1)

    @jax.named_scope("dora")
    def gain(self, base: "Matrix") -> Float[Array, "out"]:
        """Return DoRA's factor for each output. As in the paper, no gradient flows through the norms."""
        if self.settled:
            return self.magnitude.get_value()
        return self.magnitude.get_value() / jax.lax.stop_gradient(self.lengths(base)).clip(SHORTEST)

    def _summed(self, base: "Matrix") -> Float[Array, "out in"]:
        change = jnp.matmul(dense(self.b.get_value()), dense(self.a.get_value()), precision="highest")
        return base.unpacked() + self.scale * change


@dataclass(frozen=True)
class _DropoutLora:
    """An adapter with dropout on its input."""

    lora: Lora
    keys: UInt32[Array, "batch 2"]
    place: Int[Array, ""]
    """This is folded into the keys. Its lowest 10 bits are the adapter, the next 10 the layer, then the chunk."""

    def __call__(self, x: Float[Array, "batch seq in"], runtime: Runtime) -> Float[Array, "batch seq out"]:
        return self.lora(self._dropped(x), runtime)

    def adapt(self, x: Float[Array, "batch seq in"], product: Float[Array, "batch seq out"], base: "Matrix") -> Array:
        if self.lora.magnitude is None:
            return product + self(x, base.runtime)
        # As in PEFT, all that DoRA adds comes from the dropped input, which takes a second product with the base.
        dropped = self._dropped(x)
        of_dropped = base.product(dropped)
        return product - of_dropped + self.lora.adapt(dropped, of_dropped, base)

    def factors(self) -> Factors:
        """As in PEFT, experts take no dropout."""
        return self.lora.factors()

    def _dropped(self, x: Array) -> Array:
        rate = self.lora.dropout
        return jnp.where(draw_kept(self.keys, self.place, rate, x.shape[1:]), x / (1 - rate), 0)


def for_chunk(module: Module, number: Int[Array, ""]) -> Module:
    """Return the module with separate LoRA dropout masks for this chunk of a sequence."""

    def moved(node: object) -> object:
        return replace(node, place=node.place + (number << 20)) if isinstance(node, _DropoutLora) else node

    return jax.tree.map(moved, module)


def with_lora_dropout(block: Module, keys: UInt32[Array, "batch 2"] | None, layer: Int[Array, ""]) -> Module:
    """Return the block, with adapters that draw their dropout from `keys`."""
    if keys is None:
        return block
    numbers = count()

    def wrapped(node: object) -> object:
        if not isinstance(node, Lora):
            return node
        number = next(numbers)
        return _DropoutLora(node, keys, (layer << 10) + number) if node.dropout else node

    return jax.tree.map(wrapped, block, is_leaf=lambda node: isinstance(node, Lora))


class LoraBank(nnx.Module):
    """All served adapters of one layer, as in `JoinedFactors`, in the dtype that products round them to anyway."""

    def __init__(self, weight: nnx.Variable, ranks: tuple[int, ...], dtype: DTypeLike) -> None:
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
    adapter_ids: Ids

    def add(self, x: Float[Array, "batch seq in"], product: Float[Array, "batch seq out"], runtime: Runtime) -> Array:
        factors = JoinedFactors(self.bank.a.get_value(), self.bank.b.get_value(), self.bank.ranks)
        return add_adapters(product, x, self.adapter_ids, factors, runtime)


def with_adapter_ids(block: Module, adapter_ids: Ids | None) -> Module:
    """Return the block, with banks that apply each token's adapter."""
    if adapter_ids is None:
        return block

    def routed(node: object) -> object:
        return _RoutedBank(node, adapter_ids) if isinstance(node, LoraBank) else node

    return jax.tree.map(routed, block, is_leaf=lambda node: isinstance(node, LoraBank))


class TokenRows(nnx.Module):
    """Trainable `values` that replace the rows `ids` of a weight. The base model's rows stay unchanged."""

    def __init__(self, weight: nnx.Variable, ids: tuple[int, ...]) -> None:
        self.ids = ids
        shape = len(ids), weight.get_value().shape[-1]
        self.values = declare(shape, jnp.float32, ("vocab", "embed"), "zeros", nnx.LoRAParam)

    def in_lookup(self, ids: Int[Array, "..."], rows: Float[Array, "... embed"]) -> Float[Array, "... embed"]:
        order = np.argsort(self.ids)
        ascending = jnp.asarray(np.sort(self.ids))
        places = jnp.searchsorted(ascending, ids).clip(max=len(order) - 1)
        trained = self.values.get_value()[jnp.asarray(order)[places]]
        return jnp.where((ascending[places] == ids)[..., None], trained, rows)

    def in_logits(self, x: Float[Array, "... embed"], logits: Float[Array, "... vocab"], runtime: Runtime) -> Array:
        trained = matmul(x, [self.values.get_value()], self.values.axes, runtime)[0]
        return logits.at[..., np.array(self.ids)].set(trained, unique_indices=True)
