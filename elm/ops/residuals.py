"""What a block keeps for its backward pass. All else, norms and activations above all, is cheap to compute again."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

KEPT_ONLY = jax.checkpoint_policies.save_only_these_names("kept")


@jax.custom_jvp
def keep(x: Array) -> Array:
    # As integers: to store one layer's 16-bit floats, XLA's CPU back end converts the stack of all layers, twice.
    return checkpoint_name(x.view(jnp.uint16) if x.dtype.itemsize == 2 else x, "kept").view(x.dtype)


@keep.defjvp
def _keep_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return keep.fun(primals[0]), tangents[0]
