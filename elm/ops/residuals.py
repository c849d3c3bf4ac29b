"""What a block keeps for its backward pass. All else, norms and activations above all, is cheap to compute again."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name

KEPT_ONLY = jax.checkpoint_policies.save_only_these_names("kept")


def keep_residual(x: Array, dtype: np.dtype) -> Array:
    """`keep` for the forward rule of a custom gradient, which is not differentiated."""
    # As integers: to store one layer's 16-bit floats, XLA's CPU back end converts the stack of all layers, twice.
    bits = x.astype(dtype).view(jnp.uint16 if dtype.itemsize == 2 else dtype)
    return checkpoint_name(bits, "kept").view(dtype).astype(x.dtype)


# Rounds `x` to `dtype`, in which it is kept. The gradient passes as it is.
keep = jax.custom_jvp(keep_residual, nondiff_argnums=(1,))
keep.defjvp(lambda dtype, primals, tangents: (keep_residual(primals[0], dtype), tangents[0]))
