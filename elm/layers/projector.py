"""From a tower's patches to a text model's tokens."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from elm.layers.linear import Linear
from elm.layers.mlp import ACTIVATIONS, check_activation
from elm.layers.norm import NormSpec, normed, optional_norm
from elm.layers.vision import PlainProjection
from elm.layers.weights import Buffer, declare
from elm.ops.runtime import Runtime


@dataclass(frozen=True, kw_only=True)
class ProjectorSpec:
    hidden_size: int
    """The tower's."""
    merge: int = 1
    """One token is made of `merge` by `merge` patches."""
    merging: Literal["joined", "interleaved", "mean"] = "joined"
    """`interleaved` joins them feature by feature."""
    scale: float = 1
    standardized: bool = False
    """Each merged feature is shifted and scaled by stored numbers."""
    norm: NormSpec | None = None
    norm_after_merge: bool = False
    sizes: tuple[int, ...]
    """The outputs of each layer. The activation comes before the last."""
    biases: tuple[bool, ...]
    activation: str | None = None
    plain: bool = False
    """Whether its layers are `PlainProjection`s."""

    def __post_init__(self) -> None:
        if self.activation is not None:
            check_activation(self.activation)

    @property
    def merged_size(self) -> int:
        return self.hidden_size * (1 if self.merging == "mean" else self.merge**2)


class Projector(nnx.Module):
    def __init__(self, spec: ProjectorSpec, runtime: Runtime, std: float) -> None:
        def layer(inputs: int, outputs: int, bias: bool) -> Any:
            if spec.plain:
                return PlainProjection(inputs, outputs, runtime, std=std, bias=bias)
            return Linear(inputs, outputs, (None, "embed"), runtime, std=std, bias=bias)

        def stored(start: Any) -> Any:
            shape = (spec.merged_size,)
            return nnx.data(declare(shape, runtime.param_dtype, (None,), start, Buffer) if spec.standardized else None)

        self.spec = spec
        self.shift, self.gain = stored("zeros"), stored("ones")
        self.norm = optional_norm(spec.norm, spec.merged_size if spec.norm_after_merge else spec.hidden_size, runtime)
        shapes = pairwise((spec.merged_size, *spec.sizes))
        self.steps = nnx.List([layer(*shape, bias) for shape, bias in zip(shapes, spec.biases, strict=True)])

    @jax.named_scope("projector")
    def __call__(self, x: Float[Array, "rows patches tower"]) -> Float[Array, "rows tokens embed"]:
        spec = self.spec
        x = x if spec.norm_after_merge else normed(x, self.norm)
        x = x.reshape(len(x), -1, spec.merge**2, spec.hidden_size)
        if spec.merging == "interleaved":
            x = x.swapaxes(2, 3)
        x = spec.scale * (x.mean(2) if spec.merging == "mean" else x.reshape(*x.shape[:2], -1))
        if spec.standardized:
            x = (x - self.shift.get_value()) * self.gain.get_value()
        x = normed(x, self.norm) if spec.norm_after_merge else x
        *first, last = self.steps
        for step in first:
            x = step(x).astype(jnp.float32)
        return last(x if spec.activation is None else ACTIVATIONS[spec.activation](x)).astype(jnp.float32)
