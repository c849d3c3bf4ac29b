"""From a config to a speech model's engine, its objective, and its error rates."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from elm.builders.backend import start_backend
from elm.builders.engine import EnginePlan, resolve_engine
from elm.builders.eval_settings import check_own_metrics
from elm.builders.model import resolve_model
from elm.builders.tokenizer import load_chat
from elm.config import InferenceConfig, RunConfig
from elm.console import notice_once
from elm.data import Batches
from elm.data.loading import evaluation_batches
from elm.data.speech import Spectrograms, SpeechTokens, speech_encoder
from elm.errors import ConfigError, DataError
from elm.evaluate import Metrics, Results
from elm.evaluate.error_rates import error_rates
from elm.infer.transcriber import SpeechIntake, Transcriber, TranscriptionParams
from elm.models.base import Model
from elm.models.description import Description
from elm.train.objectives.transcription import SpeechSft

SPEECH = "speech-to-text"
_SHORTEST_MAX_LENGTH = 16


@dataclass(frozen=True)
class TranscriberPlan:
    engine: EnginePlan
    speech: SpeechIntake

    def build(self, model: Any) -> Transcriber:
        plan = self.engine
        transcriber = Transcriber(model, plan.preprocessor, plan.capacity, int8_cache=plan.int8_cache)
        transcriber.speech = self.speech
        return transcriber


def resolve_transcriber(config: RunConfig, model: Model) -> TranscriberPlan:
    """`model` may be abstract."""
    inference, description = config.inference, model.description
    for key in ("speculation", "extra_stops"):
        if getattr(inference, key):
            raise ConfigError(f"is not for {SPEECH}. Remove it.", f"inference.{key}")
    if (inference.decode_steps or 1) > 1:
        raise ConfigError(
            f"must be 1 for {SPEECH}, whose token masks are computed on the host.", "inference.decode_steps"
        )
    spectrograms, tokens = _formats(description)
    single_steps = inference.model_copy(update={"decode_steps": 1})
    engine = resolve_engine(config.model_copy(update={"inference": single_steps}), model)
    if (length := engine.capacity.max_length) < _SHORTEST_MAX_LENGTH:
        raise ConfigError(f"is {length}, and a transcript needs {_SHORTEST_MAX_LENGTH}.", "inference.max_model_len")
    speech = SpeechIntake(
        engine.preprocessor.chat.tokenizer,
        spectrograms,
        tokens,
        engine.preprocessor.defaults,
        description.repository.read_json("generation_config.json"),
        description.spec.vocab_size,
        length,
        inference.enable_prefix_caching,
    )
    return TranscriberPlan(engine, speech)


def speech_objective(config: RunConfig, description: Description) -> SpeechSft:
    if (kind := config.trainer.trainer_type) != "sft":
        raise ConfigError(f"is {kind}, which does not train a model for {SPEECH}. Choose sft.", "trainer.trainer_type")
    if description.config.get("apply_spec_augment"):
        notice_once("config.json sets apply_spec_augment, and elm trains on whole spectrograms.")
    # Memory is estimated for rows of max_length, and the encoder's are longer.
    length = description.spec.max_positions if config.trainer.max_length == "auto" else config.trainer.max_length
    rows = math.ceil(description.spec.audio_positions / length)
    return SpeechSft(*_formats(description, config.data.language), rows, _TrainingScorer(config))


def evaluate_speech(config: RunConfig, description: Description, load_model: Callable[[], Any] | None) -> Results:
    """`config.trainer` is settled, as a fraction is held out as training does it."""
    check_own_metrics(config.eval, SPEECH, "wer")
    encoder = speech_encoder(*_formats(description, config.data.language), trains=isinstance(config.data.eval, float))
    chat = load_chat(config.model, description)
    batches = evaluation_batches(config.data, chat, encoder, None, config.trainer)
    start_backend(config.sharding)
    plan = resolve_model(config, description)
    engine = resolve_transcriber(config, plan.abstract())
    return {"wer": _error_rates(engine.build((load_model or plan.build)()), batches)}


class _TrainingScorer:
    """Transcribes with the weights that are training, in a pool that leaves most of the memory to training."""

    def __init__(self, config: RunConfig) -> None:
        inference = InferenceConfig(max_num_seqs=8, hbm_utilization=config.inference.hbm_utilization or 0.2)
        self._config = config.model_copy(update={"inference": inference})
        self._engine: Transcriber | None = None

    def __call__(self, model: Any, batches: Batches) -> Metrics:
        if model.runtime.layout.ways("layers") > 1:
            notice_once("The engine runs without pp, so this run reports no WER. `elm eval` does.")
            return {}
        self._engine = self._engine or resolve_transcriber(self._config, model).build(model)
        self._engine.set_weights(model)
        rates = _error_rates(self._engine, batches)
        return {name: rates[name] for name in ("wer", "cer")}


def _error_rates(engine: Transcriber, batches: Batches) -> Metrics:
    steps = range(batches.steps_per_epoch)
    rows = [row for step in steps for row in batches.values(step)]
    files = (audio for step in steps for (audio,) in batches.media(step))
    params = (TranscriptionParams(language=row["language"], task=row["task"], temperature=0) for row in rows)
    transcripts = engine.transcripts(map(engine.speech.read, files, params))
    return error_rates((row["text"], transcript.text) for row, transcript in zip(rows, transcripts, strict=True))


def _formats(description: Description, language: str | None = None) -> tuple[Spectrograms, SpeechTokens]:
    repository, encoder = description.repository, description.spec.encoder
    assert encoder is not None and encoder.audio is not None
    spectrograms = Spectrograms(repository, encoder.audio.mel_bins, encoder.audio.frames)
    tokens = SpeechTokens.read(repository, encoder.start_id)
    try:
        return spectrograms, replace(tokens, language=tokens.language_code(language)) if language else tokens
    except DataError as error:
        raise ConfigError(f"cannot be used. {error}", "data.language") from error
