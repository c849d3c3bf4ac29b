"""POST /v1/audio/transcriptions"""

import asyncio
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from typing import Any, Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.responses import PlainTextResponse, Response
from starlette.types import Receive

from elm.config import InferenceConfig
from elm.data.media import Media
from elm.data.media.speech import language_codes
from elm.errors import DataError, RequestError
from elm.infer.sampling.params import request_error
from elm.infer.transcriber import Steps, Transcriber, Transcript, Transcription, TranscriptionParams
from elm.serve.errors import SERVER_ERROR, ApiError, json_response
from elm.serve.limits import Admission, read_form, require_model, until_disconnect
from elm.serve.service import Metrics, Worker

# The spectrogram of a long clip takes a gigabyte while it is computed.
_DECODED_AT_ONCE = 2
MAX_UPLOAD_BYTES = 25 * 2**20
router = APIRouter()


class TranscriptionForm(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: str | None = None
    language: str | None = None
    prompt: str | None = None
    temperature: float | None = Field(None, ge=0, le=1)
    seed: int | None = None
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: Literal["segment"] | None = None
    stream: Literal["false", "False"] | None = None


@router.post("/v1/audio/transcriptions")
async def transcribe(http: Request) -> Response:
    service, fields = http.app.state.service, await read_form(http, MAX_UPLOAD_BYTES)
    if not isinstance(content := dict(fields).get("file"), bytes):
        raise RequestError("file: Upload the audio as a file in this field.", "file")
    form = _form([(name, value) for name, value in fields if value is not content])
    require_model(form.model or http.app.state.model_name, http.app.state.model_name)
    kind = form.response_format
    if form.timestamp_granularities and kind != "verbose_json":
        raise RequestError("timestamp_granularities needs response_format verbose_json.", "timestamp_granularities")
    given = form.model_dump(include={"language", "prompt", "temperature", "seed"})
    params = TranscriptionParams(
        **given, timestamps=kind not in ("json", "text") or None, scores=kind == "verbose_json"
    )

    def prepare() -> Steps:
        speech = service.engine.speech
        try:
            return speech.steps(speech.read(Media("The file", content), params))
        except DataError as error:
            raise RequestError(str(error), "file") from error

    transcript = await service.transcribe(http.receive, prepare)
    if kind in ("srt", "vtt"):
        return PlainTextResponse(subtitles(transcript, kind))
    if kind == "text":
        return PlainTextResponse(transcript.text + "\n")
    details = _details(transcript, form.temperature or 0) if kind == "verbose_json" else {}
    usage = {"type": "duration", "seconds": math.ceil(transcript.duration)}
    return json_response({"text": transcript.text, **details, "usage": usage})


def _form(fields: list[tuple[str, str | bytes]]) -> TranscriptionForm:
    """A list comes as a field that is repeated, with `[]` after its name. An empty field counts as absent."""
    given: dict[str, str | bytes] = {}
    for name, value in ((name.partition("[")[0], value) for name, value in fields if value != ""):
        if given.setdefault(name, value) != value:
            raise RequestError(f"{name:.200}: Several values are not supported.", name[:200])
    try:
        return TranscriptionForm.model_validate(given)
    except ValidationError as error:
        raise request_error(error) from error


def _details(transcript: Transcript, temperature: float) -> dict[str, Any]:
    names = (name for name, code in language_codes().items() if code == transcript.language)
    segments = [
        {"id": number, **asdict(segment), "temperature": temperature, "compression_ratio": segment.compression_ratio}
        for number, segment in enumerate(transcript.segments)
    ]
    return {"language": next(names, transcript.language), "duration": transcript.duration, "segments": segments}


def subtitles(transcript: Transcript, kind: str) -> str:
    cues = ["WEBVTT\n\n"] if kind == "vtt" else []
    spoken = (segment for segment in transcript.segments if segment.text.strip())
    for number, segment in enumerate(spoken, 1):
        times = " --> ".join(_clock(time, "." if kind == "vtt" else ",") for time in (segment.start, segment.end))
        # A blank line or an arrow in the text would end the cue.
        text = " ".join(segment.text.split()).replace("-->", "->")
        cues.append(f"{times}\n{text}\n\n" if kind == "vtt" else f"{number}\n{times}\n{text}\n\n")
    return "".join(cues)


def _clock(time: float, point: str) -> str:
    seconds, milliseconds = divmod(round(1000 * time), 1000)
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{point}{milliseconds:03}"


class TranscriptionService:
    def __init__(self, engine: Transcriber, config: InferenceConfig) -> None:
        self.engine, self.worker, self.metrics = engine, Worker(engine), Metrics(engine)
        self.registry = self.metrics.registry
        self.admission = Admission(config)
        # Further clips wait undecoded, which takes less memory.
        self._decoded = asyncio.Semaphore(config.seqs + _DECODED_AT_ONCE)
        self._decoders = ThreadPoolExecutor(_DECODED_AT_ONCE, "audio")

    async def transcribe(self, receive: Receive, prepare: Callable[[], Steps]) -> Transcript:
        """Transcribe one clip, or stop if the client leaves. `prepare` decodes the audio, so it runs on a thread."""
        arrival = time.monotonic()
        with self.admission.holding(1):
            transcript = await until_disconnect(receive, self._run(prepare))
        self.metrics.duration.observe(time.monotonic() - arrival)
        return transcript

    async def _run(self, prepare: Callable[[], Steps]) -> Transcript:
        loop = asyncio.get_running_loop()
        async with self._decoded:
            steps = await loop.run_in_executor(self._decoders, prepare)
            finished = asyncio.Event()
            wake = partial(loop.call_soon_threadsafe, finished.set)
            job = Transcription(steps, wake, lambda request: self.metrics.count(request.result))
            self.worker.call(partial(self.engine.start, job))
            try:
                await finished.wait()
            finally:
                self.worker.call(partial(self.engine.cancel, job))
        if job.result is None:
            raise job.error or ApiError(500, SERVER_ERROR)
        return job.result
