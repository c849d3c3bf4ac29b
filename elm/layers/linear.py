"""Linear layers and embeddings, which may be quantized and may have a LoRA adapter."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from elm.layers.lora import Lora, TokenRows, low_rank_product
from elm.layers.weights import Buffer, Constant, declare
from elm.ops.lookup import look_up_rows
from elm.ops.matmul.products import matmul
from elm.ops.matmul.stored import Indexed, Sliced, Stored, dense
from elm.ops.runtime import Runtime
from elm.ops.scopes import keep
from elm.parallel.mesh import Axes
from elm.quant.packed import Packed, Scheme, simulate


class Matrix(nnx.Module):
    """A weight that may be packed, or rounded in each pass as if it were."""

    quantizable = False
    """Whether `quantization.pattern` may choose it."""
    observer: Callable[..., object] | None = None
    """Calibration sets this in a traced copy of the module, and it is called with the inputs."""
    adapter_a: Any = None
    adapter_b: Any = None
    adapter_gain: Any = None
    """A checkpoint may keep a fixed adapter beside a packed weight, which then stands for `gain * weight + b @ a`."""

    def __init__(self, shape: tuple[int, ...], axes: Axes, runtime: Runtime, std: float) -> None:
        self.runtime = runtime
        self.weight = declare(shape, runtime.param_dtype, axes, std)
        self.simulated: Scheme | None = None
        self.lora: Lora | None = nnx.data(None)
        self.token_rows: TokenRows | None = nnx.data(None)

    def stored(self) -> Stored:
        weight = self.weight.get_value()
        return weight if self.simulated is None else simulate(dense(weight), self.simulated)

    def declare_fixed_adapter(self, rank: int, *, has_gain: bool) -> None:
        *stack, outputs, inputs = self.weight.get_value().shape
        *experts, output_axis, input_axis = self.weight.axes

        def buffer(shape: tuple[int, ...], axes: Axes) -> nnx.Param:
            return nnx.data(declare((*stack, *shape), jnp.float32, (*experts, *axes), "zeros", Buffer))

        self.adapter_a = buffer((rank, inputs), (None, input_axis))
        self.adapter_b = buffer((outputs, rank), (output_axis, None))
        if has_gain:
            self.adapter_gain = buffer((outputs,), (output_axis,))

    def unpacked(self) -> Float[Array, "out in"]:
        """Return the values that the checkpoint's weight stands for, without `lora`."""
        weight = dense(self.stored())
        if self.adapter_a is None:
            return weight
        a, b = (dense(factor.get_value()) for factor in (self.adapter_a, self.adapter_b))
        gain = 1 if self.adapter_gain is None else self.adapter_gain.get_value()[:, None]
        return gain * weight + jnp.matmul(b, a, precision="highest")

    def product(self, x: Float[Array, "... in"]) -> Float[Array, "... out"]:
        """Return `x @ self.unpacked().T`, without bias or `lora`."""
        return self._with_fixed_adapter(x, self._stored_product(x))

    def in_fp32(self, x: Float[Array, "... in"]) -> Float[Array, "... out"]:
        return self.finish(x, self._stored_product(x))

    def _stored_product(self, x: Float[Array, "... in"]) -> Float[Array, "... out"]:
        return matmul(x, [self.stored()], self.weight.axes, self.runtime)[0]

    def _with_fixed_adapter(self, x: Float[Array, "... in"], product: Float[Array, "... out"]) -> Array:
        if self.adapter_a is None:
            return product
        if self.adapter_gain is not None:
            product = product * self.adapter_gain.get_value()
        return product + low_rank_product(x, self.adapter_a, self.adapter_b, 1.0, self.runtime)

    def finish(self, x: Float[Array, "... in"], product: Float[Array, "... out"]) -> Float[Array, "... out"]:
        """Turn the product with the stored weight into the layer's output, by adding adapters and any bias."""
        if self.observer is not None:
            self.observer(x)
        product = self._with_fixed_adapter(x, product)
        if self.lora is not None:
            product = self.lora.adapt(x, product, self)
        return product if self.token_rows is None else self.token_rows.in_logits(x, product, self.runtime)


class Bounds(nnx.Module):
    def __init__(self, runtime: Runtime) -> None:
        def bound(value: float) -> nnx.Param:
            return declare((), runtime.param_dtype, (), Constant(value), Buffer)

        self.input_min, self.input_max = bound(-math.inf), bound(math.inf)
        self.output_min, self.output_max = bound(-math.inf), bound(math.inf)

    def around(self, linear: "Linear", x: Array) -> Array:
        y = _project(x.clip(self.input_min.get_value(), self.input_max.get_value()), [linear])[0]
        return y.clip(self.output_min.get_value(), self.output_max.get_value()).astype(y.dtype)


