"""A speech model's engine as its route sees it."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from starlette.types import Receive

from elm.config import InferenceConfig
from elm.infer.speech_intake import Steps
from elm.infer.transcriber import Transcriber, Transcription
from elm.infer.transcripts import Transcript
from elm.serve.admission import Admission, until_disconnect
from elm.serve.errors import SERVER_FAULT, ApiError
from elm.serve.metrics import Metrics
from elm.serve.worker import Worker

# The spectrogram of a long sound takes a gigabyte while it is computed.
_DECODED_AT_ONCE = 2


class TranscriptionService:
    def __init__(self, engine: Transcriber, config: InferenceConfig) -> None:
        self.engine, self.worker, self.metrics = engine, Worker(engine), Metrics(engine)
        self.registry = self.metrics.registry
        self.admission = Admission(config)
        # Further sounds wait undecoded, which takes less memory.
        self._decoded = asyncio.Semaphore(config.max_num_seqs + _DECODED_AT_ONCE)
        self._decoders = ThreadPoolExecutor(_DECODED_AT_ONCE, "audio")

    async def transcribe(self, receive: Receive, prepare: Callable[[], Steps]) -> Transcript:
        """`prepare` decodes the sound, so it runs on a thread. The work ends if the client leaves."""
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
            raise job.error or ApiError(500, SERVER_FAULT)
        return job.result
