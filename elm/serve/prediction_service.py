"""A classifier or an embedder as the routes see it."""

from collections.abc import Callable
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram

from elm.config import InferenceConfig
from elm.infer.predictor import Predictor
from elm.serve.admission import Admission
from elm.serve.errors import ApiError
from elm.serve.metrics import SECONDS
from elm.serve.offload import on_thread

MAX_INPUTS = 2048
Step = Callable[[Any], Any]


class PredictionService:
    def __init__(self, predictor: Predictor, config: InferenceConfig) -> None:
        self.predictor, self.registry = predictor, CollectorRegistry()
        self._admission = Admission(config)
        self._tokens = Counter("elm_prompt_tokens", "Tokens of inputs.", registry=self.registry)
        self._duration = Histogram("elm_request_seconds", "Time to an answer.", buckets=SECONDS, registry=self.registry)

    async def predict(self, inputs: Any, read: Step | None = None, run: Step | None = None) -> tuple[Any, int]:
        """A result for each input, and the count of their tokens. By default it is a vector or the logits."""
        count = len(inputs) if isinstance(inputs, list) and inputs and not isinstance(inputs[0], int) else 1
        if count > MAX_INPUTS:
            raise ApiError(400, f"The request has {count} inputs, and the server takes {MAX_INPUTS} at once.", "input")
        with self._admission.holding(count, may_exceed=True), self._duration.time():
            encoded = await on_thread(lambda: (read or self.predictor.reader.read_all)(inputs))
            results = await on_thread(lambda: (run or self.predictor.run)(encoded))
        self._tokens.inc(tokens := sum(len(each.ids) for each in encoded))
        return results, tokens
