"""The product of activations and a weight stored [out, in], as Hugging Face stores it."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from elm.ops.runtime import Runtime


def matmul(x: Float[Array, "... in"], weight: Float[Array, "out in"], runtime: Runtime) -> Float[Array, "... out"]:
    """Multiply in the runtime's dtype, and return the fp32 sums."""
    return _product(x.astype(runtime.dtype), weight, runtime)


def contract(spec: str, a: Array, b: Array, precision: str) -> Array:
    """An einsum with fp32 sums. On a CPU nothing else reaches the bf16 units."""
    return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=jnp.float32)


# Left to itself, autodiff would multiply the fp32 cotangent as it is, at half the speed or less.
@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _product(x: Array, weight: Array, runtime: Runtime) -> Array:
    return contract("...i,oi->...o", x, weight.astype(x.dtype), runtime.precision)


def _product_forward(x: Array, weight: Array, runtime: Runtime) -> tuple[Array, tuple[Array, Array]]:
    return _product(x, weight, runtime), (x, weight)


def _product_backward(runtime: Runtime, saved: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    x, weight = saved
    cotangent = cotangent.astype(x.dtype)
    dx = contract("...o,oi->...i", cotangent, weight.astype(x.dtype), runtime.precision)
    if runtime.layout.platform == "cpu":
        # jax 0.10 misses the bf16 units when both sides contract their first axis; the barrier keeps the transpose.
        flipped = jax.lax.optimization_barrier(cotangent.reshape(-1, weight.shape[0]).T)
        dw = contract("ot,ti->oi", flipped, x.reshape(-1, weight.shape[1]), runtime.precision)
    else:
        dw = contract("...o,...i->oi", cotangent, x, runtime.precision)
    return dx.astype(x.dtype), dw.astype(weight.dtype)


_product.defvjp(_product_forward, _product_backward)
