"""The engine of a speech model. Each 30 s window of a clip is one request, and many clips share a step."""

import hashlib
import math
import secrets
import zlib
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import Field, PositiveInt

from elm.data.media import Media
from elm.data.media.audio import decode_audio, read_audio
from elm.data.media.speech import Spectrograms, SpeechTokens
from elm.data.tokenizer import Tokenizer
from elm.errors import DataError, ElmError, RequestError
from elm.infer.engine import Engine
from elm.infer.requests.detokenizer import TextStream
from elm.infer.requests.sequence import Completion, Generation, Request, Sequence
from elm.infer.sampling.constraints import RuleMatcher
from elm.infer.sampling.params import Defaults, RequestParams, SamplingParams
from elm.layers.encoders import STRIDE

# A long clip holds back the results after it. This many may wait for it, for each slot.
_AHEAD = 32


@dataclass
class Segment:
    """A part of a transcript, with its times."""

    start: float
    """Seconds from the start of the audio."""
    end: float
    text: str
    tokens: list[int]
    seek: int
    """The spectrogram frame at which its window begins."""
    avg_logprob: float | None = None
    """The mean over its window's tokens. This and `no_speech_prob` are set only with `scores=True`."""
    no_speech_prob: float | None = None

    @property
    def compression_ratio(self) -> float:
        """The text's zlib compression ratio, which is high if the model repeats itself."""
        return len(text := self.text.encode()) / len(zlib.compress(text))


@dataclass
class Transcript:
    """The result of `Transcriber.transcribe` for one clip. `duration` is in seconds."""

    text: str
    language: str
    """The language's code, as given or detected."""
    duration: float
    segments: list[Segment]
    """Without timestamps, the whole clip is one segment."""


class TimedTokens(NamedTuple):
    """A segment whose times are in encoder positions."""

    start: int
    end: int
    tokens: list[int]


def split_window(tokens: list[int], first_timestamp: int, length: int) -> tuple[list[TimedTokens], int | None]:
    """Return the finished segments of a window of `length` positions, and where the next begins if they overlap.

    Two consecutive timestamps separate two segments. The tokens after the last pair were cut off by the window's end
    and are transcribed again, unless a single timestamp closes them.
    """
    times = [token - first_timestamp for token in tokens]
    cuts = [index for index in range(1, len(times)) if times[index - 1] >= 0 and times[index] >= 0]
    if not cuts:
        last = next((time for time in reversed(times) if time >= 0), 0)
        return [TimedTokens(0, last or length, tokens)], None
    is_closed = times[-2] < 0 <= times[-1]
    bounds = pairwise([0, *cuts, *([len(tokens)] if is_closed else [])])
    spans = [TimedTokens(max(times[start], 0), times[stop - 1], tokens[start:stop]) for start, stop in bounds]
    return spans, None if is_closed else spans[-1].end or None


Steps = Generator[Request, None, Transcript]
"""The requests of one clip. The generator is resumed when the request that it yielded has finished."""


class TranscriptionParams(RequestParams):
    language: str | None = None
    task: str | None = None
    prompt: str = Field("", max_length=2**16)
    """Text that is taken to precede each window, to guide vocabulary and style."""
    timestamps: bool | None = None
    """A clip of several windows always has timestamps."""
    scores: bool = False
    temperature: float | None = Field(None, ge=0, le=100)
    seed: int | None = None
    max_tokens: PositiveInt | None = None
    """The limit for each window."""


@dataclass(frozen=True)
class Window:
    """The encoder's input. KV cache pages are hashed by its `repr`, which holds only the digest."""

    features: np.ndarray = field(repr=False, compare=False)
    digest: bytes

    def __len__(self) -> int:
        return self.features.shape[1] // STRIDE


class DecodedAudio(NamedTuple):
    """A clip's samples, with its validated parameters."""

    samples: np.ndarray
    params: TranscriptionParams
    context: list[int]
    """The prompt's tokens."""


