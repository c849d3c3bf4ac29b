"""Names in the compiled program: scopes for profiles and `elm plan`, and what the backward pass keeps."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array


def kernel_scope(name: str) -> AbstractContextManager[object]:
    """Mark the back end that was chosen for an operation."""
    return jax.named_scope(f"kernel={name}")


def flops_scope(flops: float) -> AbstractContextManager[object]:
    """State the FLOPs of one call of a kernel that is opaque to XLA."""
    return jax.named_scope(f"flops={round(flops)}")


def bytes_scope(size: float) -> AbstractContextManager[object]:
    """State how many bytes one call of a kernel reads and writes, if it takes only a part of its operands."""
    return jax.named_scope(f"bytes={round(size)}")


def trips_scope(trips: float) -> AbstractContextManager[object]:
    """State how often a data-dependent loop runs on a full batch. It must directly enclose the loop."""
    return jax.named_scope(f"trips={trips:.2f}")


def stand_in_scope(name: str) -> AbstractContextManager[object]:
    """Mark a call that replaces a kernel which cannot be compiled without its hardware."""
    return jax.named_scope(f"stand_in={name}")


def block_policy(remat: bool, offload: bool) -> Callable[..., Any]:
    """Keep a block's input and, without `remat`, what passed through `keep`. Offloading needs `block_input`."""
    by_name = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[] if remat else ["kept"],
        names_which_can_be_offloaded=["block_input"] if offload else [],
        offload_src="device",
        offload_dst="pinned_host",
    )

    def policy(primitive: Any, *inputs: Any, **params: Any) -> Any:
        # JAX's rule for cuDNN's attention gives its results no names.
        is_cudnn = primitive.name == "dot_product_attention_fwd_wrapper"
        return (is_cudnn and not remat) or by_name(primitive, *inputs, **params)

    return policy


def block_input(x: Array) -> Array:
    return checkpoint_name(x, "block_input")


def keep_residual(x: Array, dtype: np.dtype) -> Array:
    """Do as `keep` does, in the forward rule of a custom gradient, which is not differentiated."""
    # Keep integers: to store one layer's 16-bit floats, XLA's CPU back end converts the whole stack, twice.
    bits = x.astype(dtype).view(jnp.uint16 if dtype.itemsize == 2 else dtype)
    return checkpoint_name(bits, "kept").view(dtype).astype(x.dtype)


# Rounds `x` to `dtype`, in which it is kept. The gradient passes as it is.
keep = jax.custom_jvp(keep_residual, nondiff_argnums=(1,))
keep.defjvp(lambda dtype, primals, tangents: (keep_residual(primals[0], dtype), tangents[0]))
