"""Embeddings and one stack of layers: a decoder or an encoder, without a head."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from elm.errors import DataError
from elm.layers.block import PerLayerEmbedding
from elm.layers.dropout import Dropout
from elm.layers.inputs import Context, Inputs, States
from elm.layers.linear import Embedding
from elm.layers.norm import normed, optional_norm, unit_rms
from elm.layers.stack import LayerStack
from elm.models.base import Model
from elm.models.description import Description
from elm.ops.common import Hidden, Ids
from elm.ops.runtime import Runtime


class Embeddings(NamedTuple):
    tokens: Hidden
    per_layer: Float[Array, "batch seq layers size"] | None = None
    added: Float[Array, "batch seq layers embed"] | None = None


class Forward(NamedTuple):
    hidden: Hidden
    states: States | None
    balance_loss: Float[Array, ""] | float
    """The unweighted load-balancing loss over real tokens. It is 0.0 without experts, and in generation."""


class TextModel(Model):
    """The embeddings, and the first half of the forward pass. A subclass adds the layers and `decode`."""

    def __init__(self, description: Description, runtime: Runtime) -> None:
        super().__init__(description, runtime)
        spec, embedding = description.spec, description.spec.embedding

        def table(rows: int) -> Any:
            return nnx.data(
                Embedding(rows, spec.hidden_size, runtime, std=embedding.init_std or spec.init_std) if rows else None
            )

        self.embedding: Embedding = table(spec.vocab_size)
        first = embedding.first_position
        self.position_embedding = table(0 if first is None else first + spec.max_positions)
        self.type_embedding = table(embedding.token_types)
        self.per_layer: PerLayerEmbedding | None = nnx.data(None)
        if (per_layer := spec.blocks[0].per_layer) is not None:
            self.per_layer = PerLayerEmbedding(per_layer, spec.vocab_size, len(spec.blocks), runtime, spec.init_std)

    def forward(self, inputs: Inputs, states: States | None = None, *, remat: bool = False) -> Forward:
        """Run the forward pass, which training, scoring and generation share. `states` are the engine's."""
        return self.decode(self.embed(inputs), Context(inputs), states, remat=remat)

    @jax.named_scope("embed")
    def embed(self, inputs: Inputs) -> Embeddings:
        spec = self.description.spec.embedding
        x = self.embedding(inputs.ids)
        if spec.scale != 1:
            x *= spec.scale
        if spec.unit_rms_eps is not None:
            x = unit_rms(x, spec.unit_rms_eps)
        added = None
        if inputs.media is not None:
            assert inputs.media_index is not None
            places = inputs.media_index[..., None]
            media = jnp.where(places >= 0, jnp.take_along_axis(inputs.media, places.clip(0), axis=1), 0)
            media = media.reshape(*x.shape[:2], -1, x.shape[-1])
            x = jnp.where(places >= 0, media[:, :, 0], x)
            added = media[:, :, 1:] if media.shape[2] > 1 else None
        if spec.first_position is not None:
            x += self.position_embedding(inputs.positions + spec.first_position)
        if self.type_embedding is not None:
            x += self.type_embedding(jnp.zeros((1, 1), jnp.int32) if inputs.token_types is None else inputs.token_types)
        return Embeddings(x, None if self.per_layer is None else self.per_layer(inputs.ids, x), added)

    def decode(
        self, embeddings: Embeddings, context: Context, states: States | None = None, *, remat: bool = False
    ) -> Forward:
        raise NotImplementedError


class Transformer(TextModel):
    def __init__(self, description: Description, runtime: Runtime) -> None:
        super().__init__(description, runtime)
        spec = description.spec
        self.layers = LayerStack(spec.blocks, runtime, spec.init_std)
        self.norm = spec.norm.build(spec.hidden_size, runtime)
        self.embedding_norm = optional_norm(spec.embedding.norm, spec.hidden_size, runtime)
        bias = spec.relative_bias
        self.relative_bias = nnx.data(bias.build(runtime, spec.init_std) if bias else None)

    @jax.named_scope("decode")
    def decode(
        self, embeddings: Embeddings, context: Context, states: States | None = None, *, remat: bool = False
    ) -> Forward:
        x, states, load = self.layers(*self.enter(embeddings, context), states, remat)
        router = self.description.spec.router
        return Forward(self.leave(x), states, 0.0 if load is None or router is None else router.balance_loss(load))

    def enter(self, embeddings: Embeddings, context: Context) -> tuple[Hidden, Context]:
        """Return the first layer's input and context."""
        spec, inputs = self.description.spec, context.inputs
        if inputs.rope_positions is not None and not any(b.rope and b.rope.axes for b in spec.blocks):
            raise DataError("The inputs have positions on several axes, but this model's RoPE has one.")
        if inputs.lengths is None and spec.rope_range(2**30):
            inputs = inputs._replace(lengths=_segment_lengths(inputs))
        context = context._replace(inputs=inputs, per_layer=embeddings.per_layer, added=embeddings.added)
        if self.relative_bias is not None:
            context = context._replace(bias=self.relative_bias.matrix(inputs.ids.shape[1]))
        x = normed(embeddings.tokens, self.norm if spec.embedding.normalized else self.embedding_norm)
        return Dropout(self.runtime, inputs)("embedding", x), context

    def leave(self, x: Hidden) -> Hidden:
        return x if self.description.spec.embedding.normalized else self.norm(x)


def end_token(hidden: Hidden, inputs: Inputs, *, last: bool) -> Float[Array, "batch embed"]:
    """Return the state of each row's first or last real token."""
    real = inputs.segment_ids != 0
    places = (real * jnp.arange(real.shape[1]) if last else real).argmax(1)
    return jnp.take_along_axis(hidden, places[:, None, None], axis=1)[:, 0]


def _segment_lengths(inputs: Inputs) -> Ids:
    count = inputs.ids.shape[1]
    is_last = inputs.segment_ids != jnp.roll(inputs.segment_ids, -1, axis=1)
    lasts = jax.lax.cummin(jnp.where(is_last, jnp.arange(count), count - 1), axis=1, reverse=True)
    return jnp.take_along_axis(inputs.positions, lasts, axis=1) + 1