class Linear(Matrix):
    quantizable = True
    default_target = True
    """Whether LoRA adapts it in a block, where `target_modules` is not set."""
    bounds: Any = None
    bank: Any = None
    """A `LoraBank`, in an engine with `inference.adapters`."""
    in_stack: Indexed | None = None
    """The stacked weight and this layer's index, in a scan on the CPU kernels."""

    def __init__(
        self, inputs: int, outputs: int, axes: Axes, runtime: Runtime, *, std: float, bias: bool = False
    ) -> None:
        """`axes` name the outputs and then the inputs."""
        super().__init__((outputs, inputs), axes, runtime, std)
        self.bias = nnx.data(declare((outputs,), runtime.param_dtype, axes[:1], "zeros") if bias else None)

    def stored(self) -> Stored:
        if self.in_stack is None or self.simulated is not None:
            return super().stored()
        return Sliced(self.in_stack.stack, self.in_stack.layer, self.weight.get_value())

    def __call__(self, x: Float[Array, "... in"]) -> Float[Array, "... out"]:
        return project(x, [self])[0]

    def finish(self, x: Float[Array, "... in"], product: Float[Array, "... out"]) -> Float[Array, "... out"]:
        product = super().finish(x, product)
        if self.bank is not None:
            product = self.bank.add(x, product, self.runtime)
        return product if self.bias is None else product + self.bias.get_value()

    def merged(self) -> Float[Array, "out in"]:
        """Return the dense weight with its adapter added, for a product other than `x @ weight.T`."""
        return self.unpacked() if self.lora is None else self.lora.merged(self)


def project(x: Float[Array, "... in"], linears: Sequence[Linear]) -> list[Float[Array, "... out"]]:
    """Apply layers that have the same logical axes to one input. A kernel then reads that input once."""
    if linears[0].bounds is not None:
        return [linear.bounds.around(linear, x) for linear in linears]
    return _project(x, linears)


def _project(x: Array, linears: Sequence[Linear]) -> list[Array]:
    first, runtime = linears[0], linears[0].runtime
    additions = (part for one in linears for part in (one.adapter_a, one.lora, one.token_rows, one.bank, one.bias))
    is_final = all(part is None for part in additions)
    products = matmul(x, [linear.stored() for linear in linears], first.weight.axes, runtime, rounded=is_final)
    outputs = [
        linear.finish(x, y).astype(runtime.activation_dtype) for linear, y in zip(linears, products, strict=True)
    ]
    generating = isinstance(first.weight.get_value(), Indexed)
    return outputs if generating else [keep(y, runtime.dtype) for y in outputs]


def split_features(x: Array, sections: int | Sequence[int], runtime: Runtime) -> list[Array]:
    """Split into fp32 parts. Under `tp` the parts change devices, and do so in `exchange_dtype`."""
    if runtime.layout.ways("heads") > 1:
        x = x.astype(runtime.exchange_dtype)
    return [part.astype(jnp.float32) for part in jnp.split(x, sections, axis=-1)]


def scaled(x: Array, factor: float) -> Array:
    """Multiply in fp32, so that the factor is not rounded."""
    return x if factor == 1 else x.astype(jnp.float32) * factor


class Embedding(Matrix):
    """An embedding matrix. A tied lm_head calls its `in_fp32`."""

    def __init__(self, rows: int, size: int, runtime: Runtime, *, std: float) -> None:
        super().__init__((rows, size), ("vocab", "embed"), runtime, std)

    def __call__(self, ids: Int[Array, "..."]) -> Float[Array, "... embed"]:
        table = self.weight.get_value()
        if self.runtime.layout.platform == "cpu" and not isinstance(table, Packed) and table.dtype != jnp.float32:
            # In a loop of steps, XLA would convert the whole table to fp32 first, and not only these rows.
            table, ids = jax.lax.optimization_barrier((table, ids))
        is_batch = ids.ndim == 2 and not isinstance(table, Packed)
        rows = (look_up_rows(table, ids, self.runtime) if is_batch else dense(table[ids])).astype(jnp.float32)
        if self.simulated is not None:
            rows = simulate(rows, self.simulated)
        if self.lora is not None:
            rows = self.lora.adapt_rows(ids, rows, self)
        return rows if self.token_rows is None else self.token_rows.in_lookup(ids, rows)
