"""An encoder, and a decoder that attends to it."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from elm.layers.architecture import Architecture, LayerKind
from elm.layers.attention import Biases
from elm.layers.biased_attention import DecoderCache, DistanceBias
from elm.layers.linear import Embedding
from elm.layers.norm import Norm
from elm.layers.stack import LayerStack
from elm.models.base import Model, Tokens
from elm.models.causal_lm import LogitsOutput, VocabularyHead, untied_head
from elm.models.description import Description
from elm.ops.runtime import Runtime
from elm.ops.scoring import MASKED


class Half(nnx.Module):
    def __init__(self, architecture: Architecture, runtime: Runtime) -> None:
        assert architecture.encoder is not None
        self.distance_bias = DistanceBias(architecture.encoder, architecture, runtime)
        self.layers = LayerStack(architecture, runtime)
        self.norm = Norm(architecture.hidden_size, architecture, runtime)

    def __call__(
        self, x: Array, tokens: Tokens, remat: bool, source: Array | None = None, encoded: Array | None = None
    ) -> Array:
        length = x.shape[1]
        biases = Biases(self.distance_bias(jnp.arange(length), length) + _mask(tokens, tokens), source, encoded)
        return self.norm(self.layers(x, tokens.positions, tokens.segment_ids, None, remat, biases=biases)[0])


class Seq2Seq(Model):
    def __init__(self, description: Description, runtime: Runtime) -> None:
        super().__init__(description, runtime)
        architecture = description.architecture
        assert architecture.encoder is not None
        self.start_id = architecture.encoder.start_id
        self.embedding = Embedding(architecture.vocab_size, architecture.hidden_size, runtime, std=1.0)
        encoder_layers = (LayerKind(),) * architecture.encoder.layers
        self.encoder = Half(replace(architecture, causal=False, layers=encoder_layers), runtime)
        self.decoder = Half(architecture, runtime)
        self.head = untied_head(architecture, runtime)

    def __call__(
        self,
        input_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        *,
        decoder_input_ids: ArrayLike,
        decoder_attention_mask: ArrayLike | None = None,
    ) -> LogitsOutput:
        source = self.as_tokens(input_ids, attention_mask)
        return LogitsOutput(_logits(self, source, self.as_tokens(decoder_input_ids, decoder_attention_mask)))

    @property
    def tied_table(self) -> Embedding | None:
        return self.embedding if self.head is None else None

    def vocabulary_head(self) -> VocabularyHead:
        return VocabularyHead(self.embedding if self.head is None else self.head, self.description.architecture)

    def decoder_states(self, source: Tokens, target: Tokens, *, remat: bool = False) -> Float[Array, "batch seq embed"]:
        """`target` is the decoder's input, and begins with `start_id`. Each segment sees the source's of its number."""
        encoded = self.encoder(self.embedding(source.ids), source, remat)
        return self.decoder(self.embedding(target.ids), target, remat, _mask(target, source), encoded)

    def begin_decoding(self, source: Tokens, length: int) -> DecoderCache:
        """A cache with room for `length` tokens in each row."""
        encoded = self.encoder(self.embedding(source.ids), source, False)
        runs = self.decoder.layers.runs
        seen = jnp.concatenate([jax.lax.map(lambda b: b.cross_attention.keys_values(encoded), run) for run in runs])
        own = jnp.zeros((*seen.shape[:3], length, *seen.shape[4:]), seen.dtype)
        return DecoderCache(own, seen, source.segment_ids != 0, jnp.int32(0))

    def decode(self, ids: Int[Array, "batch"], cache: DecoderCache) -> tuple[Float[Array, "batch vocab"], DecoderCache]:
        """Add one token to each row, and give the logits of the next."""
        own = self.decoder.distance_bias(cache.position[None], cache.own.shape[3])
        biases, ones = Biases(own, jnp.where(cache.source_mask, 0, MASKED)[:, None, None]), jnp.ones_like(ids)[:, None]
        x, cache, _ = self.decoder.layers(self.embedding(ids[:, None]), ones, ones, cache, biases=biases)
        return self.vocabulary_head()(self.decoder.norm(x))[:, 0], cache._replace(position=cache.position + 1)


def _mask(queries: Tokens, keys: Tokens) -> Float[Array, "batch 1 queries keys"]:
    return jnp.where(queries.segment_ids[:, :, None] == keys.segment_ids[:, None], 0, MASKED)[:, None]


@jax.jit
def _logits(model: Seq2Seq, source: Tokens, target: Tokens) -> Array:
    return model.vocabulary_head()(model.decoder_states(source, target))
