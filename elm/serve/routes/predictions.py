"""POST /v1/embeddings, /classify, /token-classification and /question-answering"""

import base64
import json
import time
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np
from fastapi import APIRouter, Request
from pydantic import PositiveInt
from starlette.responses import Response

from elm.errors import RequestError
from elm.serve.errors import JSON
from elm.serve.limits import in_bulk, read_body, with_list
from elm.serve.protocol import Fields

embeddings, classify, tag, answer = APIRouter(), APIRouter(), APIRouter(), APIRouter()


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

    def encoded(vector: np.ndarray) -> Any:
        return (
            vector.tolist()
            if body.encoding_format == "float"
            else base64.b64encode(vector.astype("<f4").tobytes()).decode()
        )

    return await _listing(http, vectors, lambda vector: {"object": "embedding", "embedding": encoded(vector)}, tokens)


@classify.post("/classify")
async def label(http: Request) -> Response:
    service = http.app.state.service
    scores, tokens = await service.predict(http.receive, (await read_body(http, PredictionBody)).input)

    def entry(logits: np.ndarray) -> dict[str, Any]:
        return service.predictor.classified(logits) | {"num_classes": len(logits)}

    return await _listing(http, scores, entry, tokens, id=f"classify-{uuid.uuid4().hex}", created=int(time.time()))


@tag.post("/token-classification")
@answer.post("/question-answering")
async def find_spans(http: Request) -> Response:
    body, service = await read_body(http, PredictionBody), http.app.state.service
    results, tokens = await service.predict(http.receive, body.input, run=service.predictor.results)
    return await _listing(http, results, dict, tokens)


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
