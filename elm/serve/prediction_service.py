"""A classifier or an embedder as the routes see it."""

from collections.abc import Callable
from threading import Event
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram
from starlette.types import Receive

from elm.config import InferenceConfig
from elm.infer.cancellation import cancelled_by
from elm.infer.predictor import Predictor
from elm.serve.errors import ApiError
from elm.serve.limits import Admission, on_thread, until_disconnect
from elm.serve.service import SECONDS

MAX_INPUTS = 2048
Step = Callable[[Any], Any]


class PredictionService:
    def __init__(self, predictor: Predictor, config: InferenceConfig) -> None:
        self.predictor, self.registry = predictor, CollectorRegistry()
        self.admission, self._slots = Admission(config), config.max_num_seqs
        self._tokens = Counter("elm_prompt_tokens", "Tokens of inputs.", registry=self.registry)
        self._duration = Histogram("elm_request_seconds", "Time to an answer.", buckets=SECONDS, registry=self.registry)

    async def predict(
        self, receive: Receive, inputs: Any, read: Step | None = None, run: Step | None = None
    ) -> tuple[Any, int]:
        """A result for each input, and the count of their tokens. By default it is a vector or the logits."""
        count = len(inputs) if isinstance(inputs, list) and inputs and not isinstance(inputs[0], int) else 1
        if count > MAX_INPUTS:
            raise ApiError(400, f"The request has {count} inputs, and the server takes {MAX_INPUTS} at once.", "input")
        abandoned = Event()

        def work() -> tuple[Any, int]:
            with cancelled_by(abandoned):
                encoded = (read or self.predictor.reader.read_all)(inputs)
                return (run or self.predictor.run)(encoded), sum(len(each.ids) for each in encoded)

        # A long list runs a batch at a time, so it takes only a batch's places, and others are served between batches.
        with self.admission.holding(min(count, self._slots)), self._duration.time():
            try:
                results, tokens = await until_disconnect(receive, on_thread(work))
            finally:
                abandoned.set()
        self._tokens.inc(tokens)
        return results, tokens
