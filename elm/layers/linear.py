"""Linear layers, plain or quantized, with or without a low-rank adapter, and token tables."""

from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from elm.layers.weights import declare
from elm.ops.matmul import matmul
from elm.ops.residuals import keep
from elm.ops.runtime import Runtime
from elm.ops.stored import Indexed, Stored, dense
from elm.parallel.layout import Axes
from elm.quant.packed import Scheme, simulate


class Matrix(nnx.Module):
    """A weight that may be packed, or rounded in each pass as if it were."""

    quantizable = False
    """Whether `quantization.pattern` may choose it."""
    transposed = False
    """Whether checkpoints store it as [in, out]."""

    def __init__(self, shape: tuple[int, ...], axes: Axes, runtime: Runtime, std: float) -> None:
        self.runtime = runtime
        self.weight = declare(shape, runtime.param_dtype, axes, std)
        self.simulated: Scheme | None = None

    def stored(self) -> Stored:
        weight = self.weight.get_value()
        return weight if self.simulated is None else simulate(dense(weight), self.simulated)

    def in_fp32(self, x: Float[Array, "... in"]) -> Float[Array, "... out"]:
        return self.finish(x, matmul(x, [self.stored()], self.weight.axes, self.runtime)[0])

    def finish(self, x: Float[Array, "... in"], product: Float[Array, "... out"]) -> Float[Array, "... out"]:
        return product


class Linear(Matrix):
    quantizable = True

    def __init__(
        self,
        inputs: int,
        outputs: int,
        axes: Axes,
        runtime: Runtime,
        *,
        std: float,
        bias: bool = False,
        transposed: bool = False,
    ) -> None:
        """`axes` name the outputs and then the inputs."""
        super().__init__((outputs, inputs), axes, runtime, std)
        self.transposed = transposed
        self.bias = nnx.data(declare((outputs,), runtime.param_dtype, axes[:1], "zeros") if bias else None)
        self.lora: Lora | None = nnx.data(None)

    def __call__(self, x: Float[Array, "... in"]) -> Float[Array, "... out"]:
        return project(x, [self])[0]

    def finish(self, x: Float[Array, "... in"], product: Float[Array, "... out"]) -> Float[Array, "... out"]:
        if self.lora is not None:
            product += self.lora(x, self.runtime)
        return product if self.bias is None else product + self.bias.get_value()


def project(x: Float[Array, "... in"], linears: Sequence[Linear]) -> list[Float[Array, "... out"]]:
    """Apply layers that have the same logical axes to one input. A kernel then reads that input once."""
    first, runtime = linears[0], linears[0].runtime
    products = matmul(x, [linear.stored() for linear in linears], first.weight.axes, runtime)
    outputs = [
        linear.finish(x, y).astype(runtime.activation_dtype) for linear, y in zip(linears, products, strict=True)
    ]
    generating = isinstance(first.weight.get_value(), Indexed)
    return outputs if generating else [keep(y, runtime.dtype) for y in outputs]


class Lora(nnx.Module):
    """Adds `scale * b @ a` to a linear layer's weight. It is kept in fp32, whatever the weight is."""

    def __init__(self, linear: Linear, rank: int, scale: float) -> None:
        *stack, outputs, inputs = linear.weight.get_value().shape
        output_axis, input_axis = linear.weight.axes
        self.scale = scale
        self.a = declare((*stack, rank, inputs), jnp.float32, (None, input_axis), "fan_in", nnx.LoRAParam)
        self.b = declare((*stack, outputs, rank), jnp.float32, (output_axis, None), "zeros", nnx.LoRAParam)

    def __call__(self, x: Float[Array, "... in"], runtime: Runtime) -> Float[Array, "... out"]:
        inner = keep(matmul(x, [self.a.get_value()], self.a.axes, runtime)[0] * self.scale, runtime.dtype)
        return matmul(inner, [self.b.get_value()], self.b.axes, runtime)[0]


class Embedding(Matrix):
    """A table of tokens. `in_fp32` makes it a tied output head."""

    def __init__(self, rows: int, size: int, runtime: Runtime, *, std: float) -> None:
        super().__init__((rows, size), ("vocab", "embed"), runtime, std)

    def __call__(self, ids: Int[Array, "..."]) -> Float[Array, "... embed"]:
        rows = dense(self.weight.get_value()[ids]).astype(jnp.float32)
        return rows if self.simulated is None else simulate(rows, self.simulated)
