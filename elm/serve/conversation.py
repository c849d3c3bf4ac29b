"""The path that the chat, Responses and Messages APIs share, from a conversation to the parts of a reply."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, TypeVar

from fastapi import Request as HttpRequest

from elm.data import Chat
from elm.data.chat.messages import read_text
from elm.errors import DataError, RequestError
from elm.infer.requests.preprocessor import ChatOptions, Ending, Preprocessor
from elm.infer.requests.reply_syntax import REASONING
from elm.infer.requests.sequence import Completion, Request
from elm.infer.sampling.params import SamplingParams
from elm.serve.reply_reader import Part, ReplyReader
from elm.serve.service import Job, Service
from elm.serve.tool_calls import Call, calls_schema

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Message = dict[str, Any]
T = TypeVar("T")
# DeepSeek's templates have a variable of the name that others give a turn's field.
_THINKING_SWITCH = re.compile(r"(?<![\w.])thinking is (not )?defined")


@dataclass(frozen=True)
class Conversation:
    """A request in the chat API's terms, into which the other APIs are translated."""

    messages: list[Message]
    sampling: Mapping[str, Any] = field(default_factory=dict)
    """Fields of `SamplingParams`."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] = "auto"
    only_tool: str | None = None
    parallel_tool_calls: bool = True
    variables: Mapping[str, Any] = field(default_factory=dict)
    thinking: bool | None = None
    """Whether the model should reason. It reaches only a template that has a switch for that."""
    effort: Effort | None = None
    ending: Ending = "prompt"
    adapter: str | None = None

    async def start(self, http: HttpRequest, *, streams: bool) -> Job:
        service: Service = http.app.state.service
        count, preprocessor = self.sampling.get("n", 1), service.engine.preprocessor
        return await service.start(http.receive, count, lambda: [self.request(preprocessor)], streams=streams)

    def request(self, preprocessor: Preprocessor) -> Request:
        sampling, tools = dict(self.sampling), self._callable_tools()
        if self.tool_choice == "required":
            if not tools:
                raise RequestError("tool_choice asks for a function that tools does not list.", "tool_choice")
            sampling["json_schema"] = calls_schema([tool["function"] for tool in tools])
        params, calls = SamplingParams(**sampling), bool(tools) and self.tool_choice == "auto"
        reply = partial(preprocessor.reply, calls=calls, adapter=self.adapter)
        return self._rendered(preprocessor.chat, lambda turns, options: reply(turns, params, options))

    def token_ids(self, preprocessor: Preprocessor) -> list[int]:
        """Return the prompt's token ids, even if they are too many for the model."""
        return self._rendered(
            preprocessor.chat, lambda turns, options: preprocessor.encode(turns, options, must_fit=False)
        ).ids

    def reader(self, preprocessor: Preprocessor, request: Request) -> "Reply":
        assert request.opening is not None
        forced = self.tool_choice == "required"
        reader = ReplyReader(preprocessor.syntax, request.opening, self._callable_tools(), forced=forced)
        return Reply(reader, self.parallel_tool_calls)

    def template_variables(self, template: str) -> dict[str, Any]:
        """Thinking and its effort reach the template by the names that it knows."""
        effort, thinking = self.effort, self.thinking
        if thinking is None and effort is not None:
            thinking = effort != "none"
        switches: dict[str, Any] = {"reasoning_effort": effort} if effort and "reasoning_effort" in template else {}
        if thinking is not None and "enable_thinking" in template:
            switches["enable_thinking"] = thinking
        elif thinking is not None and _THINKING_SWITCH.search(template):
            switches["thinking"] = thinking
        if effort not in (None, "none") and not switches:
            raise RequestError("reasoning_effort: This model's chat template takes none.", "reasoning_effort")
        return switches | dict(self.variables)

    def _callable_tools(self) -> list[dict[str, Any]]:
        tools = [] if self.tool_choice == "none" else self.tools
        return [tool for tool in tools if self.only_tool in (None, tool["function"]["name"])]

    def _rendered(self, chat: Chat, use: Callable[[list[Message], ChatOptions], T]) -> T:
        if not all(self.messages):
            raise RequestError("messages: A turn is empty.", "messages")
        options = ChatOptions(self.tools, self.template_variables(str(chat.tokenizer.chat_template)), self.ending)
        turns = [_with_reasoning_placed(turn, chat) for turn in _with_results_named(self.messages)]
        try:
            return use(turns, options)
        except DataError:
            # gpt-oss's template has one place for the reasoning and the text of a turn with calls.
            shorter = [_without_second_text(turn, chat) for turn in turns]
            if shorter == turns:
                raise
            return use(shorter, options)


@dataclass
class Reply:
    """Parses one choice into parts, as its pieces arrive."""

    _reader: ReplyReader
    _parallel: bool
    call_count: int = 0

    def read(self, piece: Completion) -> list[Part]:
        parts = []
        found = self._reader.feed(piece.text)
        if piece.finish_reason:
            found += self._reader.finish(is_cut=piece.finish_reason == "length")
        for part in found:
            if not isinstance(part, Call) or self._parallel or not self.call_count:
                parts.append(part)
                self.call_count += isinstance(part, Call)
        return parts


def add_turn(turns: list[Message], role: str, parts: Sequence[Message] = (), **fields: Any) -> None:
    """Add a turn, or extend the last one if it has this role, since many templates need roles to alternate."""
    if role == "tool" or not turns or turns[-1]["role"] != role:
        turns.append({"role": role, "content": []})
    turn = turns[-1]
    if turn["content"] and parts:
        turn["content"].append({"type": "text", "text": "\n\n"})
    turn["content"] += parts
    for name, value in fields.items():
        turn[name] = turn[name] + value if name in turn else value


def _with_results_named(turns: list[Message]) -> list[Message]:
    """Some templates write a result under its function's name, where the APIs give only the id of its call."""
    names: dict[str, Any] = {}
    named = []
    for turn in turns:
        for call in calls if isinstance(calls := turn.get("tool_calls"), list) else ():
            if isinstance(call, dict) and isinstance(call.get("function"), dict):
                names[str(call.get("id"))] = call["function"].get("name")
        name = names.get(str(turn["tool_call_id"])) if "tool_call_id" in turn else None
        named.append({"name": name, **turn} if name else turn)
    return named


def _with_reasoning_placed(turn: Message, chat: Chat) -> Message:
    """Clients send reasoning back by either name, and a template reads its own."""
    if not (reasoning := turn.get(REASONING) or turn.get("reasoning")) or not chat.has_template:
        return turn
    if not isinstance(reasoning, str):
        raise RequestError(f"messages: {REASONING} must be text.", "messages")
    return turn | {"content": turn.get("content") or "", chat.rewriter.reasoning_field or REASONING: reasoning}


def _without_second_text(turn: Message, chat: Chat) -> Message:
    key = chat.rewriter.reasoning_field if chat.has_template else None
    if not (key and turn.get("tool_calls") and turn.get(key)):
        return turn
    text = read_text(turn.get("content") or "", "A turn with calls")
    return turn | {"content": "", key: f"{turn[key]}\n\n{text}".strip()}
