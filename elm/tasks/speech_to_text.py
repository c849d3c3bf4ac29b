"""`speech-to-text`: an encoder-decoder that transcribes or translates audio. Its engine is `infer/transcriber.py`."""

import math
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial
from types import MappingProxyType
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from elm.config import InferenceConfig, RunConfig
from elm.console import notice_once
from elm.data import Batch, Batches, RowEncoder
from elm.data.chat.messages import read_text
from elm.data.chat.template import Chat
from elm.data.encoders import Example
from elm.data.media.audio import decode_audio, read_audio
from elm.data.media.speech import Spectrograms, SpeechTokens
from elm.data.notes import note
from elm.data.rows import Row, require
from elm.data.tokens import Tokens, head_of
from elm.errors import ConfigError, DataError
from elm.evaluate import Scores
from elm.evaluate.metrics import transcript_scores
from elm.infer.transcriber import SpeechPreprocessor, Transcriber, TranscriptionParams
from elm.layers.inputs import Context
from elm.models.base import Model
from elm.models.description import Description
from elm.models.seq2seq import SpeechToText
from elm.models.transformer import total_log_prob
from elm.tasks.base import (
    LORA_TRAINING,
    EnginePlan,
    GenerationPlan,
    ResolveGeneration,
    Scorer,
    Starter,
    Task,
    values_of,
)
from elm.train.auxiliary import DeviceBatch, inputs_of
from elm.train.batch_source import Prepared
from elm.train.objectives.base import Objective, StepContext, Terms, empty_batch

_DECODER = ThreadPoolExecutor(1, "audio")
_SHORTEST_MAX_LENGTH = 16


def _encode_speech(
    spectrograms: Spectrograms, tokens: SpeechTokens, trains: bool, row: Row, chat: Chat, max_length: int
) -> Iterator[Example]:
    require(row, ["audio", "text"], "speech-to-text reads audio and text")
    audio, text = read_audio(row["audio"], getattr(row, "folder", None)), read_text(row["text"], "text")
    language, task = tokens.language_code(row.get("language")), tokens.task_name(row.get("task"))
    # It is decoded once now, so that a broken file stops the run before it begins.
    length = len(decode_audio(audio, spectrograms.rate))
    # Training puts the detected language in place of English.
    opening = tokens.opening(language or "en", task, timestamps=False)
    ids = opening
    if trains:
        if length > spectrograms.window_samples:
            note(f"Clips of more than {spectrograms.window_samples / spectrograms.rate:g} s are left out. Cut them.")
            return
        if language is None:
            note("The model detects the language of rows that name none. data.language sets it for all of them.")
        transcript = tokens.text_ids(chat.tokenizer, head_of(chat.tokenizer, text, max_length), "text")
        ids = [*opening, *transcript, tokens.end]
    # A transcript that was cut would teach the model to stop early.
    if len(ids) <= max_length:
        sequence = Tokens(np.array(ids, np.int32), np.ones(len(ids), bool))
        yield Example((sequence,), {"text": text, "language": language, "task": task}, media=(audio,))


def speech_encoder(spectrograms: Spectrograms, tokens: SpeechTokens, *, trains: bool = True) -> RowEncoder:
    """Without `trains`, rows are only transcribed and scored, so their audio may be of any length."""
    name = f"speech {trains} {spectrograms.rate} {spectrograms.window_samples} {tokens}"
    encode = partial(_encode_speech, spectrograms, tokens, trains)
    return RowEncoder(name, encode, ("audio", "text", "language", "task"), media_fields=("audio",))


class SpeechSft(Objective):
    """The mean negative log-likelihood of the transcript's tokens."""

    metrics = ("wer", "cer")

    def __init__(self, spectrograms: Spectrograms, tokens: SpeechTokens, rows_per_example: int) -> None:
        self._spectrograms, self._tokens = spectrograms, tokens
        self.rows_per_example = rows_per_example
        self._ahead: dict[Batches, tuple[int, Future[list[np.ndarray]]]] = {}
        self._lacks_languages = cache(lambda batches: None in batches.distinct("language"))

    @property
    def encoder(self) -> RowEncoder:
        return speech_encoder(self._spectrograms, self._tokens)

    def prepare(self, context: StepContext, batches: Batches, step: int) -> Prepared:
        """Also start decoding the next step's audio, which then overlaps this step."""
        ready, pending = self._ahead.get(batches, (None, None))
        features = pending.result() if pending and ready == step else self._features(batches, step)
        self._ahead[batches] = step + 1, _DECODER.submit(self._features, batches, step + 1)
        batch = _with_features(context, batches[step])
        batch["input_features"][: len(features)] = features
        if context.config.conventions.detects_language and self._lacks_languages(batches):
            unknown = [values["language"] is None for values in batches.values(step)]
            batch["detects"] = np.pad(unknown, (0, len(batch["input_ids"]) - len(unknown)))
        return Prepared(batch)

    def largest_batch(self, context: StepContext) -> Batch:
        return _with_features(context, empty_batch(context.config))

    def __call__(self, model: SpeechToText, batch: DeviceBatch, remat: bool) -> Terms:
        target, source = inputs_of(batch), model.as_source(batch["input_features"])
        if target.dropout_keys is not None:
            source = source._replace(dropout_keys=~target.dropout_keys)
        context = Context(target, encoded=model.encode(source, remat=remat), encoded_segment_ids=source.segment_ids)
        if "detects" in batch:
            languages = jnp.where(batch["detects"], self._detect(model, context), target.ids[:, 1])
            target = target._replace(ids=target.ids.at[:, 1].set(languages))
        hidden = model.decode(model.embed(target), context._replace(inputs=target), remat=remat).hidden
        return Terms(-total_log_prob(model, hidden, target.ids, batch["trained"]), {})

    def score_outputs(self, context: StepContext, batches: Batches) -> dict[str, float]:
        if context.model.runtime.layout.ways("layers") > 1:
            notice_once("The engine runs without pp, so this run reports no WER. `elm eval` does.")
            return {}
        assert context.auxiliary.engine is not None
        rates = _error_rates(batches, context.auxiliary.engine(context.model)).metrics
        return {name: rates[name] for name in self.metrics}

    def _detect(self, model: SpeechToText, context: Context) -> Array:
        """Return each row's likeliest language token after the start token, as transcription would choose it."""
        model, encoded = jax.lax.stop_gradient((model, context.encoded))
        inputs = context.inputs._replace(dropout_keys=None)
        hidden = model.decode(model.embed(inputs), context._replace(inputs=inputs, encoded=encoded)).hidden
        languages = jnp.array(list(self._tokens.languages.values()))
        return languages[model.vocabulary_head()(hidden[:, :1])[:, 0, languages].argmax(1)]

    def _features(self, batches: Batches, step: int) -> list[np.ndarray]:
        return [self._spectrograms.of_file(audio) for (audio,) in batches.media(step)]


