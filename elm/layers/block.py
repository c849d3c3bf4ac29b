"""One layer: a mixer and a feed-forward part, each added to the residual stream."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from elm.layers.cost import Cost
from elm.layers.dropout import Dropout
from elm.layers.ffn.mlp import ACTIVATIONS, FeedForwardSpec, check_activation
from elm.layers.ffn.moe import Load
from elm.layers.inputs import LayerContext, States
from elm.layers.linear import Bounds, Embedding, Linear, scaled
from elm.layers.lora import for_chunk
from elm.layers.mixers import MixerSpec
from elm.layers.norm import Norm, NormSpec, normed, optional_norm
from elm.layers.weights import Buffer, declare
from elm.ops.common import Hidden, Ids
from elm.ops.rope import Rope
from elm.ops.runtime import Runtime
from elm.parallel.mesh import Layout

# This count is per device. Each chunk gathers or unpacks the weights again, which is cheap for so many tokens.
CHUNK_TOKENS = 8192


def chunk_count(rows: int, length: int, layout: Layout) -> int:
    tokens = -(-rows // layout.ways("batch")) * length // layout.ways("seq")
    return 1 if tokens < 2 * CHUNK_TOKENS else min(-(-tokens // CHUNK_TOKENS), length)


def in_chunks(
    feed_forward: Callable[[Hidden, Ids], tuple[Hidden, Load | None]], runtime: Runtime, x: Hidden, segment_ids: Ids
) -> tuple[Hidden, Load | None]:
    """Apply the feed-forward part to chunks of a long sequence. The backward pass recomputes each chunk."""
    layout, (rows, length) = runtime.layout, segment_ids.shape
    if (count := chunk_count(rows, length, layout)) == 1:
        return feed_forward(x, segment_ids)

    def cut(array: Array) -> Array:
        # A chunk takes every count-th token, so that no token leaves its device under `sp`.
        array = jnp.pad(array, [(0, 0), (0, -length % count)] + [(0, 0)] * (array.ndim - 2))
        return jnp.moveaxis(array.reshape(rows, -1, count, *array.shape[2:]), 2, 0)

    @jax.checkpoint
    def run(chunk: tuple[Array, Array, Array]) -> tuple[Array, Load | None]:
        number, x, segment_ids = chunk
        return for_chunk(feed_forward, number)(layout.constrain(x, "batch", "seq", None), segment_ids)

    outputs, loads = jax.lax.map(run, (jnp.arange(count), cut(x), cut(segment_ids)))
    output = jnp.moveaxis(outputs, 0, 2).reshape(rows, -1, outputs.shape[-1])[:, :length]
    return output, None if loads is None else loads.sum(0)


@dataclass(frozen=True, kw_only=True)
class PerLayerSpec:
    hidden_size: int
    size: int
    activation: str
    norm: NormSpec

    def __post_init__(self) -> None:
        check_activation(self.activation)

    def cost(self) -> Cost:
        """The cost includes this layer's part of the projection that makes all layers' embeddings."""
        return Cost(flops=6 * self.hidden_size * self.size, kept=3 * self.size + self.hidden_size)


class PerLayerEmbedding(nnx.Module):
    def __init__(self, spec: PerLayerSpec, vocab_size: int, layers: int, runtime: Runtime, init_std: float) -> None:
        self.spec = spec
        self.table = Embedding(vocab_size, layers * spec.size, runtime, std=init_std)
        self.projection = Linear(spec.hidden_size, layers * spec.size, (None, "embed"), runtime, std=init_std)
        self.norm = spec.norm.build(spec.size, runtime)

    def __call__(self, ids: Ids, embeddings: Hidden) -> Float[Array, "batch seq layers size"]:
        shape = (*ids.shape, -1, self.spec.size)
        looked_up = self.table(ids).reshape(shape) * self.spec.size**0.5
        projected = self.projection.in_fp32(embeddings).reshape(shape) * self.spec.hidden_size**-0.5
        return (looked_up + self.norm(projected)) * 2**-0.5


class PerLayerGate(nnx.Module):
    def __init__(self, spec: PerLayerSpec, runtime: Runtime, init_std: float) -> None:
        self.spec = spec
        self.gate = Linear(spec.hidden_size, spec.size, (None, "embed"), runtime, std=init_std)
        self.projection = Linear(spec.size, spec.hidden_size, ("embed", None), runtime, std=init_std)
        self.norm = spec.norm.build(spec.hidden_size, runtime)

    def __call__(self, x: Hidden, embeddings: Float[Array, "batch seq size"]) -> Array:
        gate = ACTIVATIONS[self.spec.activation](self.gate(x).astype(jnp.float32))
        return self.norm(self.projection(gate * embeddings))


@dataclass(frozen=True)
class Norms:
    """Where a part of a block is normalised."""

    input: NormSpec | None = None
    output: NormSpec | None = None
    after_sum: bool = False
    """Whether `output` takes the residual stream with the part added, and not the part alone."""


@dataclass(frozen=True, kw_only=True)
class BlockSpec:
    """One layer of a model. It may lack the mixer or the feed-forward part."""

    mixer: MixerSpec | None = None
    mixer_norms: Norms = Norms()
    feed_forward: FeedForwardSpec | None = None
    feed_forward_norms: Norms = Norms()
    parallel_mixer: MixerSpec | None = None
    """A second mixer, which reads the mixer's input and adds to its output."""
    cross_attention: MixerSpec | None = None
    """This comes after the mixer, and has the same kind of norms."""
    parallel_residual: bool = False
    """The feed-forward part reads the block's input too, through its own norm or else the mixer's."""
    residual_scale: float = 1
    per_layer: PerLayerSpec | None = None
    output_scale: bool = False
    """The block's output is multiplied by a stored number."""
    bounded: bool = False
    """Each linear layer clips its inputs and outputs to stored bounds."""

    @property
    def mixers(self) -> tuple[MixerSpec, ...]:
        return tuple(mixer for mixer in (self.mixer, self.parallel_mixer, self.cross_attention) if mixer)

    @property
    def hidden_size(self) -> int:
        return next(part.hidden_size for part in (self.mixer, self.feed_forward) if part)

    @property
    def rope(self) -> Rope | None:
        return self.mixer.rope if self.mixer else None

    @property
    def moe(self) -> Any:
        """The `MoESpec` of its experts, or None."""
        return self.feed_forward.moe if self.feed_forward else None

    def cost(self, length: float) -> Cost:
        rest = sum((part.cost() for part in (self.feed_forward, self.per_layer) if part), Cost())
        return sum((mixer.cost(length) for mixer in self.mixers), rest)

    def build(self, runtime: Runtime, init_std: float) -> "Block":
        return Block(self, runtime, init_std)


