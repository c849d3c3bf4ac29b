"""Embeddings and one stack of layers, with a head over the vocabulary or over labels."""

from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from elm.errors import DataError
from elm.layers.block import PerLayerEmbedding
from elm.layers.dropout import Dropout
from elm.layers.ffn.mlp import ACTIVATIONS
from elm.layers.inputs import Context, Inputs, States
from elm.layers.linear import Embedding, Linear
from elm.layers.norm import normed, optional_norm, unit_rms
from elm.layers.spec import HeadSpec, ModelSpec
from elm.layers.stack import LayerStack
from elm.models.base import Model
from elm.models.description import Description
from elm.ops.common import Hidden, Ids, TokenMask
from elm.ops.runtime import Runtime
from elm.ops.token_chunks import map_tokens, sum_tokens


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


class LogitsOutput(NamedTuple):
    logits: Array


class VocabularyHead(nnx.Module):
    """The `lm_head`, with fp32 logits. It holds no other weights, so that a loss can take its gradient in chunks."""

    def __init__(self, projection: Linear | Embedding, spec: HeadSpec) -> None:
        self.projection = projection
        self.scale, self.cap = spec.scale, spec.soft_cap or None

    @jax.named_scope("head")
    def __call__(self, hidden: Float[Array, "batch seq embed"]) -> Float[Array, "batch seq vocab"]:
        logits = self.projection.in_fp32(hidden if self.scale == 1 else hidden * self.scale)
        logits = self.projection.runtime.layout.constrain(logits, "batch", "seq", "vocab")
        return logits if self.cap is None else self.cap * jnp.tanh(logits / self.cap)


def untied_head(spec: ModelSpec, runtime: Runtime) -> Linear | None:
    if spec.head.tied:
        return None
    return Linear(
        spec.hidden_size, spec.vocab_size, ("vocab", "embed"), runtime, std=spec.init_std, bias=spec.head.bias
    )


class HasVocabularyHead(Protocol):
    runtime: Runtime

    def vocabulary_head(self) -> VocabularyHead: ...


class CausalLM(Transformer):
    def __init__(self, description: Description, runtime: Runtime) -> None:
        super().__init__(description, runtime)
        self.head = untied_head(description.spec, runtime)

    def __call__(self, input_ids: ArrayLike, attention_mask: ArrayLike | None = None) -> LogitsOutput:
        """Return `logits` of shape [batch, seq, vocab]. The batch may be padded on either side.

        Example:
            next_token = model([[1, 504, 2455]]).logits[0, -1].argmax()
        """
        return LogitsOutput(logits_of(self, self.as_inputs(input_ids, attention_mask)))

    def vocabulary_head(self) -> VocabularyHead:
        return VocabularyHead(self.embedding if self.head is None else self.head, self.description.spec.head)


@jax.jit
def logits_of(model: CausalLM, inputs: Inputs) -> Array:
    return model.vocabulary_head()(model.forward(inputs).hidden)


def token_log_probs(model: CausalLM, hidden: Hidden, ids: Ids, scored: TokenMask) -> Float[Array, "batch seq"]:
    """Return each scored token's log-probability, and 0 elsewhere. A row's first token must not be scored."""
    before = jnp.roll(hidden, 1, axis=1)
    return map_tokens(log_prob, model.vocabulary_head(), before, ids, scored, model.runtime.layout)


def total_log_prob(model: HasVocabularyHead, hidden: Hidden, ids: Ids, scored: TokenMask) -> Float[Array, ""]:
    """Return the sum of `token_log_probs`, with a cheaper gradient."""
    before = jnp.roll(hidden, 1, axis=1)
    return sum_tokens(log_prob, model.vocabulary_head(), before, ids, scored, model.runtime.layout)


def log_prob(head: VocabularyHead, hidden: Array, targets: Array) -> Array:
    logits = head(hidden)
    # A comparison, unlike a gather, splits along the vocabulary, and its gradient fuses with the softmax's.
    is_target = jnp.arange(logits.shape[-1]) == targets[..., None]
    return jnp.where(is_target, logits, 0).sum(-1) - jax.nn.logsumexp(logits, axis=-1)


class HeadLayer(Linear):
    """A layer of a head. It trains in full beside an adapter, so it is always stored in fp32."""

    quantizable = False

    def __init__(self, inputs: int, outputs: int, runtime: Runtime, *, std: float, bias: bool) -> None:
        super().__init__(inputs, outputs, (None, "embed"), _in_fp32(runtime), std=std, bias=bias)
        self.runtime = runtime


class Classifier(Transformer):
    """A subclass adds the last layer, and implements `read_out`."""

    def __init__(self, description: Description, runtime: Runtime, *, pooler: bool) -> None:
        super().__init__(description, runtime)
        hidden, head = description.spec.hidden_size, description.spec.head
        self.pooler: HeadLayer | None = nnx.data(self.head_layer(hidden, bias=head.pooler_bias) if pooler else None)
        self.pooler_norm = optional_norm(head.pooler_norm, hidden, _in_fp32(runtime))

    def head_layer(self, outputs: int, *, bias: bool) -> HeadLayer:
        spec = self.description.spec
        return HeadLayer(spec.hidden_size, outputs, self.runtime, std=spec.init_std, bias=bias)

    def __call__(
        self, input_ids: ArrayLike, attention_mask: ArrayLike | None = None, token_type_ids: ArrayLike | None = None
    ) -> Any:
        """Return `logits` for each sequence or each token, or `start_logits` and `end_logits` for question answering.

        Example:
            label = model.labels[model(**tokenizer(["Good"], return_tensors="np")).logits[0].argmax()]
        """
        return self.as_output(_scores(self, self.as_inputs(input_ids, attention_mask, token_type_ids)))

    def as_output(self, logits: Array) -> tuple[Array, ...]:
        return LogitsOutput(logits)

    def scores(self, inputs: Inputs) -> Float[Array, "batch ... labels"]:
        """Return the logits of rows that hold one sequence each."""
        return self.read_out(self.forward(inputs).hidden, inputs)

    def read_out(self, hidden: Float[Array, "batch seq embed"], inputs: Inputs) -> Float[Array, "batch ... labels"]:
        raise NotImplementedError

    def through_head(self, name: str, x: Float[Array, "batch ... embed"], inputs: Inputs) -> Array:
        """Apply the pooler, if there is one, and then the last layer, which has this `name`."""
        dropout = Dropout(self.runtime, inputs)
        if self.pooler is not None:
            activation = ACTIVATIONS[str(self.description.spec.head.pooler_activation)]
            x = normed(activation(self.pooler.in_fp32(dropout("pooler", x))), self.pooler_norm)
        return getattr(self, name).in_fp32(dropout(name, x))


def _in_fp32(runtime: Runtime) -> Runtime:
    return replace(runtime, param_dtype=np.dtype(np.float32))


@jax.jit
def _scores(model: Classifier, inputs: Inputs) -> Array:
    return model.scores(inputs)
