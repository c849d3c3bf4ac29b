"""Linear layers, with or without a low-rank adapter, and token tables."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from elm.layers.weights import declare
from elm.ops.matmul import matmul
from elm.ops.residuals import keep
from elm.ops.runtime import Runtime
from elm.parallel.layout import Axes


class Linear(nnx.Module):
    def __init__(
        self, inputs: int, outputs: int, axes: Axes, runtime: Runtime, *, std: float, bias: bool = False
    ) -> None:
        """`axes` name the outputs and then the inputs."""
        self.runtime = runtime
        self.weight = declare((outputs, inputs), runtime.param_dtype, axes, std)
        self.bias = nnx.data(declare((outputs,), runtime.param_dtype, axes[:1], "zeros") if bias else None)
        self.lora: Lora | None = nnx.data(None)

    def __call__(self, x: Float[Array, "... in"]) -> Float[Array, "... out"]:
        return keep(self.in_fp32(x).astype(self.runtime.dtype))

    def in_fp32(self, x: Float[Array, "... in"]) -> Float[Array, "... out"]:
        y = matmul(x, self.weight.get_value(), self.runtime)
        if self.lora is not None:
            y += self.lora(x, self.runtime)
        return y if self.bias is None else y + self.bias.get_value()


class Lora(nnx.Module):
    """Adds `scale * b @ a` to a linear layer's weight. It is kept in fp32, whatever the weight is."""

    def __init__(self, linear: Linear, rank: int, scale: float) -> None:
        *stack, outputs, inputs = linear.weight.get_value().shape
        output_axis, input_axis = linear.weight.axes
        self.scale = scale
        self.a = declare((*stack, rank, inputs), jnp.float32, (None, input_axis), "fan_in", nnx.LoRAParam)
        self.b = declare((*stack, outputs, rank), jnp.float32, (output_axis, None), "zeros", nnx.LoRAParam)

    def __call__(self, x: Float[Array, "... in"], runtime: Runtime) -> Float[Array, "... out"]:
        return matmul(matmul(x, self.a.get_value(), runtime) * self.scale, self.b.get_value(), runtime)


class Embedding(nnx.Module):
    def __init__(self, rows: int, size: int, runtime: Runtime, *, std: float) -> None:
        self.runtime = runtime
        self.weight = declare((rows, size), runtime.param_dtype, ("vocab", "embed"), std)

    def __call__(self, ids: Int[Array, "..."]) -> Float[Array, "... embed"]:
        return self.weight.get_value()[ids].astype(jnp.float32)

    def in_fp32(self, x: Float[Array, "... embed"]) -> Float[Array, "... vocab"]:
        """The table as a tied output head."""
        return matmul(x, self.weight.get_value(), self.runtime)
