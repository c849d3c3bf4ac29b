"""POST /v1/responses"""

from dataclasses import replace

from fastapi import APIRouter, Request
from starlette.responses import Response

from elm.serve.errors import ApiError
from elm.serve.events import respond_with_events
from elm.serve.guards import answering_model, chosen_adapter, read_body
from elm.serve.offload import in_bulk
from elm.serve.responses.request import NOT_STORED, ResponsesBody
from elm.serve.responses.writer import ResponseWriter

router = APIRouter()


@router.post("/v1/responses")
async def create_response(http: Request) -> Response:
    body = await read_body(http, ResponsesBody)
    tokenizer = http.app.state.service.engine.tokenizer

    def count_tokens(text: str) -> int:
        return len(tokenizer.encode(text, add_special_tokens=False, verbose=False))

    writer = ResponseWriter(body, answering_model(http, body.model), count_tokens)
    conversation = replace(await in_bulk(body.translated), adapter=chosen_adapter(http, body.model))
    return await respond_with_events(http, conversation, writer, streams=body.stream)


@router.api_route("/v1/responses/{rest:path}", methods=["GET", "POST", "DELETE"])
async def stored_response() -> None:
    raise ApiError(404, f"{NOT_STORED} to POST /v1/responses.")
