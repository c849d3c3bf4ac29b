"""How a speech model wants its sound and its transcripts, and the rows that train it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from elm.config.validation import suggestion
from elm.data.chat.parts import read_text
from elm.data.chat.template import Chat
from elm.data.encoders import Example, RowEncoder
from elm.data.media import Media
from elm.data.media.audio import decode_audio, read_audio
from elm.data.notes import note
from elm.data.rows import Row, require
from elm.data.tokenizer import import_transformers
from elm.data.tokens import Tokens, head_of, require_unicode
from elm.errors import CheckpointError, DataError
from elm.hub import Repository


class Spectrograms:
    """The checkpoint's feature extractor."""

    def __init__(self, repository: Repository, mel_bins: int, frames: int) -> None:
        settings = repository.read_optional_json("processor_config.json").get("feature_extractor")
        settings = settings or repository.read_json("preprocessor_config.json")
        self._extractor = own = import_transformers().WhisperFeatureExtractor.from_dict(settings)
        if (own.feature_size, own.nb_max_frames) != (mel_bins, frames):
            raise CheckpointError(
                f"The feature extractor of {repository.name} gives {own.nb_max_frames} frames of {own.feature_size} "
                f"bins, and its model reads {frames} of {mel_bins}."
            )
        self.frames = frames
        """Of one window, which is what the encoder reads at once."""
        self.rate: int = own.sampling_rate
        self.frame_seconds: float = own.hop_length / own.sampling_rate
        self.window_samples: int = own.n_samples

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        """[mel bins, frames] of the whole sound, with silence up to one window."""
        own = self._extractor
        # All frames of silence are alike, so only the first are computed.
        length = max(len(samples), min(len(samples) + 2 * own.n_fft + own.hop_length, own.n_samples))
        features = own(samples, sampling_rate=self.rate, max_length=length, return_tensors="np")["input_features"][0]
        return np.pad(features, ((0, 0), (0, max(self.frames - features.shape[1], 0))), mode="edge")

    def of_file(self, media: Media) -> np.ndarray:
        return self(decode_audio(media, self.rate))


@dataclass(frozen=True)
class SpeechTokens:
    """The special tokens of a transcript, and the checkpoint's choices among them."""

    start: int
    end: int
    no_timestamps: int
    languages: Mapping[str, int]
    """By code. A model for English alone has none, and no tasks."""
    tasks: Mapping[str, int]
    language: str | None = None
    task: str = "transcribe"

    @classmethod
    def read(cls, repository: Repository, start: int) -> Self:
        config = repository.read_optional_json("generation_config.json")
        if missing := [key for key in ("no_timestamps_token_id", "eos_token_id") if config.get(key) is None]:
            raise CheckpointError(
                f"{repository.name} has no generation_config.json with {missing[0]}. "
                "Copy that file from the model that it was trained from."
            )
        languages = {token.strip("<|>"): number for token, number in (config.get("lang_to_id") or {}).items()}
        languages = {} if config.get("is_multilingual") is False else languages
        tasks = (config.get("task_to_id") or {}) if languages else {}
        # Older checkpoints give their language and task as tokens to force.
        forced = [token for _, token in config.get("forced_decoder_ids") or ()]
        language = config.get("language") or next((code for code in languages if languages[code] in forced), None)
        task = config.get("task") or next((name for name in tasks if tasks[name] in forced), cls.task)
        end = int(np.ravel(config["eos_token_id"])[0])
        return cls(start, end, config["no_timestamps_token_id"], languages, tasks, language, task)

    @property
    def no_speech(self) -> int:
        return self.no_timestamps - 1

    @property
    def previous(self) -> int:
        """It opens the text that came before the sound."""
        return self.no_timestamps - 2

    @property
    def first_timestamp(self) -> int:
        return self.no_timestamps + 1

    def language_code(self, given: Any) -> str | None:
        """From a code or an English name. None means that it must be detected."""
        if (given := given or self.language) is None:
            return None if self.languages else "en"
        name = str(given).strip("<|> ").lower()
        codes = language_codes()
        code = codes.get(name, name)
        if code not in (known := self.languages or ["en"]):
            advice = suggestion(name, codes) if self.languages else " This model knows English alone."
            raise DataError(f"The language {given!r:.40} is not one of the model's {len(known)}.{advice}")
        return code

    def task_name(self, given: Any) -> str:
        known = list(self.tasks) or ["transcribe"]
        if (task := given or self.task) not in known:
            raise DataError(f"The task {task!r:.40} is not one of the model's: {', '.join(known)}.")
        return task

    def opening(self, language: str, task: str, *, timestamps: bool) -> list[int]:
        chosen = [self.languages[language], *([self.tasks[task]] if self.tasks else [])] if self.languages else []
        return [self.start, *chosen, *([] if timestamps else [self.no_timestamps])]

    def text_ids(self, tokenizer: Any, text: str, name: str) -> list[int]:
        """The model begins each text with a space."""
        text = require_unicode(text).strip()
        ids: list[int] = tokenizer.encode(f" {text}", add_special_tokens=False, verbose=False) if text else []
        if special := [token for token in ids if token >= self.end]:
            raise DataError(f"{name} holds the special token {tokenizer.convert_ids_to_tokens(special[0])}. Remove it.")
        return ids


def language_codes() -> dict[str, str]:
    """By English name. A language's usual name comes before its others."""
    import_transformers()
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    return TO_LANGUAGE_CODE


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
            note(f"Sounds of more than {spectrograms.window_samples / spectrograms.rate:g} s are left out. Cut them.")
            return
        if language is None:
            note("The model detects the language of rows that name none. data.language sets it for all of them.")
        ids = [
            *opening,
            *tokens.text_ids(chat.tokenizer, head_of(chat.tokenizer, text, max_length), "text"),
            tokens.end,
        ]
    # A transcript that was cut would teach the model to stop early.
    if len(ids) <= max_length:
        sequence = Tokens(np.array(ids, np.int32), np.ones(len(ids), bool))
        yield Example((sequence,), {"text": text, "language": language, "task": task}, media=(audio,))


def speech_encoder(spectrograms: Spectrograms, tokens: SpeechTokens, *, trains: bool = True) -> RowEncoder:
    """Rows that are only transcribed and scored may be of any length."""
    name = f"speech {trains} {spectrograms.rate} {spectrograms.window_samples} {tokens}"
    encode = partial(_encode_speech, spectrograms, tokens, trains)
    return RowEncoder(name, encode, ("audio", "text", "language", "task"), media_fields=("audio",))
