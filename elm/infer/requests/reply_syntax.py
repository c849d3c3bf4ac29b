"""How a model marks the reasoning and the tool calls in its replies, as templates for transformers' response parser."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files
from typing import Any

import yaml

from elm.console import warn
from elm.data.chat.messages import REASONING_FIELDS
from elm.data.tokenizer import Tokenizer

CALLS, REASONING, CONTENT = "tool_calls", "reasoning_content", "content"
_NAMED_CALL = {"function": {"name": "{name}", "arguments": "{content}"}}
# The parser is given only the reply, so its anchor for the reply's start must match nothing.
_NO_ANCHOR = "(?!)"


@dataclass(frozen=True)
class Reasoning:
    open: str
    close: str
    marker: str = ""
    """Text in the chat template that shows that the model reasons, or empty if there is none."""
    open_pattern: str = ""
    answer: str = ""
    answer_at_once: str = ""


@dataclass(frozen=True)
class Opening:
    """The state in which a prompt leaves the reply, such as inside its reasoning."""

    reasoning: Reasoning
    is_reasoning: bool
    may_reason: bool
    has_content: bool


class ReplySyntax:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._formats = yaml.safe_load(files("elm.infer.requests").joinpath("reply_formats.yaml").read_text("utf-8"))
        self._source = str(tokenizer.chat_template)
        self._declared = _tokenizer_fields(getattr(tokenizer, "response_template", None))
        self.reasoning = Reasoning(**next(filter(self._applies, self._formats["reasoning"])))
        opener, closer = (self._declared.get(REASONING, {}).get(key) for key in ("open", "close"))
        if isinstance(opener, str) and isinstance(closer, str) and closer.strip() != self.reasoning.close:
            self.reasoning = Reasoning(opener, closer, marker=opener)

    def template(self, *, calls: bool) -> Any:
        return self._templates[calls]

    def markers(self, *, calls: bool) -> frozenset[int]:
        """Return the special tokens that the parser must see, and that decoding would skip."""
        return self._markers[calls]

    def opening(self, prompt: str, begun: str | None) -> Opening:
        """`begun` is the text of a reply that the prompt continues."""
        reasoning, end = self.reasoning, prompt[-256:].rstrip()
        opener, closer = reasoning.open.strip(), reasoning.close.strip()
        is_reasoning = end.endswith(opener)
        if begun and begun.strip():
            is_reasoning = begun.rfind(opener) > begun.rfind(closer)
            return Opening(reasoning, is_reasoning, is_reasoning, not is_reasoning and not end.endswith(closer))
        return Opening(
            reasoning, is_reasoning, is_reasoning or (bool(reasoning.marker) and not end.endswith(closer)), False
        )

    @cached_property
    def _templates(self) -> dict[bool, Any]:
        return {calls: _compiled(self._fields(calls)) for calls in (False, True)}

    @cached_property
    def _markers(self) -> dict[bool, frozenset[int]]:
        added = self._tokenizer.added_tokens_decoder
        special = {token_id: token.content for token_id, token in added.items() if token.special}

        def markers(calls: bool) -> Iterator[int]:
            written = json.dumps(self._fields(calls), ensure_ascii=False).replace("\\", "")
            fields = self.template(calls=calls).fields.values()
            patterns = [pattern for field in fields for pattern in (field.open_re, field.close_re) if pattern]
            for token_id, token in special.items():
                if token in written or any(pattern.fullmatch(token, partial=True) for pattern in patterns):
                    yield token_id

        return {calls: frozenset(markers(calls)) for calls in (False, True)}

    def _fields(self, calls: bool) -> dict[str, Any]:
        """Return the tokenizer's response fields, and elm's for those that it leaves out."""
        reasoning = self.reasoning
        opener = reasoning.open_pattern or rf"\A\s{{0,16}}{re.escape(reasoning.open)}"
        skipped = [
            skip for skip in self._formats["skip"] if self._applies(skip) and (calls or "with_tools" not in skip)
        ]
        fields: dict[str, Any] = {REASONING: {"open_pattern": opener, "close": reasoning.close}}
        # The content's `close` only ends one run of it.
        fields[CONTENT] = {"close_pattern": "|".join(skip["pattern"] for skip in skipped)} if skipped else {}
        fields |= {name: field for name, field in self._declared.items() if calls or name != CALLS}
        for name, form in self._formats["calls"].items() if calls and CALLS not in self._declared else ():
            if self._applies(form):
                named = {"transform": _NAMED_CALL} if "?P<name>" in form.get("open_pattern", "") else {}
                fields[f"{CALLS}.{name}"] = named | {key: value for key, value in form.items() if key != "marker"}
        return fields

    def _applies(self, form: Mapping[str, Any]) -> bool:
        return form.get("marker", "") in self._source


def _tokenizer_fields(template: Any) -> dict[str, Any]:
    """Read the tokenizer's fields under elm's names. All are optional, since a reply may be truncated."""
    if not template:
        return {}
    from transformers.utils.chat_parsing.response_templates import load_response_template

    try:
        load_response_template(template)
        fields = {REASONING if name in REASONING_FIELDS else name: field for name, field in template["fields"].items()}
        if unknown := sorted(fields.keys() - {CALLS, REASONING, CONTENT}):
            raise ValueError(f"no API has a place for its field {unknown[0]}")
        if REASONING in fields and not fields[REASONING].keys() & {"open", "open_pattern"}:
            raise ValueError("its reasoning has no opening")
    except (ValueError, TypeError) as error:
        warn(f"The tokenizer's response_template cannot be used, so replies are read by elm's own: {error}")
        return {}
    return {name: field | {"optional": True} for name, field in fields.items()}


def _compiled(fields: dict[str, Any]) -> Any:
    from transformers.utils.chat_parsing.response_templates import load_response_template

    # Text outside every field is content too, as after a prompt that has opened the content already.
    if fields[CONTENT].keys() & {"open", "open_pattern"}:
        closer = {key: value for key, value in fields[CONTENT].items() if key == "close"}
        fields = fields | {f"{CONTENT}.unmarked": closer}
    return load_response_template({"start_anchor_pattern": _NO_ANCHOR, "fields": fields})
