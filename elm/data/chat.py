"""The one place where conversations become token ids, for training and for generation."""

import hashlib
import inspect
import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from elm.console import notice_once
from elm.data.messages import Message, Tool, read_messages, read_tools
from elm.data.replies import ReplyFormat
from elm.data.tokenizer import Tokenizer
from elm.data.tokens import Tokens, require_unicode, tokenize_spans
from elm.data.tools import ToolSupport
from elm.errors import DataError


class Chat:
    def __init__(self, tokenizer: Tokenizer, template_kwargs: Mapping[str, Any] | None = None) -> None:
        self.tokenizer = tokenizer
        self.template_kwargs = self._check_variables(template_kwargs or {})
        self.notices: set[str] = set()
        """What the user has been told about their rows, kept so that a cached store can tell it again."""

    @property
    def has_template(self) -> bool:
        return bool(self.tokenizer.chat_template)

    def prompt_text(self, messages: Any, tools: Any = None, **template_kwargs: Any) -> str:
        """The conversation, ready for the assistant's next turn."""
        variables = self._check_variables(template_kwargs)
        return self._render(*self._prepare(messages, tools), add_generation_prompt=True, **variables)

    def prompt_ids(self, messages: Any, tools: Any = None, **template_kwargs: Any) -> list[int]:
        text = self.prompt_text(messages, tools, **template_kwargs)
        return self.tokenizer.encode(require_unicode(text), add_special_tokens=False, verbose=False)

    def rendered_ids(self, messages: Any, tools: Any = None) -> list[int]:
        """The whole conversation, as a classifier reads it."""
        text = self._render(*self._prepare(messages, tools))
        return self.tokenizer.encode(require_unicode(text), add_special_tokens=False, verbose=False)

    def encode(self, messages: Any, tools: Any = None) -> Tokens:
        """The whole conversation. Each reply and its end-of-turn token are trained, unless its `weight` is 0."""
        messages, tools = self._prepare(messages, tools)
        empty = {turn["role"] for turn in messages if not turn["content"].strip() and "tool_calls" not in turn}
        if "assistant" in empty:
            self.notice("Some replies are empty. They teach the model to end its turn at once.")
        if "user" in empty:
            self.notice("Some prompts are empty, so their replies answer nothing.")
        text, replies = self._reply_format.locate(self._render, messages, tools)
        return tokenize_spans(self.tokenizer, text, replies)

    def notice(self, message: str) -> None:
        self.notices.add(message)
        notice_once(message)

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """The tokens that end a reply: EOS, and the template's own."""
        vocabulary = self.tokenizer.get_added_vocab()
        endings = self._reply_format.endings if self.has_template else ()
        ids = {vocabulary.get(ending) for ending in endings if ending.strip()} | {self.tokenizer.eos_token_id}
        return frozenset(ids - {None})

    @cached_property
    def leading_ids(self) -> list[int]:
        """What the tokenizer puts before plain text: BOS, or nothing."""
        encoded = self.tokenizer("a", return_special_tokens_mask=True)
        return encoded["input_ids"][: encoded["special_tokens_mask"].index(0)]

    @cached_property
    def fingerprint(self) -> str:
        tokenizer = self.tokenizer
        # `leading_ids` comes first, since a call clears the truncation and padding that `to_str` would record.
        parts = [self.leading_ids, tokenizer.backend_tokenizer.to_str(), tokenizer.special_tokens_map]
        parts += [tokenizer.split_special_tokens, tokenizer.chat_template, self.template_kwargs]
        return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()

    @cached_property
    def _reply_format(self) -> ReplyFormat:
        return ReplyFormat.probe(self._render, self.tokenizer.get_added_vocab(), self.tokenizer.eos_token)

    @cached_property
    def _tool_support(self) -> ToolSupport:
        return ToolSupport.probe(self._render)

    def _prepare(self, turns: Any, schemas: Any) -> tuple[list[Message], list[Tool] | None]:
        messages, tools = read_messages(turns), read_tools(schemas)
        if not self.has_template:
            raise DataError("The tokenizer has no chat template. Set model.chat_template: chatml, llama3 or a file.")
        if tools or any("tool_calls" in message or message["role"] == "tool" for message in messages):
            spelled = self._tool_support.spell_out(messages, tools)
            if spelled != messages:
                self.notice("The chat template has no place for tools, so they are written as text, in Hermes form.")
            return spelled, tools
        return messages, None

    def _render(self, messages: list[Message], tools: list[Tool] | None = None, **options: Any) -> str:
        """transformers runs the template in Jinja's immutable sandbox."""
        options = self.template_kwargs | options
        try:
            return self.tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **options)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise DataError(f"The chat template failed: {str(error).rstrip('.')}.") from error

    def _check_variables(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        """Names such as `chat_template` would steer transformers, and never reach the template."""
        if variables:
            reserved = inspect.signature(self.tokenizer.apply_chat_template).parameters.keys() - {"documents"}
            if taken := sorted(variables.keys() & (reserved | {"messages", "self"})):
                raise DataError(f"chat_template_kwargs cannot set {taken[0]}. Remove it.")
        return dict(variables)
