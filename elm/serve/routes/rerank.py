"""POST /v1/rerank, in the form of Cohere and Jina"""

import uuid
from functools import partial
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Request
from pydantic import Field, NonNegativeInt
from starlette.responses import Response

from elm.errors import RequestError
from elm.infer.reranking import read_candidates, relevance
from elm.serve.errors import json_response
from elm.serve.limits import on_thread, read_body
from elm.serve.protocol import Fields

router = APIRouter()


class RerankDocument(Fields):
    text: str


class RerankBody(Fields):
    query: str
    documents: Annotated[list[str | RerankDocument], Field(min_length=1)]
    top_n: NonNegativeInt = 0
    """0 is all."""
    return_documents: bool = True
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None
    """-1 is the model's limit."""
    model: str | None = None
    user: str | None = None


@router.post("/v1/rerank")
async def rerank(http: Request) -> Response:
    body, service = await read_body(http, RerankBody), http.app.state.service
    reader, description = service.predictor.reader, service.predictor.model.description
    texts = [each if isinstance(each, str) else each.text for each in body.documents]
    cut_at = reader.max_length if body.truncate_prompt_tokens == -1 else body.truncate_prompt_tokens
    if cut_at is not None and not 0 < cut_at <= reader.max_length:
        raise RequestError(f"truncate_prompt_tokens: Give -1, or 1 to {reader.max_length}.", "truncate_prompt_tokens")
    read = partial(read_candidates, reader, description, body.query, cut_at=cut_at)
    outputs, tokens = await service.predict(http.receive, texts, read)

    def respond() -> Response:
        scores, results = relevance(description, outputs), []
        for at in np.argsort(-scores, kind="stable")[: body.top_n or None].tolist():
            document: dict[str, Any] = {"document": {"text": texts[at]}} if body.return_documents else {}
            results.append({"index": at, **document, "relevance_score": float(scores[at])})
        head = {"id": f"rerank-{uuid.uuid4().hex}", "model": http.app.state.model_name}
        return json_response(head | {"usage": {"prompt_tokens": tokens, "total_tokens": tokens}, "results": results})

    return await on_thread(respond)