def _with_features(context: StepContext, batch: Batch) -> Batch:
    audio = cast(SpeechToText, context.model).audio
    shape = len(batch["input_ids"]), audio.mel_bins, audio.frames
    return batch | {"input_features": np.zeros(shape, np.float32)}


@dataclass(frozen=True)
class TranscriberPlan:
    engine: GenerationPlan
    speech: SpeechPreprocessor

    def build(self, model: Model) -> Transcriber:
        plan = self.engine
        transcriber = Transcriber(cast(SpeechToText, model), plan.preprocessor, plan.capacity)
        transcriber.speech = self.speech
        return transcriber


class SpeechRecognition(Task):
    name = "speech-to-text"
    model = SpeechToText
    objectives = MappingProxyType({"sft": SpeechSft})
    objective_advice = "Choose sft"
    routes = ("/v1/audio/transcriptions",)
    starter = Starter('Rows hold "audio", "text" and "language".', LORA_TRAINING)
    can_add_tokens = False
    pipeline_tag = "automatic-speech-recognition"
    metrics_name = "wer"

    def objective(self, config: RunConfig, description: Description) -> Objective:
        self.require_objective(config)
        if description.config.get("apply_spec_augment"):
            notice_once("config.json sets apply_spec_augment, but elm trains on whole spectrograms.")
        # Memory is estimated for rows of max_length, and the encoder's are longer.
        length = description.spec.max_positions if config.trainer.max_length == "auto" else config.trainer.max_length
        rows = math.ceil(description.spec.audio_positions / length)
        return SpeechSft(*_formats(description, config.data.language), rows)

    def resolve_engine(self, config: RunConfig, model: Model, generation: ResolveGeneration) -> EnginePlan:
        inference, description = config.inference, model.description
        for key in ("speculation", "extra_stops"):
            if getattr(inference, key) not in (None, InferenceConfig.model_fields[key].default):
                raise ConfigError(f"is not for {self.name}. Remove it.", f"inference.{key}")
        if (inference.decode_steps or 1) > 1:
            raise ConfigError(f"must be 1 for {self.name}, which masks tokens on the host.", "inference.decode_steps")
        spectrograms, tokens = _formats(description)
        engine = generation(config.replace_in("inference", decode_steps=1, speculation=None))
        if (length := engine.capacity.max_length) < _SHORTEST_MAX_LENGTH:
            raise ConfigError(f"is {length}, but a transcript needs {_SHORTEST_MAX_LENGTH}.", "inference.max_model_len")
        speech = SpeechPreprocessor(
            engine.preprocessor.chat.tokenizer,
            spectrograms,
            tokens,
            engine.preprocessor.defaults,
            description.checkpoint.read_json("generation_config.json"),
            description.spec.vocab_size,
            length,
            inference.enable_prefix_caching,
        )
        return TranscriberPlan(engine, speech)

    def eval_encoder(self, config: RunConfig, description: Description) -> RowEncoder:
        return speech_encoder(*_formats(description, config.data.language), trains=isinstance(config.data.eval, float))

    def scorer(self, description: Description, chat: Chat, batches: Batches) -> Scorer:
        return partial(_error_rates, batches)


def _error_rates(batches: Batches, engine: Transcriber) -> Scores:
    rows, steps = values_of(batches), range(batches.steps_per_epoch)
    files = (audio for step in steps for (audio,) in batches.media(step))
    names = (audio.name for step in steps for (audio,) in batches.media(step))
    params = (TranscriptionParams(language=row["language"], task=row["task"], temperature=0) for row in rows)
    transcripts = engine.transcripts(map(engine.speech.read, files, params))
    scores = transcript_scores((row["text"], found.text) for row, found in zip(rows, transcripts, strict=True))
    return Scores(scores.metrics, scores.with_prompts(names).samples)


def _formats(description: Description, language: str | None = None) -> tuple[Spectrograms, SpeechTokens]:
    checkpoint, encoder = description.checkpoint, description.spec.encoder
    assert encoder is not None and encoder.audio is not None
    spectrograms = Spectrograms(checkpoint, encoder.audio.mel_bins, encoder.audio.frames)
    tokens = SpeechTokens.read(checkpoint, encoder.start_id)
    try:
        return spectrograms, replace(tokens, language=tokens.language_code(language)) if language else tokens
    except DataError as error:
        raise ConfigError(f"cannot be used. {error}", "data.language") from error


TASK = SpeechRecognition()
