"""POST /v1/messages and /v1/messages/count_tokens"""

from dataclasses import replace

from fastapi import APIRouter, Request
from starlette.responses import Response

from elm.serve.events import respond_with_events
from elm.serve.guards import answering_model, chosen_adapter, read_body
from elm.serve.messages.request import MessagesBody, PromptBody
from elm.serve.messages.writer import MessageWriter
from elm.serve.offload import in_bulk

router = APIRouter()


@router.post("/v1/messages")
async def create_message(http: Request) -> Response:
    body = await read_body(http, MessagesBody)
    writer = MessageWriter(answering_model(http, body.model))
    conversation = replace(await in_bulk(body.conversation), adapter=chosen_adapter(http, body.model))
    return await respond_with_events(http, conversation, writer, streams=body.stream)


@router.post("/v1/messages/count_tokens")
async def count_tokens(http: Request) -> dict[str, int]:
    body, service = await read_body(http, PromptBody), http.app.state.service
    ids = await service.run_on_thread(lambda: body.translated().token_ids(service.engine.intake))
    return {"input_tokens": len(ids)}
