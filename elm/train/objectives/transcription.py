"""Supervised fine-tuning of a speech model: the mean negative log-likelihood of the transcript's tokens."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from elm.data import Batch, Batches, RowEncoder
from elm.data.speech import Spectrograms, SpeechTokens, speech_encoder
from elm.layers.inputs import Context
from elm.models.log_probs import total_log_prob
from elm.train.objectives.base import DeviceBatch, Objective, Prepared, Stage, Terms, empty_batch, inputs_of

TranscriptScorer = Callable[[Any, Batches], dict[str, float]]
"""From the model and held-out rows to the error rates of its transcripts."""
_DECODER = ThreadPoolExecutor(1, "audio")


class SpeechSft(Objective):
    metrics = ("wer", "cer")

    def __init__(
        self, spectrograms: Spectrograms, tokens: SpeechTokens, rows_per_example: int, score: TranscriptScorer
    ) -> None:
        self._spectrograms, self._tokens, self._score = spectrograms, tokens, score
        self.rows_per_example = rows_per_example
        self._ahead: dict[Batches, tuple[int, Future[list[np.ndarray]]]] = {}
        self._lacks_languages = cache(lambda batches: None in batches.distinct("language"))

    @property
    def encoder(self) -> RowEncoder:
        return speech_encoder(self._spectrograms, self._tokens)

    def prepare(self, stage: Stage, batches: Batches, step: int) -> Prepared:
        """The next step's sounds are decoded while this one runs."""
        ready, pending = self._ahead.get(batches, (None, None))
        features = pending.result() if pending and ready == step else self._features(batches, step)
        self._ahead[batches] = step + 1, _DECODER.submit(self._features, batches, step + 1)
        batch = _with_features(stage, batches[step])
        batch["input_features"][: len(features)] = features
        if stage.config.conventions.detects_language and self._lacks_languages(batches):
            unknown = [values["language"] is None for values in batches.values(step)]
            batch["detects"] = np.pad(unknown, (0, len(batch["input_ids"]) - len(unknown)))
        return Prepared(batch)

    def largest_batch(self, stage: Stage) -> Batch:
        return _with_features(stage, empty_batch(stage.config))

    def weight(self, batch: DeviceBatch) -> Array:
        return batch["trained"].sum()

    def __call__(self, model: Any, batch: DeviceBatch, remat: bool) -> Terms:
        target, source = inputs_of(batch), model.as_source(batch["input_features"])
        if target.dropout_keys is not None:
            source = source._replace(dropout_keys=~target.dropout_keys)
        context = Context(target, encoded=model.encode(source, remat=remat), encoded_segment_ids=source.segment_ids)
        if "detects" in batch:
            languages = jnp.where(batch["detects"], self._detect(model, context), target.ids[:, 1])
            target = target._replace(ids=target.ids.at[:, 1].set(languages))
        hidden = model.decode(model.embed(target), context._replace(inputs=target), remat=remat).hidden
        return Terms(-total_log_prob(model, hidden, target.ids, batch["trained"]), {})

    def score_outputs(self, stage: Stage, batches: Batches) -> dict[str, float]:
        return self._score(stage.model, batches)

    def _detect(self, model: Any, context: Context) -> Array:
        """Each row's likeliest language token after the start token, as transcription would choose it."""
        model, encoded = jax.lax.stop_gradient((model, context.encoded))
        inputs = context.inputs._replace(dropout_keys=None)
        hidden = model.decode(model.embed(inputs), context._replace(inputs=inputs, encoded=encoded)).hidden
        languages = jnp.array(list(self._tokens.languages.values()))
        return languages[model.vocabulary_head()(hidden[:, :1])[:, 0, languages].argmax(1)]

    def _features(self, batches: Batches, step: int) -> list[np.ndarray]:
        return [self._spectrograms.of_file(audio) for (audio,) in batches.media(step)]


def _with_features(stage: Stage, batch: Batch) -> Batch:
    shape = len(batch["input_ids"]), stage.model.audio.mel_bins, stage.model.audio.frames
    return batch | {"input_features": np.zeros(shape, np.float32)}
