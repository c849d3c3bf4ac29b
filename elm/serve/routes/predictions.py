"""The routes of the models that generate no text: /v1/embeddings, /classify, /v1/rerank, and a task's own."""

import base64
import json
import time
import uuid
from collections.abc import Callable
from functools import partial
from threading import Event
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import APIRouter, Request, Response
from prometheus_client import CollectorRegistry, Counter, Histogram
from pydantic import Field, NonNegativeInt, PositiveInt
from starlette.types import Receive

from elm.config import InferenceConfig
from elm.errors import RequestError
from elm.serve.errors import JSON, ApiError, json_response
from elm.serve.limits import Admission, in_bulk, on_thread, read_body, until_disconnect, with_list
from elm.serve.protocol import Fields
from elm.serve.service import SECONDS
from elm.tasks.inputs import cancelled_by
from elm.tasks.predictor import Predictor

embeddings, classification, reranking = APIRouter(), APIRouter(), APIRouter()

MAX_INPUTS = 2048
Work = Callable[[Any], Any]


class PredictionService:
    """Runs a predictor for the routes, with admission control and metrics."""

    def __init__(self, predictor: Predictor, config: InferenceConfig) -> None:
        self.predictor, self.registry = predictor, CollectorRegistry()
        self.admission, self._slots = Admission(config), config.seqs
        self._tokens = Counter("elm_prompt_tokens", "Tokens of inputs.", registry=self.registry)
        self._duration = Histogram("elm_request_seconds", "Time to an answer.", buckets=SECONDS, registry=self.registry)

    async def predict(
        self, receive: Receive, inputs: Any, read: Work | None = None, run: Work | None = None
    ) -> tuple[Any, int]:
        """Return a result for each input, by default its embedding or logits, and the number of tokens read."""
        count = len(inputs) if isinstance(inputs, list) and inputs and not isinstance(inputs[0], int) else 1
        if count > MAX_INPUTS:
            raise ApiError(400, f"The request has {count} inputs, but the server takes {MAX_INPUTS} at once.", "input")
        abandoned = Event()

        def work() -> tuple[Any, int]:
            with cancelled_by(abandoned):
                encoded = (read or self.predictor.reader.read_all)(inputs)
                return (run or self.predictor.run)(encoded), sum(len(item.ids) for item in encoded)

        # A long list runs a batch at a time, so it takes only a batch's places, and others are served between batches.
        with self.admission.holding(min(count, self._slots)), self._duration.time():
            try:
                results, tokens = await until_disconnect(receive, on_thread(work))
            finally:
                abandoned.set()
        self._tokens.inc(tokens)
        return results, tokens


class PredictionBody(Fields):
    input: Any
    model: str | None = None
    user: str | None = None


class EmbeddingBody(PredictionBody):
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: PositiveInt | None = None
    prompt_name: str | None = None


@embeddings.post("/v1/embeddings")
async def embed(http: Request) -> Response:
    body, service = await read_body(http, EmbeddingBody), http.app.state.service
    read = partial(service.predictor.reader.read_all, prompt_name=body.prompt_name)
    vectors, tokens = await service.predict(http.receive, body.input, read)
    if body.dimensions not in (None, vectors.shape[1]):
        raise RequestError(f"dimensions: This model's embeddings have {vectors.shape[1]}.", "dimensions")

    def entry(vector: np.ndarray) -> dict[str, Any]:
        if body.encoding_format == "float":
            return {"object": "embedding", "embedding": vector.tolist()}
        return {"object": "embedding", "embedding": base64.b64encode(vector.astype("<f4").tobytes()).decode()}

    return await _listing(http, vectors, entry, tokens)


@classification.post("/classify")
async def label(http: Request) -> Response:
    service = http.app.state.service
    scores, tokens = await service.predict(http.receive, (await read_body(http, PredictionBody)).input)

    def entry(logits: np.ndarray) -> dict[str, Any]:
        return service.predictor.classified(logits) | {"num_classes": len(logits)}

    return await _listing(http, scores, entry, tokens, id=f"classify-{uuid.uuid4().hex}", created=int(time.time()))


def results_router(path: str) -> APIRouter:
    """Return a route that answers with `Predictor.results`."""
    router = APIRouter()

    @router.post(path)
    async def predict(http: Request) -> Response:
        body, service = await read_body(http, PredictionBody), http.app.state.service
        results, tokens = await service.predict(http.receive, body.input, run=service.predictor.results)
        return await _listing(http, results, dict, tokens)

    return router


async def _listing(
    http: Request, rows: Any, entry: Callable[[Any], dict[str, Any]], tokens: int, **head: Any
) -> Response:
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    fields = {**head, "object": "list", "model": http.app.state.model_name, "usage": usage}

    def serialise() -> bytes:
        data = [json.dumps({"index": index, **entry(row)}) for index, row in enumerate(rows)]
        return with_list(fields, "data", data).encode()

    size = rows.size if isinstance(rows, np.ndarray) else tokens
    return Response(await in_bulk(serialise, large=size > 2**14), media_type=JSON)


class RerankDocument(Fields):
    text: str


class RerankBody(Fields):
    """A request in the format of Cohere and Jina."""

    query: str
    documents: Annotated[list[str | RerankDocument], Field(min_length=1)]
    top_n: NonNegativeInt = 0
    """0 returns all documents."""
    return_documents: bool = True
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None
    """-1 means the model's limit."""
    model: str | None = None
    user: str | None = None


@reranking.post("/v1/rerank")
async def rerank(http: Request) -> Response:
    body, service = await read_body(http, RerankBody), http.app.state.service
    reader = service.predictor.reader
    texts = [item if isinstance(item, str) else item.text for item in body.documents]
    cut_at = reader.max_length if body.truncate_prompt_tokens == -1 else body.truncate_prompt_tokens
    if cut_at is not None and not 0 < cut_at <= reader.max_length:
        raise RequestError(f"truncate_prompt_tokens: Give -1, or 1 to {reader.max_length}.", "truncate_prompt_tokens")
    read = partial(service.predictor.read_candidates, body.query, cut_at=cut_at)
    outputs, tokens = await service.predict(http.receive, texts, read)

    def respond() -> Response:
        scores, results = service.predictor.relevance(outputs), []
        for index in np.argsort(-scores, kind="stable")[: body.top_n or None].tolist():
            document: dict[str, Any] = {"document": {"text": texts[index]}} if body.return_documents else {}
            results.append({"index": index, **document, "relevance_score": float(scores[index])})
        head = {"id": f"rerank-{uuid.uuid4().hex}", "model": http.app.state.model_name}
        return json_response(head | {"usage": {"prompt_tokens": tokens, "total_tokens": tokens}, "results": results})

    return await on_thread(respond)
