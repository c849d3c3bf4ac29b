"""Finding the assistant's replies in a rendered conversation.

Templates rewrite earlier turns, so the rendering of a prefix is no guide, and a reply's text may also occur in a
prompt. The whole conversation is therefore rendered a second time with a mark at the end of each turn's text. A reply
starts after the first role header that follows the turn before it, and ends with the end-of-turn token after its mark.
"""

import re
from bisect import bisect_right
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from elm.data.messages import Message, Tool
from elm.data.tokens import Span
from elm.data.tools import CALL, Render
from elm.errors import DataError

# Unicode reserves these two noncharacters for a program's own use.
MARK = re.compile("\ufdd0([0-9]+)\ufdd1")
ASKED, ANSWERED = "\ufdd0asked", "\ufdd0answered"


@dataclass(frozen=True)
class ReplyFormat:
    header: str
    """What comes before every reply."""
    prefill: str
    """What the generation prompt adds after the header, such as an empty `<think>` block."""
    endings: tuple[str, ...]
    """What may close a reply."""

    @classmethod
    def probe(cls, render: Render, special_tokens: Collection[str], eos: str | None) -> "ReplyFormat":
        question, answer = {"role": "user", "content": ASKED}, {"role": "assistant", "content": ANSWERED}
        plain = render([question]).partition(ASKED)[2]
        prompt = render([question], add_generation_prompt=True).partition(ASKED)[2]
        between, found, _ = render([question, answer, question]).partition(ASKED)[2].partition(ANSWERED)
        if not found:
            raise DataError("The chat template does not write the turns' text. Set model.chat_template to another.")
        shared = shared_length(prompt, between)
        header, prefill = prompt[shared_length(plain, prompt[:shared]) : shared], prompt[shared:]
        if not header.strip():  # There is no generation prompt, as in Mistral's templates.
            header, prefill = between.rstrip(" "), ""

        def specials(text: str) -> list[str]:
            return sorted((token for token in special_tokens if token.strip() and token in text), key=text.find)

        tail = render([question, answer]).partition(ANSWERED)[2]
        endings = [tail.strip() or tail]
        if closers := specials(tail):
            endings = [tail[: tail.find(closers[0])].lstrip() + closers[0], closers[0]]
        with suppress(DataError):  # A call may end with a token of its own, as in Llama 3.1.
            after_call = render([question, CALL]).rstrip()
            endings += [token for token in specials(after_call) if after_call.endswith(token)]
        return cls(header, prefill, tuple(dict.fromkeys(filter(None, [*endings, eos]))))

    def locate(self, render: Render, messages: list[Message], tools: list[Tool] | None) -> tuple[str, list[Span]]:
        """The rendered conversation, and the characters of each reply that is trained."""
        text = render(messages, tools)
        marks = _find_marks(render, messages, tools, text)
        positions = [*sorted(marks.values()), len(text)]
        ending = re.compile("|".join(map(re.escape, self.endings)))
        spans, cursor = [], 0
        for index, message in enumerate(messages):
            mark = marks.get(index)
            if message["role"] != "assistant":
                # Some templates move the system prompt into a later turn.
                cursor = cursor if mark is None or message["role"] == "system" else max(cursor, mark)
                continue
            following = positions[bisect_right(positions, cursor if mark is None else mark, hi=len(positions) - 1)]
            start = self._start(text, message["content"].strip(), cursor, following if mark is None else mark)
            end = start if mark is None else mark
            closed = ending.search(text, end, following) if end is not None else None
            if start is None or end is None or ("tool_calls" in message and not closed):
                raise DataError(f"Turn {index + 1} cannot be found in the chat template's text.")
            if closed and ("tool_calls" in message or not text[end : closed.start()].strip()):
                end = closed.end()
            if any(call["function"]["name"] not in text[start:end] for call in message.get("tool_calls", ())):
                raise DataError(f"The chat template leaves a tool call out of turn {index + 1}. Give it its own turn.")
            if message.get("weight") != 0:
                spans.append((start, end))
            cursor = end if mark is None else mark
        return text, spans

    def _start(self, text: str, content: str, cursor: int, limit: int) -> int | None:
        if (start := text.find(self.header, cursor, limit)) < 0:
            # Templates with no assistant header, such as Mistral's, put a reply straight after a tool's result.
            return limit - len(content) if content and text.endswith(content, cursor, limit) else None
        start += len(self.header)
        return start + len(self.prefill) if text.startswith(self.prefill, start) else start


def _find_marks(render: Render, messages: list[Message], tools: list[Tool] | None, text: str) -> dict[int, int]:
    """Where in `text` each turn's content ends. Blank turns get no mark, since templates test for them."""
    marked = [_mark(message, index) for index, message in enumerate(messages)]
    parts = MARK.split(render(marked, tools))
    if "".join(parts[::2]) != text:
        raise DataError("The chat template rewrites this conversation so that its replies cannot be found.")
    marks, position = {}, 0
    for part, number in zip(parts[::2], parts[1::2], strict=False):
        position += len(part)
        marks[int(number)] = position
    for index, message in enumerate(messages):
        if index not in marks and message["content"].strip():
            raise DataError(
                f"The chat template leaves out the text of turn {index + 1} ({message['role']}). "
                "Remove that text, or set model.chat_template to another."
            )
    return marks


def _mark(message: Message, index: int) -> Message:
    content = message["content"]
    if not (end := len(content.rstrip())):
        return message
    # Qwen3 tells a tool's result from a question by this ending, so the mark goes before it.
    if message["role"] != "assistant":
        end = len(content[:end].removesuffix("</tool_response>"))
    return {**message, "content": f"{content[:end]}\ufdd0{index}\ufdd1{content[end:]}"}


def shared_length(first: Sequence[Any], *others: Sequence[Any]) -> int:
    """Of the beginning that all have in common."""
    shortest = min(map(len, (first, *others)))
    return next((at for at in range(shortest) if any(other[at] != first[at] for other in others)), shortest)
