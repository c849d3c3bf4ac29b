"""Products of activations and weights stored [out, in], as Hugging Face stores them."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float

from elm.ops.common import contract
from elm.ops.matmul import accelerator, cpu
from elm.ops.matmul.stored import (
    Indexed,
    Sliced,
    Stored,
    dense,
    dividing_shape,
    in_place,
    in_stored_order,
    is_large,
    is_reordered,
    is_stored,
    packed_input_gradient,
    storage,
)
from elm.ops.runtime import Runtime
from elm.parallel.mesh import Axes
from elm.quant.packed import Packed

Kernel = Callable[[Array, Sequence[Stored]], list[Array]]
Trainable = list[Array | None]
"""For each weight, the array that takes its gradient."""


def matmul(
    x: Float[Array, "... in"], weights: Sequence[Stored], axes: Axes, runtime: Runtime, rounded: bool = False
) -> list[Array]:
    """Multiply by each weight in the runtime's dtype, and return the fp32 sums. The weights share their `axes`.

    If the caller will have them `rounded` to that dtype at once, an accelerator writes half the bytes.
    """
    if len({_kind(weight) for weight in weights}) > 1 or any(map(is_reordered, weights)):
        pairs = (in_stored_order(x, weight) for weight in weights)
        return [matmul(features, [weight], axes, runtime, rounded)[0] for features, weight in pairs]
    values = [weight.value if isinstance(weight, Sliced) else weight for weight in weights]
    trainable = [value if isinstance(value, Array) else None for value in values]
    return _products(
        x.astype(runtime.activation_dtype), list(map(in_place, weights)), trainable, axes, runtime, rounded
    )


def _kind(weight: Stored) -> Hashable:
    """One call of a kernel takes weights of one kind."""
    stored = storage(weight)
    return stored.scheme if isinstance(stored, Packed) else cpu.encoding(weight)


def reference(x: Array, weights: Sequence[Stored], runtime: Runtime, narrow: bool = False) -> list[Array]:
    return [_in_xla("...i,oi->...o", x, dense(weight), runtime, narrow).astype(jnp.float32) for weight in weights]


def _in_xla(spec: str, a: Array, b: Array, runtime: Runtime, narrow: bool) -> Array:
    """A `narrow` result is about to be rounded, or to be summed across devices."""
    dtype = runtime.exchange_dtype if narrow else jnp.float32
    return contract(spec, a.astype(runtime.dtype), b.astype(runtime.dtype), runtime.precision, dtype)


def _tp_ways(axis: str | None, runtime: Runtime) -> int:
    return 1 if axis in (None, "embed") else runtime.layout.ways(str(axis))


def _kernel(weights: Sequence[Stored], runtime: Runtime) -> Kernel | None:
    # Across devices XLA does better with plain weights, since it overlaps their exchange with the work.
    worthwhile = runtime.layout.mesh.size == 1 or is_stored(weights[0])
    if runtime.cpu_kernels and worthwhile and cpu.encoding(weights[0]):
        return partial(cpu.matmul, in_bf16=runtime.dtype == jnp.bfloat16, in_int8=runtime.int8_activations)
    if runtime.use_kernel and runtime.layout.platform != "cpu" and isinstance(storage(weights[0]), Packed):
        return partial(accelerator.matmul, runtime=runtime)
    return None


def _on_shards(kernel: Kernel, x: Array, weights: list[Stored], axes: Axes, runtime: Runtime) -> list[Array]:
    """Each device multiplies its tensor-parallel part, after gathering what fsdp has split."""
    layout = runtime.layout
    axes = tuple(None if axis == "embed" else axis for axis in axes)
    outputs, inputs = zip(*(layout.spec(axes, dividing_shape(weight)) for weight in weights), strict=True)
    tokens = layout.spec(("batch", "seq", *[None] * x.ndim)[: x.ndim - 1], x.shape[:-1])

    def spec(output: tuple[str, ...] | None, part: Array) -> PartitionSpec:
        return PartitionSpec(*(*[None] * part.ndim, output, inputs[0])[2:]) if part.ndim else PartitionSpec()

    def multiply(x: Array, weights: list[Stored]) -> list[Array]:
        products = list(kernel(x, weights))
        if not inputs[0]:
            return products
        return [
            jax.lax.psum(product.astype(runtime.exchange_dtype), inputs[0]).astype(jnp.float32) for product in products
        ]

    parts = [jax.tree.map(partial(spec, output), weight) for output, weight in zip(outputs, weights, strict=True)]
    results = [PartitionSpec(*tokens, output) for output in outputs]
    return layout.on_shards(multiply, (PartitionSpec(*tokens, inputs[0]), parts), results)(x, weights)


# Left to itself, autodiff would multiply the fp32 cotangent as it is, at half the speed or less.
@partial(jax.custom_vjp, nondiff_argnums=(3, 4, 5))
def _products(
    x: Array, weights: list[Stored], _: Trainable, axes: Axes, runtime: Runtime, rounded: bool
) -> list[Array]:
    kernel = _kernel(weights, runtime)
    if kernel is None:
        return reference(x, weights, runtime, rounded or _tp_ways(axes[1], runtime) > 1)
    return _on_shards(kernel, x, weights, axes, runtime)


def _forward(
    x: Array, weights: list[Stored], trainable: Trainable, axes: Axes, runtime: Runtime, rounded: bool
) -> tuple[list[Array], tuple]:
    used = [_gathered(weight, axes, runtime) for weight in weights]
    # These empty arrays tell the backward pass the dtypes of the weights' gradients.
    like = [None if weight is None else jnp.zeros(0, weight.dtype) for weight in trainable]
    return _products.fun(x, used, trainable, axes, runtime, rounded), (x, used, like)


def _gathered(weight: Stored, axes: Axes, runtime: Runtime) -> Stored:
    """All-gather a weight over fsdp. A recomputed layer then does so once for its forward and backward products."""
    layout = runtime.layout
    if layout.platform == "cpu" or layout.ways("embed") == 1 or not layout.shard_weights or isinstance(weight, Indexed):
        return weight
    kept = layout.spec(tuple(None if axis == "embed" else axis for axis in axes), dividing_shape(weight))
    # Round the weight while it is still split, or XLA may gather it in fp32.
    narrow = weight if isinstance(weight, Packed) else layout.constrain(weight.astype(runtime.dtype), *axes)
    return jax.tree.map(lambda part: layout.constrain_to(part, kept), narrow)


def _backward(
    axes: Axes, runtime: Runtime, _: bool, saved: tuple, cotangents: list[Array]
) -> tuple[Array, None, Trainable]:
    x, weights, like = saved
    on_one_cpu = runtime.cpu_kernels and runtime.layout.mesh.size == 1
    if on_one_cpu and cpu.has_gradients(weights):
        dx = cpu.input_gradient(cotangents, weights, runtime.dtype == jnp.bfloat16)
        d_weights = cpu.weight_gradients(x, cotangents, runtime.dtype == jnp.bfloat16)
    else:
        pairs = zip(cotangents, weights, strict=True)
        dx = jnp.asarray(sum(_input_gradient(dy, weight, axes, runtime, len(weights) == 1) for dy, weight in pairs))
        d_weights = [_weight_gradient(dy, x, axes, runtime) for dy in cotangents]
    typed = [None if empty is None else dw.astype(empty.dtype) for dw, empty in zip(d_weights, like, strict=True)]
    return dx.astype(x.dtype), None, typed


def _weight_gradient(dy: Array, x: Array, axes: Axes, runtime: Runtime) -> Array:
    layout = runtime.layout
    gradient = _in_xla("...o,...i->oi", dy, x, runtime, layout.ways("batch") * layout.ways("seq") > 1)
    return layout.constrain(gradient, *axes) if layout.shard_weights else gradient


def _input_gradient(dy: Array, weight: Stored, axes: Axes, runtime: Runtime, rounded: bool) -> Array:
    ways = _tp_ways(axes[0], runtime)
    if isinstance(weight, Packed) and is_large(weight) and ways == 1:
        return packed_input_gradient(dy.astype(runtime.dtype), weight, runtime.precision)
    return _in_xla("...o,oi->...i", dy, dense(weight), runtime, rounded or ways > 1)


_products.defvjp(_forward, _backward)
