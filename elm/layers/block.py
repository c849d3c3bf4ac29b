"""One layer: a mixer and a feed-forward part, each added to the residual stream."""

from dataclasses import dataclass
from typing import Any

import jax
from flax import nnx
from jaxtyping import Array, Float

from elm.layers.cost import Cost
from elm.layers.inputs import LayerContext, States
from elm.layers.mixer import MixerSpec
from elm.layers.mlp import FeedForwardSpec
from elm.layers.norm import Norm, NormSpec, normed, optional_norm
from elm.layers.per_layer import PerLayerGate, PerLayerSpec
from elm.layers.router import Load
from elm.layers.weights import Buffer, declare
from elm.ops.runtime import Runtime


@dataclass(frozen=True)
class Norms:
    """Where a part of a block is normalised."""

    input: NormSpec | None = None
    output: NormSpec | None = None
    after_sum: bool = False
    """Whether `output` takes the residual stream with the part added, and not the part alone."""


@dataclass(frozen=True, kw_only=True)
class BlockSpec:
    mixer: MixerSpec
    mixer_norms: Norms
    feed_forward: FeedForwardSpec
    feed_forward_norms: Norms
    cross_attention: MixerSpec | None = None
    """It comes after the mixer, and is normalised like it."""
    parallel_residual: bool = False
    """The mixer and the feed-forward part both read the block's input."""
    residual_scale: float = 1
    per_layer: PerLayerSpec | None = None
    output_scale: bool = False
    """The block's output is multiplied by a stored number."""

    @property
    def mixers(self) -> tuple[MixerSpec, ...]:
        return (self.mixer,) if self.cross_attention is None else (self.mixer, self.cross_attention)

    def cost(self, length: int) -> Cost:
        own = self.feed_forward.cost() + (self.per_layer.cost() if self.per_layer else Cost())
        return sum((mixer.cost(length) for mixer in self.mixers), own)

    def build(self, runtime: Runtime, init_std: float) -> "Block":
        return Block(self, runtime, init_std)


class Block(nnx.Module):
    """The names of its modules are keys of stored runs and of families' `names`, and so must stay."""

    def __init__(self, spec: BlockSpec, runtime: Runtime, init_std: float) -> None:
        def norm(own: NormSpec | None) -> Any:
            return optional_norm(own, spec.mixer.hidden_size, runtime)

        self.spec, self.runtime = spec, runtime
        for mixer in spec.mixers:
            setattr(self, mixer.name, mixer.build(runtime, init_std))
        self.attention_norm = norm(spec.mixer_norms.input)
        self.attention_output_norm = norm(spec.mixer_norms.output)
        self.cross_norm = norm(spec.mixer_norms.input if spec.cross_attention else None)
        self.cross_output_norm = norm(spec.mixer_norms.output if spec.cross_attention else None)
        self.mlp = spec.feed_forward.build(runtime, init_std)
        self.mlp_norm = norm(spec.feed_forward_norms.input)
        self.mlp_output_norm = norm(spec.feed_forward_norms.output)
        self.per_layer: Any = nnx.data(PerLayerGate(spec.per_layer, runtime, init_std) if spec.per_layer else None)
        self.output_scale = nnx.data(
            declare((1,), runtime.param_dtype, (None,), "ones", Buffer) if spec.output_scale else None
        )

    def __call__(
        self, x: Float[Array, "batch seq embed"], context: LayerContext, states: States
    ) -> tuple[Float[Array, "batch seq embed"], States, Load | None]:
        spec, constrain = self.spec, self.runtime.layout.constrain
        start = constrain(x, "batch", "seq", None)
        change, states = self._mix(spec.mixer, normed(start, self.attention_norm), context, states)
        x = constrain(self._add(start, change, self.attention_output_norm, spec.mixer_norms), "batch", "seq", None)
        if spec.cross_attention is not None:
            change, states = self._mix(spec.cross_attention, normed(x, self.cross_norm), context, states)
            x = self._add(x, change, self.cross_output_norm, spec.mixer_norms)
        with jax.named_scope("feed_forward"):
            inputs = normed(start if spec.parallel_residual else x, self.mlp_norm)
            change, load = self.mlp(inputs, context.shared.inputs.segment_ids)
        x = self._add(x, change, self.mlp_output_norm, spec.feed_forward_norms)
        if context.shared.per_layer is not None:
            with jax.named_scope("per_layer"):
                x += self.per_layer(x, context.shared.per_layer[:, :, context.layer])
        return x if self.output_scale is None else x * self.output_scale.get_value(), states, load

    def _mix(self, mixer: MixerSpec, x: Array, context: LayerContext, states: States) -> tuple[Array, States]:
        key = mixer.state.key
        with jax.named_scope(mixer.name):
            output, state = getattr(self, mixer.name)(x, context, states.get(key))
        return output, states | {key: state} if key in states else states

    def _add(self, x: Array, change: Array, norm: Norm | None, norms: Norms) -> Array:
        if norms.after_sum:
            return normed(x + change, norm)
        change, scale = normed(change, norm), self.spec.residual_scale
        return x + (change if scale == 1 else change.astype(x.dtype) * scale)
