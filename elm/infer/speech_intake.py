"""From a sound to the requests that transcribe it: one that detects its language, and then one for each window."""

import hashlib
import math
import secrets
from collections.abc import Collection, Generator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from pydantic import Field, PositiveInt

from elm.data.audio import decode_audio
from elm.data.media import Media
from elm.data.speech import Spectrograms, SpeechTokens
from elm.errors import DataError, RequestError
from elm.infer.params import Defaults, RequestParams, SamplingParams
from elm.infer.results import Completion, Generation
from elm.infer.sequence import Request, Sequence
from elm.infer.text import TextStream
from elm.infer.token_rules import RuleMatcher
from elm.infer.transcripts import Segment, Transcript, split_window
from elm.layers.audio import STRIDE

Steps = Generator[Request, None, Transcript]
"""It is resumed when the request that it gave has finished."""


class TranscriptionParams(RequestParams):
    language: str | None = None
    task: str | None = None
    prompt: str = Field("", max_length=2**16)
    """Text that is taken to come before each window, for spellings and style."""
    timestamps: bool | None = None
    """A sound of several windows always has them."""
    scores: bool = False
    temperature: float | None = Field(None, ge=0, le=100)
    seed: int | None = None
    max_tokens: PositiveInt | None = None
    """In each window."""


@dataclass(frozen=True)
class Window:
    """What the encoder reads at once. Page hashes take its `repr`, and so its digest."""

    features: np.ndarray = field(repr=False, compare=False)
    digest: bytes

    def __len__(self) -> int:
        return self.features.shape[1] // STRIDE


class Sound(NamedTuple):
    """Decoded, with parameters that are known to be possible."""

    samples: np.ndarray
    params: TranscriptionParams
    context: list[int]
    """The prompt's tokens."""


