"""Dropout. Each row has a key of its own, so the draws depend on neither the mesh nor the microbatches."""

from dataclasses import fields

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, UInt32

from elm.layers.inputs import Inputs
from elm.ops.runtime import DropoutRates, Runtime

_SITES = [field.name for field in fields(DropoutRates)]
# Adapters number their draws upward from 0.
_FIRST_PLACE = 1 << 30


def draw_kept(
    keys: UInt32[Array, "batch 2"], place: ArrayLike, rate: float, shape: tuple[int, ...]
) -> Bool[Array, "batch ..."]:
    def draw(words: Array) -> Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(words, impl="threefry2x32"), place)
        return jax.random.bernoulli(key, 1 - rate, shape)

    return jax.vmap(draw)(keys)


class Dropout:
    """The model's own dropout, in one layer or outside the layers. A site is a field of `DropoutRates`."""

    def __init__(self, runtime: Runtime, inputs: Inputs, layer: Array | int = 0) -> None:
        self._rates, self._keys, self._layer = runtime.dropout, inputs.dropout_keys, layer

    def is_on(self, site: str) -> bool:
        return self._keys is not None and getattr(self._rates, site) > 0

    def __call__(self, site: str, x: Float[Array, "batch ..."], *, cross: bool = False) -> Array:
        """Apply dropout. `cross` gives cross-attention other masks than self-attention."""
        scales = self.scales(site, x.shape[1:], cross=cross)
        return x if scales is None else x * scales

    def scales(self, site: str, shape: tuple[int, ...], *, cross: bool = False) -> Float[Array, "batch ..."] | None:
        """Return 0 where a value is dropped, and 1 / (1 - rate) elsewhere."""
        if self._keys is None or not self.is_on(site):
            return None
        rate = getattr(self._rates, site)
        place = _FIRST_PLACE + (self._layer * len(_SITES) + _SITES.index(site)) * 2 + cross
        return jnp.where(draw_kept(self._keys, place, rate, shape), jnp.float32(1 / (1 - rate)), 0)