class Block(nnx.Module):
    """One layer. Its attributes' names are keys of stored runs and of families' `names`, so they must not change."""

    def __init__(self, spec: BlockSpec, runtime: Runtime, init_std: float) -> None:
        def norm(norm_spec: NormSpec | None) -> Norm | None:
            return optional_norm(norm_spec, spec.hidden_size, runtime)

        self.spec, self.runtime = spec, runtime
        for mixer in spec.mixers:
            setattr(self, mixer.name, mixer.build(runtime, init_std))
        self.attention_norm = norm(spec.mixer_norms.input)
        self.attention_output_norm = norm(spec.mixer_norms.output)
        self.cross_norm = norm(spec.mixer_norms.input if spec.cross_attention else None)
        self.cross_output_norm = norm(spec.mixer_norms.output if spec.cross_attention else None)
        self.mlp: Any = nnx.data(spec.feed_forward and spec.feed_forward.build(runtime, init_std))
        self.mlp_norm = norm(spec.feed_forward_norms.input)
        self.mlp_output_norm = norm(spec.feed_forward_norms.output)
        self.per_layer: Any = nnx.data(PerLayerGate(spec.per_layer, runtime, init_std) if spec.per_layer else None)
        self.output_scale = nnx.data(
            declare((1,), runtime.param_dtype, (None,), "ones", Buffer) if spec.output_scale else None
        )
        for _, module in list(nnx.iter_modules(self)) if spec.bounded else ():
            if isinstance(module, Linear):
                module.bounds = nnx.data(Bounds(runtime))

    def __call__(self, x: Hidden, context: LayerContext, states: States) -> tuple[Hidden, States, Load | None]:
        spec, constrain = self.spec, self.runtime.layout.constrain
        x = start = constrain(x, "batch", "seq", None)
        dropout = Dropout(self.runtime, context.shared.inputs, context.layer)
        mixer_input, load = normed(start, self.attention_norm), None
        if spec.mixer is not None:
            change, states = self._mix(spec.mixer, mixer_input, context, states)
            if spec.parallel_mixer is not None:
                beside, states = self._mix(spec.parallel_mixer, mixer_input, context, states)
                change += beside
            change = dropout("mixer_output", change)
            x = constrain(self._add(start, change, self.attention_output_norm, spec.mixer_norms), "batch", "seq", None)
        if spec.cross_attention is not None:
            change, states = self._mix(spec.cross_attention, normed(x, self.cross_norm), context, states)
            x = self._add(x, dropout("mixer_output", change, cross=True), self.cross_output_norm, spec.mixer_norms)
        if spec.feed_forward is not None:
            with jax.named_scope("feed_forward"):
                inputs = normed(start if spec.parallel_residual else x, self.mlp_norm)
                inputs = mixer_input if spec.parallel_residual and self.mlp_norm is None else inputs
                feed_forward = partial(in_chunks, self.mlp, self.runtime) if context.recomputed else self.mlp
                if dropout.is_on("activation"):  # Chunks depend on the mesh, but dropout masks must not.
                    feed_forward = partial(self.mlp, dropout=dropout)
                change, load = feed_forward(inputs, context.shared.inputs.segment_ids)
            x = self._add(x, dropout("feed_forward_output", change), self.mlp_output_norm, spec.feed_forward_norms)
        if context.shared.per_layer is not None:
            with jax.named_scope("per_layer"):
                x += self.per_layer(x, context.shared.per_layer[:, :, context.layer])
        if (added := context.shared.added) is not None:
            count = added.shape[2]
            x += jnp.where(context.layer < count, added[:, :, jnp.minimum(context.layer, count - 1)], 0)
        return x if self.output_scale is None else x * self.output_scale.get_value(), states, load

    def _mix(self, mixer: MixerSpec, x: Array, context: LayerContext, states: States) -> tuple[Array, States]:
        key = mixer.state.key
        with jax.named_scope(mixer.name):
            output, state = getattr(self, mixer.name)(scaled(x, mixer.input_scale), context, states.get(key))
        return scaled(output, mixer.output_scale), states | {key: state} if key in states else states

    def _add(self, x: Array, change: Array, norm: Norm | None, norms: Norms) -> Array:
        if norms.after_sum:
            return normed(x + change, norm)
        return x + scaled(normed(change, norm), self.spec.residual_scale)