@dataclass(frozen=True)
class SpeechPreprocessor:
    tokenizer: Tokenizer
    spectrograms: Spectrograms
    tokens: SpeechTokens
    defaults: Defaults
    settings: Mapping[str, Any]
    """The content of `generation_config.json`."""
    vocab_size: int
    max_length: int
    shares_pages: bool

    def read(self, audio: Media, params: TranscriptionParams) -> DecodedAudio:
        settled, context = self.check(params)
        return DecodedAudio(decode_audio(audio, self.spectrograms.rate), settled, context)

    def check(self, params: TranscriptionParams) -> tuple[TranscriptionParams, list[int]]:
        """Return the parameters with the checkpoint's defaults, and the prompt's tokens."""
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

    def steps(self, clip: DecodedAudio) -> Steps:
        """Compute the spectrogram now, so that the generator is light enough for the engine's thread."""
        duration = len(clip.samples) / self.spectrograms.rate
        return self._steps(self.spectrograms(clip.samples), duration, clip.params, clip.context)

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
        """Return the window's segments, and the number of frames until the next window."""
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
        sampling = SamplingParams(max_tokens=most, temperature=params.temperature, seed=params.seed, logprobs=logprobs)
        return self.defaults.fill(sampling, room)

    def _choice(self, window: Window, among: Collection[int]) -> Request:
        """Return a request for the likeliest of some tokens right after the start token, with its probability."""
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


@dataclass(eq=False)
class Transcription:
    """One clip in progress."""

    steps: Steps
    on_finish: Callable[[], object] = lambda: None
    """It is called on the thread that takes the last step."""
    on_request: Callable[[Request], object] = lambda _: None
    """It is called with each request that has finished."""
    request: Request | None = None
    finished: bool = False
    result: Transcript | None = None
    """It stays None after an abort, or a step that failed."""
    error: ElmError | None = None


class Transcriber(Engine):
    """What `elm.build_engine` returns for a speech model."""

    speech: SpeechPreprocessor

    def transcribe(self, audio: Any, **params: Any) -> list[Transcript]:
        """Return a transcript for one clip, or for each of a list, in order.

        Args:
            audio: A path, a file's bytes, `{"array": ..., "sampling_rate": ...}`, or a list of those.
            params: `language`, `task`, `prompt`, `timestamps`, `scores`, `temperature`, `seed` and `max_tokens`.

        Example:
            engine = elm.build_engine("speech.yaml")
            print(engine.transcribe("talk.wav", language="en")[0].text)
        """
        settings = TranscriptionParams(**params)
        clips = [read_audio(given, Path()) for given in (audio if isinstance(audio, list | tuple) else [audio])]
        return list(self.transcripts(self.speech.read(clip, settings) for clip in clips))

    def transcripts(self, clips: Iterable[DecodedAudio]) -> Iterator[Transcript]:
        """Yield the transcripts in order. A clip is taken only when there is room for it, so few are in memory."""
        clips, jobs, seqs = iter(clips), deque[Transcription](), self.scheduler.capacity.seqs
        try:
            while True:
                has_room = len(jobs) < _AHEAD * seqs and sum(not job.finished for job in jobs) < seqs
                if has_room and (clip := next(clips, None)) is not None:
                    jobs.append(Transcription(self.speech.steps(clip)))
                    self.start(jobs[-1])
                elif not jobs:
                    return
                elif not jobs[0].finished:
                    self.step()
                elif (job := jobs.popleft()).result is None:
                    raise job.error or RuntimeError("A step that this clip shared with another call failed.")
                else:
                    yield job.result
        finally:
            for job in jobs:
                self.cancel(job)

    def start(self, job: Transcription) -> None:
        with self._lock:
            self._follow_up(job, self.scheduler.waiting.extend)

    def cancel(self, job: Transcription) -> None:
        with self._lock:
            if job.request is not None:
                self.abort(job.request)

    def _follow_up(self, job: Transcription, enqueue: Callable[[list[Sequence]], None]) -> None:
        try:
            job.request = next(job.steps)
        except StopIteration as end:
            return _finish(job, end.value)
        job.request.listener = partial(self._on_piece, job)
        enqueue(job.request.sequences)

    def _on_piece(self, job: Transcription, piece: Completion) -> None:
        if piece.finish_reason is None:
            return
        assert job.request is not None
        job.on_request(job.request)
        # A request and its sequence hold each other, which would keep the window until the next collection.
        job.request.sequences = []
        if piece.finish_reason in ("abort", "error"):
            job.error = job.request.error
            return _finish(job, None)
        # The next request goes ahead of new clips, which would evict this window from the encoder's KV cache.
        self._follow_up(job, self.scheduler.waiting.extendleft)


def _finish(job: Transcription, result: Transcript | None) -> None:
    job.steps.close()
    job.request, job.result, job.finished = None, result, True
    job.on_finish()
