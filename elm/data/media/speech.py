"""A speech model's input features, and the special tokens of its transcripts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from elm.config.validation import suggestion
from elm.data.media import Media
from elm.data.media.audio import decode_audio
from elm.data.tokenizer import Tokenizer, import_transformers
from elm.data.tokens import require_unicode
from elm.errors import CheckpointError, DataError
from elm.hub import Repository


class Spectrograms:
    """The checkpoint's feature extractor."""

    def __init__(self, repository: Repository, mel_bins: int, frames: int) -> None:
        settings = repository.read_optional_json("processor_config.json").get("feature_extractor")
        settings = settings or repository.read_json("preprocessor_config.json")
        self._extractor = extractor = import_transformers().WhisperFeatureExtractor.from_dict(settings)
        if (extractor.feature_size, extractor.nb_max_frames) != (mel_bins, frames):
            raise CheckpointError(
                f"The feature extractor of {repository.name} gives {extractor.nb_max_frames} frames of "
                f"{extractor.feature_size} bins, but its model reads {frames} of {mel_bins}."
            )
        self.frames = frames
        """The number of frames in one window, which the encoder reads at once."""
        self.rate: int = extractor.sampling_rate
        self.frame_seconds: float = extractor.hop_length / extractor.sampling_rate
        self.window_samples: int = extractor.n_samples

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        """Return the [mel bins, frames] features of the whole audio, padded with silence to one window."""
        extractor = self._extractor
        # All frames of silence are alike, so only the first are computed.
        length = max(len(samples), min(len(samples) + 2 * extractor.n_fft + extractor.hop_length, extractor.n_samples))
        features = extractor(samples, sampling_rate=self.rate, max_length=length, return_tensors="np")[
            "input_features"
        ][0]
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
    """Token ids by language code. An English-only model has no languages and no tasks."""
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
        """The token that opens the transcript of the preceding audio."""
        return self.no_timestamps - 2

    @property
    def first_timestamp(self) -> int:
        return self.no_timestamps + 1

    def language_code(self, given: object) -> str | None:
        """Resolve a language code or an English name. None means that the language must be detected."""
        if (given := given or self.language) is None:
            return None if self.languages else "en"
        name = str(given).strip("<|> ").lower()
        codes = language_codes()
        code = codes.get(name, name)
        if code not in (known := self.languages or ["en"]):
            advice = suggestion(name, codes) if self.languages else " This model knows only English."
            raise DataError(f"The language {given!r:.40} is not one of the model's {len(known)}.{advice}")
        return code

    def task_name(self, given: object) -> str:
        known = list(self.tasks) or ["transcribe"]
        if (task := given or self.task) not in known:
            raise DataError(f"The task {task!r:.40} is not one of the model's: {', '.join(known)}.")
        return str(task)

    def opening(self, language: str, task: str, *, timestamps: bool) -> list[int]:
        chosen = [self.languages[language], *([self.tasks[task]] if self.tasks else [])] if self.languages else []
        return [self.start, *chosen, *([] if timestamps else [self.no_timestamps])]

    def text_ids(self, tokenizer: Tokenizer, text: str, name: str) -> list[int]:
        """Tokenize a transcript, with the leading space that the model writes."""
        text = require_unicode(text).strip()
        ids: list[int] = tokenizer.encode(f" {text}", add_special_tokens=False, verbose=False) if text else []
        if special := [token for token in ids if token >= self.end]:
            raise DataError(f"{name} holds the special token {tokenizer.convert_ids_to_tokens(special[0])}. Remove it.")
        return ids


def language_codes() -> dict[str, str]:
    """Return the codes by English name. A language's usual name comes before its other names."""
    import_transformers()
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    return TO_LANGUAGE_CODE
