"""Encoder-decoder models, for text and for speech."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from elm.errors import DataError
from elm.layers.block import BlockSpec
from elm.layers.dropout import Dropout
from elm.layers.encoders import AudioEmbedding
from elm.layers.inputs import Context, Inputs, States
from elm.layers.linear import Embedding, Linear, scaled
from elm.layers.spec import HeadSpec, ModelSpec, RelativeBiasSpec
from elm.layers.stack import LayerStack, pool_layers
from elm.layers.weights import Buffer, declare
from elm.models.description import Description
from elm.models.transformer import Embeddings, Forward, LogitsOutput, TextModel, VocabularyHead, untied_head
from elm.ops.attention.paged import write_paged
from elm.ops.runtime import Runtime


class Half(nnx.Module):
    """The encoder or the decoder."""

    def __init__(
        self, blocks: tuple[BlockSpec, ...], bias: RelativeBiasSpec | None, spec: ModelSpec, runtime: Runtime
    ) -> None:
        self.distance_bias = nnx.data(bias.build(runtime, spec.init_std) if bias else None)
        self.layers = LayerStack(blocks, runtime, spec.init_std)
        self.norm = spec.norm.build(spec.hidden_size, runtime)
        self.norm_first = spec.embedding.normalized

    def __call__(self, x: Array, context: Context, states: States | None, remat: bool) -> Forward:
        if (bias := self.distance_bias) is not None:
            context = context._replace(bias=bias.matrix(x.shape[1]) if states is None else bias.by_distance_back())
        dropout = Dropout(self.layers.runtime, context.inputs)
        x = dropout("embedding", self.norm(x) if self.norm_first else x)
        x, states, _ = self.layers(x, context, states, remat)
        return Forward(x if self.norm_first else dropout("output", self.norm(x)), states, 0.0)


class SourceEncoder(Half):
    """The encoder shares the decoder's token embeddings, but has separate position embeddings."""

    def __init__(self, spec: ModelSpec, runtime: Runtime) -> None:
        assert spec.encoder is not None
        super().__init__(spec.encoder.blocks, spec.encoder.relative_bias, spec, runtime)
        self.spec, self.scale = spec.encoder, spec.embedding.scale
        self.first_position = None if spec.audio else spec.embedding.first_position
        self.position_embedding: Embedding | None = nnx.data(None)
        if self.first_position is not None:
            rows = self.first_position + spec.max_positions
            self.position_embedding = Embedding(rows, spec.hidden_size, runtime, std=spec.init_std)

    @jax.named_scope("embed")
    def embed(self, table: Embedding, source: Inputs) -> Float[Array, "batch source embed"]:
        x = scaled(table(source.ids), self.scale)
        if self.position_embedding is None or self.first_position is None:
            return x
        return x + self.position_embedding(source.positions + self.first_position)


class FixedBias(nnx.Module):
    def __init__(self, size: int, runtime: Runtime) -> None:
        self.bias = declare((size,), runtime.param_dtype, ("vocab",), "zeros", Buffer)


class BiasedHead(VocabularyHead):
    def __init__(self, projection: Linear | Embedding, spec: HeadSpec, fixed: FixedBias) -> None:
        super().__init__(projection, spec)
        self.fixed = fixed

    def __call__(self, hidden: Float[Array, "batch seq embed"]) -> Float[Array, "batch seq vocab"]:
        return super().__call__(hidden) + self.fixed.bias.get_value()