@dataclass(frozen=True)
class SpeechIntake:
    tokenizer: Any
    spectrograms: Spectrograms
    tokens: SpeechTokens
    defaults: Defaults
    settings: Mapping[str, Any]
    """`generation_config.json`"""
    vocab_size: int
    max_length: int
    shares_pages: bool

    def read(self, audio: Media, params: TranscriptionParams) -> Sound:
        settled, context = self.check(params)
        return Sound(decode_audio(audio, self.spectrograms.rate), settled, context)

    def check(self, params: TranscriptionParams) -> tuple[TranscriptionParams, list[int]]:
        """The parameters with the checkpoint's defaults, and the prompt's tokens."""
        tokens, name = self.tokens, "language"
        try:
            language = tokens.language_code(params.language)
            name = "task"
            task = tokens.task_name(params.task)
            name = "prompt"
            ids = tokens.text_ids(self.tokenizer, params.prompt, name)
        except DataError as error:
            raise RequestError(str(error), name) from error
        timestamps = bool(self.settings.get("return_timestamps")) if params.timestamps is None else params.timestamps
        settled = params.model_copy(update={"language": language, "task": task, "timestamps": timestamps})
        # As in Whisper's training, the prompt is cut from the left to half of the positions.
        return settled, [tokens.previous, *ids[1 - self.max_length // 2 :]] if ids else []

    def steps(self, sound: Sound) -> Steps:
        """The spectrogram is computed now, so that what follows is light enough for the engine's thread."""
        duration = len(sound.samples) / self.spectrograms.rate
        return self._steps(self.spectrograms(sound.samples), duration, sound.params, sound.context)

    def _steps(self, features: np.ndarray, duration: float, params: TranscriptionParams, context: list[int]) -> Steps:
        tokens, frames, total = self.tokens, self.spectrograms.frames, features.shape[1]
        salt = b"" if self.shares_pages else secrets.token_bytes(16)
        timestamps = bool(params.timestamps) or total > frames
        language, seek, segments = params.language, 0, list[Segment]()
        while seek < total:
            window = _window(features[:, seek : seek + frames], frames, salt)
            if language is None:
                yield (detection := self._choice(window, tokens.languages.values()))
                language = next(code for code, token in tokens.languages.items() if [token] == _ids(detection))
            prompt = context + tokens.opening(language, str(params.task), timestamps=timestamps)
            yield (request := self._request(window, prompt, self._sampling(params, len(prompt)), timestamps=timestamps))
            found, advance = self._segments(request, seek, min(frames, total - seek), duration)
            if params.scores:
                yield (silence := self._choice(window, [tokens.no_speech]))
                for segment in found:
                    segment.avg_logprob = _mean_logprob(request)
                    segment.no_speech_prob = math.exp(_mean_logprob(silence))
            segments += found
            seek += advance
        text = self._text([token for segment in segments for token in segment.tokens])
        return Transcript(text.strip(), str(language), duration, segments)

    def _segments(self, request: Request, seek: int, frames: int, duration: float) -> tuple[list[Segment], int]:
        """The window's segments, and by how many frames the next window starts later."""
        ids = [token for token in _ids(request) if token not in request.stop_ids]
        seconds = self.spectrograms.frame_seconds
        heard = min(frames, max(round(duration / seconds) - seek, 0))
        spans, resume = split_window(ids, self.tokens.first_timestamp, heard // STRIDE)
        segments = []
        for span in spans:
            start, end = (round((seek + STRIDE * position) * seconds, 3) for position in (span.start, span.end))
            segments.append(Segment(start, end, self._text(span.tokens), span.tokens, seek))
        return segments, frames if resume is None else STRIDE * resume

    def _text(self, ids: list[int]) -> str:
        return self.tokenizer.backend_tokenizer.decode([token for token in ids if token < self.tokens.end])

    def _sampling(self, params: TranscriptionParams, prompt_length: int) -> SamplingParams:
        room = self.max_length - prompt_length
        if params.max_tokens is not None:
            most = min(params.max_tokens, room)
        else:
            most = min(self.defaults.params.max_tokens or self.settings.get("max_length") or room, room)
        logprobs = 0 if params.scores else None
        own = SamplingParams(max_tokens=most, temperature=params.temperature, seed=params.seed, logprobs=logprobs)
        return self.defaults.fill(own, room)

    def _choice(self, window: Window, among: Collection[int]) -> Request:
        """For the likeliest of some tokens right after the start, with its probability."""
        params = SamplingParams(max_tokens=1, temperature=0, logprobs=0)
        return self._request(window, [self.tokens.start], params, only=among)

    def _request(
        self,
        window: Window,
        prompt: list[int],
        params: SamplingParams,
        *,
        timestamps: bool = False,
        only: Collection[int] = (),
    ) -> Request:
        ends, first_timestamp = self.defaults.eos_ids, self.tokens.first_timestamp if timestamps else 0
        result = Generation(prompt, [Completion(0, logprobs=None if params.logprobs is None else [])])
        request = Request(params, result, ends, b"", source=window)
        most = params.max_tokens or 0
        matcher = RuleMatcher(self.defaults.rules, self.vocab_size, prompt, most, ends, only, first_timestamp)
        seed = secrets.randbits(64) if params.seed is None else params.seed
        # Text is decoded by the segment, and not as it comes.
        request.sequences.append(Sequence(request, 0, seed, TextStream(lambda _: "", [], ()), matcher))
        return request


def _window(features: np.ndarray, frames: int, salt: bytes) -> Window:
    padded = np.ascontiguousarray(np.pad(features, ((0, 0), (0, frames - features.shape[1]))), np.float32)
    return Window(padded, hashlib.sha256(padded.data).digest() + salt)


def _ids(request: Request) -> list[int]:
    return request.result.outputs[0].token_ids


def _mean_logprob(request: Request) -> float:
    return float(np.mean([entry.logprob for entry in request.result.outputs[0].logprobs or ()]))
