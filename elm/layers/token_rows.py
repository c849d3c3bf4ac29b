"""Rows of a token table or a head that train while the others do not."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from elm.layers.weights import declare
from elm.ops.matmul.products import matmul
from elm.ops.runtime import Runtime


class TokenRows(nnx.Module):
    """`values` take the place of the weight's rows `ids`, which stay as they are for the model without its adapter."""

    def __init__(self, weight: nnx.Variable, ids: tuple[int, ...]) -> None:
        self.ids = ids
        shape = len(ids), weight.get_value().shape[-1]
        self.values = declare(shape, jnp.float32, ("vocab", "embed"), "zeros", nnx.LoRAParam)

    def in_lookup(self, ids: Int[Array, "..."], rows: Float[Array, "... embed"]) -> Float[Array, "... embed"]:
        order = np.argsort(self.ids)
        ascending = jnp.asarray(np.sort(self.ids))
        places = jnp.searchsorted(ascending, ids).clip(max=len(order) - 1)
        own = self.values.get_value()[jnp.asarray(order)[places]]
        return jnp.where((ascending[places] == ids)[..., None], own, rows)

    def in_logits(self, x: Float[Array, "... embed"], logits: Float[Array, "... vocab"], runtime: Runtime) -> Array:
        own = matmul(x, [self.values.get_value()], self.values.axes, runtime)[0]
        return logits.at[..., np.array(self.ids)].set(own, unique_indices=True)
