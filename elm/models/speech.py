"""An encoder-decoder whose encoder reads a spectrogram."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from elm.errors import DataError
from elm.layers.audio import AudioEmbedding
from elm.layers.inputs import Inputs, OneSequence
from elm.models.causal_lm import LogitsOutput
from elm.models.description import Description
from elm.models.seq2seq import EncoderDecoder
from elm.ops.runtime import Runtime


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
        target = self.as_inputs(decoder_input_ids, decoder_attention_mask)
        features = jnp.asarray(input_features, jnp.float32)
        wanted = [len(target.ids), self.audio.mel_bins, self.audio.frames]
        if list(features.shape) != wanted:
            raise DataError(f"input_features must have the shape {wanted}, and has {list(features.shape)}.")
        return LogitsOutput(self.logits(self.as_source(features), target))

    def as_source(self, features: Float[Array, "batch mel frames"]) -> Inputs:
        """The spectrogram is the `media` of a row in which every position is real."""
        ones = jnp.ones((len(features), self.audio.positions), jnp.int32)
        return Inputs(0 * ones, ones.cumsum(1) - 1, ones, media=features, one_sequence=OneSequence())

    def embed_source(self, source: Inputs) -> jax.Array:
        assert source.media is not None
        return self.audio_embedding(source.media)

    def probe(self) -> dict[str, Any]:
        features = np.random.default_rng(0).uniform(-1, 1, (1, self.audio.mel_bins, self.audio.frames))
        return {"input_features": features, "decoder_input_ids": super().probe()["input_ids"]}
