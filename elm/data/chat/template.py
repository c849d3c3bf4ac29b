"""The one place where conversations become token ids, for training and for generation."""

import inspect
import json
from collections.abc import Mapping
from copy import copy
from functools import cached_property, partial
from typing import Any

from elm.data.chat.messages import TOOL_FIELDS, Message, Tool, read_messages, read_tools, with_more_tools
from elm.data.chat.replies import Replies, ReplyFormat, render_marked
from elm.data.chat.rewrites import PROBE, Render, TemplateInput, TemplateRewriter, try_render
from elm.data.media.images import ImageReader
from elm.data.media.markers import MARKER, NEXT_IMAGE, ImageMarkers, as_parts
from elm.data.notes import is_collecting, note, note_rewrite
from elm.data.tokenizer import Tokenizer
from elm.data.tokens import Tokens, head_of, require_unicode, tokenize_spans
from elm.errors import DataError
from elm.files import checksum

_MAX_VARIANTS = 64

_Prepared = tuple[list[Message], list[Tool] | None]


class Chat:
    """A tokenizer with its chat template. `encode` gives training tokens, and `prompt_ids` a generation prompt.

    `vocab_size` and `max_positions` are the model's, if there is a model. `images` is set if the model reads images.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        template_kwargs: Mapping[str, Any] | None = None,
        vocab_size: int | None = None,
        images: ImageReader | None = None,
        max_positions: int | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.template_kwargs = self._check_variables(template_kwargs or {})
        self.vocab_size = vocab_size
        self.images = images
        self.max_positions = max_positions
        self._uses_template = True
        self._markers: ImageMarkers | None = None
        self._variants: dict[str, Chat] = {}

    @property
    def has_template(self) -> bool:
        return self._uses_template and bool(self.tokenizer.chat_template)

    @cached_property
    def without_template(self) -> "Chat":
        """A copy for rows of plain text, which are joined without the template."""
        chat = Chat(self.tokenizer, self.template_kwargs, self.vocab_size, self.images)
        chat._uses_template = False
        return chat

    def with_variables(self, variables: Mapping[str, object]) -> "Chat":
        """Return a copy with a row's template variables."""
        key = json.dumps(variables, default=str)
        if key not in self._variants:
            if len(self._variants) == _MAX_VARIANTS:
                self._variants.popitem()
            merged = {**self.template_kwargs, **variables}
            self._variants[key] = Chat(self.tokenizer, merged, self.vocab_size, self.images)
        return self._variants[key]

    def with_markers(self, markers: ImageMarkers) -> "Chat":
        """Return a copy for one row or request with images. Its prompts still need `ImageMarkers.expanded`."""
        if self.has_template:
            _ = self.rewriter, self._reply_format, self._takes_parts  # Probe once, and not in each copy.
        chat = copy(self)
        chat._markers = markers
        return chat

    def prompt_ids(self, messages: object, tools: object = None, **template_kwargs: object) -> list[int]:
        """Tokenize the conversation with the generation prompt."""
        return self._ids(self.prompt_text(messages, tools, **template_kwargs))

    def prompt_text(self, messages: object, tools: object = None, **template_kwargs: object) -> str:
        variables = self._check_variables(template_kwargs)
        # Most templates drop earlier reasoning from a prompt on purpose.
        messages, tools = self._prepare(messages, tools, reasoning=False)
        return self._render_noting(messages, tools, add_generation_prompt=True, **variables)

    def open_text(self, messages: object, tools: object, variables: Mapping[str, object], *, continues: bool) -> str:
        """Render without the generation prompt. With `continues`, the text ends inside the last turn."""
        messages, tools = self._prepare(messages, tools, reasoning=False)
        return self._render(messages, tools, continue_final_message=continues, **self._check_variables(variables))

    def rendered_ids(self, messages: object, tools: object = None, max_length: int | None = None) -> list[int]:
        """Tokenize the whole conversation, as a classifier reads it. A long one stops a little past `max_length`."""
        return self._ids(head_of(self.tokenizer, self._render_noting(*self._prepare(messages, tools)), max_length))

    def encode(
        self, messages: object, tools: object = None, max_length: int | None = None, *, scored: bool = False
    ) -> Tokens:
        """Tokenize for training. Each reply and its end-of-turn token are trained, unless its `weight` is 0.

        A `scored` conversation gets no end that the template does not write, as a reward model will never see one.
        """
        messages, tools = self._prepare(messages, tools)
        replies = Replies(self._reply_format, self._render, messages, tools)
        text = replies.text if scored else replies.text + replies.added
        if self._markers is None:
            return tokenize_spans(self.tokenizer, text, replies.spans, max_length)
        tokens = tokenize_spans(self.tokenizer, *self._markers.expanded(text, replies.spans, None), max_length)
        self._markers.count_within(tokens.ids[:max_length])
        return tokens

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """The tokens that end a reply: EOS, and the template's own."""
        vocabulary = self.tokenizer.get_added_vocab()
        stops = self._reply_format.stops if self.has_template else ()
        return frozenset({*map(vocabulary.get, stops), self.tokenizer.eos_token_id} - {None})

    @cached_property
    def leading_ids(self) -> list[int]:
        """The ids that the tokenizer puts before plain text: BOS, or none."""
        encoded = self.tokenizer("a", return_special_tokens_mask=True)
        return encoded["input_ids"][: encoded["special_tokens_mask"].index(0)]

    @cached_property
    def fingerprint(self) -> str:
        tokenizer = self.tokenizer
        # `leading_ids` comes first, since a call clears the truncation and padding that `to_str` would record.
        parts = [self.leading_ids, tokenizer.backend_tokenizer.to_str(), tokenizer.special_tokens_map]
        parts += [tokenizer.split_special_tokens, tokenizer.chat_template, self.template_kwargs]
        parts += [self.images.settings] if self.images else []
        return checksum(json.dumps(parts, sort_keys=True, default=str))

    @cached_property
    def rewriter(self) -> TemplateRewriter:
        return TemplateRewriter(self._render, str(self.tokenizer.chat_template))

    @cached_property
    def template_input(self) -> TemplateInput:
        return TemplateInput(lambda messages, tools: self._apply(self.for_template(messages), tools))

    @cached_property
    def _reply_format(self) -> ReplyFormat:
        return ReplyFormat.probe(self._render, self.tokenizer.get_added_vocab(), self.tokenizer.eos_token)

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(require_unicode(text), add_special_tokens=False, verbose=False)

    def _prepare(self, turns: object, schemas: object, *, reasoning: bool = True) -> _Prepared:
        messages, tools = read_messages(turns), read_tools(schemas)
        if not self.has_template:
            raise DataError("The tokenizer has no chat template. Set model.chat_template: chatml, llama3 or a file.")
        if self._markers is not None:
            messages = self._markers.placed(messages)
        for message in messages:
            if not message["content"].strip() and "tool_calls" not in message:
                note_empty(message["role"])
            for key in TOOL_FIELDS:
                if message.get(key) and not self.rewriter.writes_field(key, message):
                    tools = with_more_tools(tools, message.pop(key))
        if reasoning:
            messages = self.rewriter.with_reasoning(messages)
        messages = self.rewriter.with_system(self.rewriter.with_tools(messages, tools))
        if is_collecting() and self.template_input.fit(messages, tools) != (messages, tools):
            note_rewrite("input")
        return messages, tools

    def _render_noting(self, messages: list[Message], tools: list[Tool] | None, **options: Any) -> str:
        """Render a row that trains no reply. Whatever the template drops gives a note instead of an error."""
        render: Render = partial(self._render, **options)
        text = render(messages, tools)
        if is_collecting():
            try:
                render_marked(render, messages, tools)
            except DataError as error:
                note(str(error))
        return text

    def for_template(self, messages: list[Message]) -> list[Message]:
        """Convert content to lists of parts, for turns with images and for templates that read no plain text."""
        if self.images is None:
            return messages

        def written(content: object) -> Any:
            if not isinstance(content, str):
                return content
            if not MARKER.search(content):
                return content if self._takes_text else as_parts(content)
            return as_parts(content) if self._takes_parts else MARKER.sub(lambda _: images.placeholder, content)

        images = self.images
        return [{**message, "content": written(message["content"])} for message in messages]

    @cached_property
    def _takes_text(self) -> bool:
        return PROBE in self._try(PROBE)

    @cached_property
    def _takes_parts(self) -> bool:
        return self.images is not None and self.images.placeholder in self._try(as_parts(NEXT_IMAGE + PROBE))

    def _try(self, content: object) -> str:
        return try_render(self._apply, [{"role": "user", "content": content}])

    def _render(self, messages: list[Message], tools: list[Tool] | None = None, **options: object) -> str:
        messages, tools = self.template_input.fit(messages, tools)
        return self._apply(self.for_template(messages), tools, **options)

    def _apply(self, messages: list[Message], tools: list[Tool] | None, **options: object) -> str:
        """transformers runs the template in Jinja's immutable sandbox."""
        options = self.template_kwargs | options
        try:
            return self.tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **options)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise DataError(f"The chat template failed: {str(error).rstrip('.')}.") from error

    def _check_variables(self, variables: Mapping[str, object]) -> dict[str, Any]:
        """Names such as `chat_template` would steer transformers, and never reach the template."""
        if variables:
            reserved = inspect.signature(self.tokenizer.apply_chat_template).parameters.keys() - {"documents"}
            if taken := sorted(variables.keys() & (reserved | {"messages", "self"})):
                raise DataError(f"chat_template_kwargs cannot set {taken[0]}. Remove it.")
        return dict(variables)


def note_empty(role: str) -> None:
    if role == "assistant":
        note("Some replies are empty. They teach the model to end its turn at once.")
    elif role == "user":
        note("Some prompts are empty, so their replies answer nothing.")