class EncoderDecoder(TextModel):
    """A subclass implements `__call__` and `embed_source`."""

    def __init__(self, description: Description, runtime: Runtime) -> None:
        super().__init__(description, runtime)
        spec = description.spec
        assert spec.encoder is not None
        self.start_id = spec.encoder.start_id
        self.encoder = SourceEncoder(spec, runtime)
        self.decoder = Half(spec.blocks, spec.relative_bias, spec, runtime)
        self.head = untied_head(spec, runtime)
        self.logits_bias = nnx.data(FixedBias(spec.vocab_size, runtime) if spec.head.fixed_bias else None)

    def vocabulary_head(self) -> VocabularyHead:
        parts = self.embedding if self.head is None else self.head, self.description.spec.head
        return VocabularyHead(*parts) if self.logits_bias is None else BiasedHead(*parts, self.logits_bias)

    @jax.jit
    def logits(self, source: Inputs, target: Inputs) -> Float[Array, "batch seq vocab"]:
        return self.vocabulary_head()(self.decoder_states(source, target))

    def embed_source(self, source: Inputs) -> Float[Array, "batch source embed"]:
        raise NotImplementedError

    @jax.named_scope("encode")
    def encode(self, source: Inputs, *, remat: bool = False) -> Float[Array, "batch source embed"]:
        return self.encoder(self.embed_source(source), Context(source), None, remat).hidden

    @jax.named_scope("decode")
    def decode(
        self, embeddings: Embeddings, context: Context, states: States | None = None, *, remat: bool = False
    ) -> Forward:
        """The source is `context.encoded`, or what `store_source` has put into the `states`."""
        return self.decoder(embeddings.tokens, context, states, remat)

    def decoder_states(self, source: Inputs, target: Inputs, *, remat: bool = False) -> Float[Array, "batch seq embed"]:
        """Run both halves. `target` begins with `start_id`, and each segment attends to the source's of the same id."""
        context = Context(target, encoded=self.encode(source, remat=remat), encoded_segment_ids=source.segment_ids)
        return self.decode(self.embed(target), context, remat=remat).hidden

    def store_source(self, source: Inputs, states: States) -> States:
        """Encode the rows, and write every layer's cross-attention keys and values to the KV cache in `states`."""
        encoded, places = self.encode(source), pool_layers(self.description.spec.blocks)

        def store(block: Any, layer: Array, states: States) -> States:
            state = block.cross_attention.spec.state
            k, v = (x.reshape(-1, *x.shape[2:]) for x in block.cross_attention.keys_values(encoded))
            place = jnp.asarray(places[state])[layer]
            return states | {state.key: write_paged(k, v, states[state.key], place, self.runtime)}

        return self.decoder.layers.each_block(store, states)


class Seq2Seq(EncoderDecoder):
    def __call__(
        self,
        input_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        *,
        decoder_input_ids: ArrayLike,
        decoder_attention_mask: ArrayLike | None = None,
    ) -> LogitsOutput:
        """Return the decoder's `logits`. `decoder_input_ids` begin with the decoder's start token.

        Example:
            logits = model(input_ids, decoder_input_ids=[[model.start_id]]).logits
        """
        source = self.as_inputs(input_ids, attention_mask)
        return LogitsOutput(self.logits(source, self.as_inputs(decoder_input_ids, decoder_attention_mask)))

    def embed_source(self, source: Inputs) -> Float[Array, "batch source embed"]:
        return self.encoder.embed(self.embedding, source)

    def probe(self) -> dict[str, Any]:
        source = super().probe()
        return source | {"decoder_input_ids": source["input_ids"]}


class SpeechToText(EncoderDecoder):
    def __init__(self, description: Description, runtime: Runtime) -> None:
        super().__init__(description, runtime)
        spec = description.spec
        assert spec.audio is not None
        self.audio = spec.audio
        self.audio_embedding = AudioEmbedding(spec.audio, spec.hidden_size, runtime, spec.init_std)

    def __call__(
        self,
        input_features: ArrayLike,
        *,
        decoder_input_ids: ArrayLike,
        decoder_attention_mask: ArrayLike | None = None,
    ) -> LogitsOutput:
        """Return the decoder's `logits`, for log-mel `input_features` of shape [batch, mel bins, frames].

        Example:
            logits = model(input_features, decoder_input_ids=[[model.start_id]]).logits
        """
        target = self.as_inputs(decoder_input_ids, decoder_attention_mask)
        features = jnp.asarray(input_features, jnp.float32)
        wanted = [len(target.ids), self.audio.mel_bins, self.audio.frames]
        if list(features.shape) != wanted:
            raise DataError(f"input_features must have the shape {wanted}, but has {list(features.shape)}.")
        return LogitsOutput(self.logits(self.as_source(features), target))

    def as_source(self, features: Float[Array, "batch mel frames"]) -> Inputs:
        """Wrap the spectrogram as the `media` of a row without padding."""
        ones = jnp.ones((len(features), self.audio.positions), jnp.int32)
        return Inputs(0 * ones, ones.cumsum(1) - 1, ones, media=features)

    def embed_source(self, source: Inputs) -> jax.Array:
        assert source.media is not None
        return self.audio_embedding(source.media)

    def probe(self) -> dict[str, Any]:
        features = np.random.default_rng(0).uniform(-1, 1, (1, self.audio.mel_bins, self.audio.frames))
        return {"input_features": features, "decoder_input_ids": super().probe()["input_ids"]}
