"""POST /tokenize and /detokenize, as in vLLM"""

from typing import Any

from fastapi import APIRouter, Request
from pydantic import Field, NonNegativeInt
from starlette.responses import Response

from elm.data.tokens import require_unicode
from elm.errors import RequestError
from elm.infer.requests.preprocessor import ChatOptions, Ending, Preprocessor
from elm.serve.conversation import Conversation
from elm.serve.errors import JSON
from elm.serve.limits import dumps, read_body
from elm.serve.protocol import Fields
from elm.serve.routes.chat import ChatTool

router = APIRouter()


class TokenizeBody(Fields):
    model: str | None = None
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = Field(None, min_length=1, max_length=10_000)
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    tools: list[ChatTool] = Field([], max_length=128)
    chat_template_kwargs: dict[str, Any] = {}
    return_token_strs: bool = False

    def token_ids(self, preprocessor: Preprocessor) -> list[int]:
        """Return the token ids that the completion routes would read."""
        if (self.prompt is None) == (self.messages is None):
            raise RequestError("Give either prompt or messages.", "prompt")
        if self.messages is not None:
            return self._conversation(self.messages).token_ids(preprocessor)
        if self.tools or self.chat_template_kwargs or self.continue_final_message:
            raise RequestError("tools, chat_template_kwargs and continue_final_message go with messages.", "prompt")
        if self.add_special_tokens is False:
            return preprocessor.chat.tokenizer.encode(
                require_unicode(self.prompt or ""), add_special_tokens=False, verbose=False
            )
        return preprocessor.encode(self.prompt, ChatOptions(), must_fit=False).ids

    def _conversation(self, messages: list[dict[str, Any]]) -> Conversation:
        if self.add_special_tokens:
            raise RequestError("add_special_tokens: The chat template writes those.", "add_special_tokens")
        if self.continue_final_message and self.add_generation_prompt:
            raise RequestError(
                "add_generation_prompt must be false with continue_final_message.", "add_generation_prompt"
            )
        ending: Ending = "none" if self.add_generation_prompt is False else "prompt"
        return Conversation(
            messages,
            tools=[tool.model_dump(exclude_none=True) for tool in self.tools],
            variables=self.chat_template_kwargs,
            ending="continue" if self.continue_final_message else ending,
        )


class DetokenizeBody(Fields):
    model: str | None = None
    tokens: list[NonNegativeInt]


@router.post("/tokenize")
async def tokenize(http: Request) -> Response:
    body, service = await read_body(http, TokenizeBody), http.app.state.service
    preprocessor: Preprocessor = service.engine.preprocessor

    def answer() -> str:
        ids = body.token_ids(preprocessor)
        strings = preprocessor.chat.tokenizer.convert_ids_to_tokens(ids) if body.return_token_strs else None
        return dumps(
            {"count": len(ids), "max_model_len": preprocessor.max_length, "tokens": ids, "token_strs": strings}
        )

    return Response(await service.run_on_thread(answer), media_type=JSON)


@router.post("/detokenize")
async def detokenize(http: Request) -> Response:
    body, service = await read_body(http, DetokenizeBody), http.app.state.service
    tokenizer = service.engine.tokenizer

    def answer() -> str:
        if (largest := max(body.tokens, default=0)) >= len(tokenizer):
            raise RequestError(f"tokens: {largest} is outside the vocabulary of {len(tokenizer)} tokens.", "tokens")
        return dumps({"prompt": service.engine.preprocessor.decode(body.tokens)})

    return Response(await service.run_on_thread(answer), media_type=JSON)
