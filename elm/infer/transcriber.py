"""The engine of a speech model. A sound is a chain of requests, which share steps with those of other sounds."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from elm.data.audio import read_audio
from elm.errors import ElmError
from elm.infer.engine import Engine
from elm.infer.results import Completion
from elm.infer.sequence import Request
from elm.infer.speech_intake import Sound, SpeechIntake, Steps, TranscriptionParams
from elm.infer.transcripts import Transcript

# A long sound holds back the results behind it. This many may wait for it, for each slot.
_AHEAD = 32


@dataclass(eq=False)
class Transcription:
    steps: Steps
    on_finish: Callable[[], object] = lambda: None
    """Is called on the thread that takes the last step."""
    on_request: Callable[[Request], object] = lambda _: None
    """Is shown each request that has finished."""
    request: Request | None = None
    finished: bool = False
    result: Transcript | None = None
    """It stays None after an abort, or a step that failed."""
    error: ElmError | None = None


class Transcriber(Engine):
    speech: SpeechIntake

    def transcribe(self, audio: Any, **params: Any) -> list[Transcript]:
        """One result for each sound: a path, a file's bytes, or `{"array": ..., "sampling_rate": ...}`.

        `params` are `language`, `task`, `prompt`, `timestamps`, `scores`, `temperature`, `seed` and `max_tokens`.
        """
        own = TranscriptionParams(**params)
        sounds = [read_audio(each, Path()) for each in (audio if isinstance(audio, list | tuple) else [audio])]
        return list(self.transcripts(self.speech.read(sound, own) for sound in sounds))

    def transcripts(self, sounds: Iterable[Sound]) -> Iterator[Transcript]:
        """In order. A sound is taken only when there is room for it, so few are in memory."""
        sounds, jobs, seqs = iter(sounds), deque[Transcription](), self.scheduler.capacity.seqs
        try:
            while True:
                has_room = len(jobs) < _AHEAD * seqs and sum(not job.finished for job in jobs) < seqs
                if has_room and (sound := next(sounds, None)) is not None:
                    jobs.append(Transcription(self.speech.steps(sound)))
                    self.start(jobs[-1])
                elif not jobs:
                    return
                elif not jobs[0].finished:
                    self.step()
                elif (job := jobs.popleft()).result is None:
                    raise job.error or RuntimeError("A step that this sound shared with another call failed.")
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

    def _follow_up(self, job: Transcription, enqueue: Callable[[Any], None]) -> None:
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
        # It goes ahead of new sounds, whose pages would evict the window that it has just encoded.
        self._follow_up(job, self.scheduler.waiting.extendleft)


def _finish(job: Transcription, result: Transcript | None) -> None:
    job.steps.close()
    job.request, job.result, job.finished = None, result, True
    job.on_finish()
