"""A request's body, and the conversation that it stands for."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt

from elm.serve.conversation import Conversation, Effort, Message, add_turn
from elm.serve.protocol import Fields, MetadataFields, NamedSchema, SamplingFields, as_text_part

NOT_STORED = "elm stores no responses. Send the whole conversation as input"


def _not_stored(value: Any) -> Any:
    if value:
        raise ValueError(NOT_STORED)
    return value


def _typed(item: Any) -> Any:
    """A message need not say that it is one."""
    if isinstance(item, dict) and item.get("type", "message" if "role" in item else None) in (None, "item_reference"):
        raise ValueError(f"this refers to a stored item, and {NOT_STORED}")
    return {"type": "message", **item} if isinstance(item, dict) else item


Stored = Annotated[Any, AfterValidator(_not_stored)]


class TextPart(Fields):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str
    # What clients send back of an output, and add to it.
    annotations: Any = None
    logprobs: Any = None
    parsed: Any = None


class ImagePart(Fields):
    type: Literal["input_image"]
    image_url: str
    detail: str | None = None
    file_id: Stored = None


Content = Annotated[
    list[Annotated[TextPart | ImagePart, Field(discriminator="type")]], BeforeValidator(as_text_part("input_text"))
]


class Item(Fields):
    id: str | None = None
    status: str | None = None


class MessageItem(Item):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: Content
    phase: str | None = None


class ReasoningItem(Item):
    type: Literal["reasoning"]
    content: list[TextPart] = []
    summary: list[TextPart] = []
    encrypted_content: None = None


class CallItem(Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str
    parsed_arguments: Any = None


class ResultItem(Item):
    type: Literal["function_call_output"]
    call_id: str
    output: Content
    name: str | None = None


InputItem = Annotated[
    MessageItem | ReasoningItem | CallItem | ResultItem, Field(discriminator="type"), BeforeValidator(_typed)
]


class FunctionTool(Fields):
    type: Literal["function"]
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class TextFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"]


class TextConfig(Fields):
    format: TextFormat = TextFormat(type="text")
    verbosity: Literal["medium"] = "medium"


class ReasoningConfig(Fields):
    effort: Effort | None = None
    summary: Literal["auto"] | None = None
    """The reasoning is returned whole."""


class StreamOptions(Fields):
    include_obfuscation: Literal[False] = False


class ResponsesBody(MetadataFields, SamplingFields):
    model: str | None = None
    input: Annotated[
        list[InputItem],
        BeforeValidator(lambda given: [{"role": "user", "content": given}] if isinstance(given, str) else given),
    ] = Field(min_length=1, max_length=10_000)
    instructions: str | None = None
    max_output_tokens: PositiveInt | None = None
    tools: list[FunctionTool] = Field([], max_length=128)
    tool_choice: Literal["none", "auto", "required"] | FunctionTool = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    truncation: Literal["disabled"] = "disabled"
    # Clients ask for it to send reasoning back, for which the plain text serves.
    include: list[Literal["reasoning.encrypted_content"]] = []
    store: Stored = False
    background: Stored = False
    previous_response_id: Stored = None
    conversation: Stored = None
    prompt: Stored = None

    def translated(self) -> Conversation:
        form, choice = self.text.format, self.tool_choice
        schema = {"text": None, "json_object": {"type": "object"}, "json_schema": form.definition}[form.type]
        functions = [tool.model_dump(exclude={"type"}, exclude_none=True) for tool in self.tools]
        return Conversation(
            self._turns(),
            self.sampling() | {"max_tokens": self.max_output_tokens, "json_schema": schema},
            tools=[{"type": "function", "function": function} for function in functions],
            tool_choice="required" if isinstance(choice, FunctionTool) else choice,
            only_tool=choice.name if isinstance(choice, FunctionTool) else None,
            parallel_tool_calls=self.parallel_tool_calls,
            variables=self.chat_template_kwargs,
            effort=self.reasoning.effort,
        )

    def _turns(self) -> list[Message]:
        turns: list[Message] = []
        if self.instructions:
            add_turn(turns, "system", [{"type": "text", "text": self.instructions}])
        for item in self.input:
            if isinstance(item, MessageItem):
                add_turn(turns, item.role.replace("developer", "system"), _parts(item.content))
            elif isinstance(item, ReasoningItem):
                add_turn(
                    turns, "assistant", reasoning_content="".join(part.text for part in item.content or item.summary)
                )
            elif isinstance(item, CallItem):
                call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
                add_turn(turns, "assistant", tool_calls=[call])
            else:
                add_turn(turns, "tool", _parts(item.output), tool_call_id=item.call_id)
        return turns


def _parts(content: list[TextPart | ImagePart]) -> list[dict[str, Any]]:
    return [
        {"type": "text", "text": part.text}
        if isinstance(part, TextPart)
        else {"type": "image_url", "image_url": {"url": part.image_url, "detail": part.detail}}
        for part in content
    ]
