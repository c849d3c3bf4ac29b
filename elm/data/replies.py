"""Finding the assistant's replies in a rendered conversation.

A reply starts after the first role header that follows the turn before it. It ends with the end-of-turn token that
follows its text, reasoning and calls.
"""

import re
from bisect import bisect_right
from contextlib import suppress

from elm.data.marks import MARK, TEXT, THINK_TEXT, render_marked, split_think_text
from elm.data.messages import Message, Tool
from elm.data.notes import note
from elm.data.reply_format import ReplyFormat, shared_length
from elm.data.spelling import Render
from elm.data.tokens import Span
from elm.errors import DataError

_NO_END = "The chat template writes no token at the end of some replies, so they do not teach the model to stop."
# Two different tags begin alike.
_HALF_A_TAG = re.compile(r"[<[][^]<>[]*$")


class Replies:
    """One conversation's `text`, and the `spans` of its trained replies."""

    def __init__(self, form: ReplyFormat, render: Render, messages: list[Message], tools: list[Tool] | None) -> None:
        self._form, self._render, self._messages, self._tools = form, render, messages, tools
        self._marked = render_marked(render, messages, tools)
        self._ending = _any_of(form.endings)
        self.text = self._marked.text
        self.spans: list[Span] = []
        self.added = ""
        """An end for the last reply, where the template writes none. The last span covers it."""
        self.were_found_in_0_1 = True
        self._locate()

    def _locate(self) -> None:
        marks = self._marked.marks
        positions = [*sorted(position for own in marks for position in own.values()), len(self.text)]
        cursor = 0
        for index, message in enumerate(self._messages):
            if message["role"] != "assistant":
                # Some templates move the system prompt into a later turn.
                cursor = cursor if message["role"] == "system" else max(cursor, marks[index].get(TEXT, 0))
                continue
            late = self._take_late_text(index)
            own = marks[index].values()
            following = positions[bisect_right(positions, max(own, default=cursor), hi=len(positions) - 1)]
            start = self._start(index, cursor, min(own, default=following))
            end = self._end(index, start, following)
            if message.get("weight") != 0:
                self._check_whole(index, start, end, positions, has_late_text=bool(late))
                self.were_found_in_0_1 &= not late and (start, end) == self._span_in_0_1(index, cursor, following)
                self.spans += [(start, end), *late]
            cursor = late[0][1] if late else marks[index].get(TEXT, end)

    def _take_late_text(self, index: int) -> list[Span]:
        """Gemma 4 writes the text of a turn that calls tools after their results. Its marks are taken out."""
        marks, content = self._marked.marks[index], self._messages[index]["content"].strip()
        mark = marks.get(TEXT, marks.get(THINK_TEXT))
        if mark is None or "tool_calls" not in self._messages[index] or index + 1 == len(self._messages):
            return []
        if not 0 < (result := self._marked.marks[index + 1].get(TEXT, 0)) < mark:
            return []
        if (start := self.text.find(content, max(result, mark - len(content)))) < 0:
            raise _not_found(index)
        for kind in (TEXT, THINK_TEXT):
            marks.pop(kind, None)
        closed = self._ending.match(self.text, start + len(content))
        return [(start, closed.end() if closed else start + len(content))]

    def _start(self, index: int, cursor: int, limit: int) -> int:
        form, text = self._form, self.text
        if (start := text.find(form.header, cursor, limit)) >= 0:
            start += len(form.header)
            return start + len(form.prefill) if text.startswith(form.prefill, start) else start
        # Templates such as Mistral's put a reply straight after a tool's result, so it starts where its prompt ends.
        if index and self._messages[index - 1]["role"] != "assistant":
            with suppress(DataError):
                prompt = self._render(self._marked.messages[:index], self._tools, add_generation_prompt=True)
                closing = MARK.split(prompt)[-1]
                shared = closing[: shared_length(closing, text[cursor:limit])]
                return cursor + len(shared if shared == closing else _HALF_A_TAG.sub("", shared))
        content = self._messages[index]["content"].strip()
        if content and text.endswith(content, cursor, limit):
            return limit - len(content)
        raise _not_found(index)

    def _end(self, index: int, start: int, limit: int) -> int:
        message, marks, text = self._messages[index], self._marked.marks[index], self.text
        end = max(marks.values(), default=start)
        calls = message.get("tool_calls", ())
        for call in calls:
            if (at := text.find(name := call["function"]["name"], end, limit)) >= 0:
                end = at + len(name)
        closed = self._ending.search(text, end, limit)
        if closed and (calls or TEXT not in marks or not text[end : closed.start()].strip()):
            if closed.group().isspace():
                note(_NO_END)
            return closed.end()
        added = self._form.missing_call_end if calls else self._form.missing_end
        if added and index == len(self._messages) - 1:
            self.added = added if message.get("weight") != 0 else ""
            return len(text) + len(added)
        if calls:
            raise _lost_call(index)
        note(_NO_END)
        return end

    def _check_whole(self, index: int, start: int, end: int, positions: list[int], *, has_late_text: bool) -> None:
        """The span holds all of the reply, and nothing of another turn."""
        message, marks, reply = self._messages[index], self._marked.marks[index], self.text[start:end]
        if bisect_right(positions, end, hi=len(positions) - 1) - bisect_right(positions, start) > len(marks):
            raise _not_found(index)
        names = [call["function"]["name"] for call in message.get("tool_calls", ())]
        for call in message.get("tool_calls", ()):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            keys = (
                [key for key in arguments if key.isascii() and key.isidentifier()]
                if isinstance(arguments, dict)
                else []
            )
            if reply.count(name) < names.count(name) or any(key not in reply for key in keys):
                raise _lost_call(index)
        is_last = all(later["role"] != "assistant" for later in self._messages[index + 1 :])
        if is_last and split_think_text(message)[0] and THINK_TEXT not in marks and not has_late_text:
            raise DataError(
                f"The chat template removes the <think> reasoning of turn {index + 1}, the last reply, so it would "
                "not be trained. Set model.chat_template to one that keeps it, or remove it from the data."
            )

    def _span_in_0_1(self, index: int, cursor: int, following: int) -> Span | None:
        """What elm 0.1 trained. Its runs resume only where that is the same."""
        form, text, message = self._form, self.text, self._messages[index]
        marks, content = self._marked.marks[index], message["content"].strip()
        mark = marks.get(TEXT)
        if mark is None and content and not message.get("tool_calls"):  # The reply ends with </think>.
            mark = text.find("</think>", marks.get(THINK_TEXT, cursor)) + len("</think>")
        limit = following if mark is None else mark
        if (start := text.find(form.header, cursor, limit)) >= 0:
            start += len(form.header)
            start += len(form.prefill) * text.startswith(form.prefill, start)
        else:
            start = limit - len(content)
        end = start if mark is None else mark
        closed = _any_of(form.final_endings).search(text, end, following)
        is_closed = closed and ("tool_calls" in message or not text[end : closed.start()].strip())
        return start, closed.end() if closed and is_closed else end


def _any_of(texts: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, texts)) or "(?!)")


def _not_found(index: int) -> DataError:
    return DataError(f"Turn {index + 1} cannot be found in the chat template's text.")


def _lost_call(index: int) -> DataError:
    return DataError(f"The chat template leaves a tool call out of turn {index + 1}. Give each call its own turn.")
