"""Finding the assistant's replies in a rendered conversation.

A reply starts after the first role header that follows the turn before it. It ends with the end-of-turn token that
follows its text, reasoning and calls.

Templates rewrite earlier turns, so the rendering of a prefix is no guide, and a reply's text may also occur in a
prompt. The whole conversation is therefore rendered a second time, with a mark at the end of each text.
"""

import re
from bisect import bisect_right
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from elm.data.chat.messages import REASONING_FIELDS, Message, Tool, is_blank, reasoning_fields
from elm.data.chat.rewrites import ARGUMENT, CALL, PROBE, RESULT, RETURNED, Render, try_render
from elm.data.media.markers import MARKER
from elm.data.notes import is_collecting, note
from elm.data.tokens import Span
from elm.errors import DataError

_ASKED, _ANSWERED = "\ufdd0asked", "\ufdd0answered"
_QUESTION, _ANSWER = {"role": "user", "content": _ASKED}, {"role": "assistant", "content": _ANSWERED}

TEXT, THINK_TEXT = "content", "think"
# Unicode reserves these two noncharacters for a program's own use.
MARK = re.compile("\ufdd0([a-z_]+[0-9]+)\ufdd1")
_LAST_IMAGES = re.compile(rf"({MARKER.pattern}\s*)+$")
_THINK_END = "</think>"
_STRUCTURE = {"role", "content", "tool_calls", "tool_call_id", "weight"}

_NO_END = "The chat template writes no token at the end of some replies, so they do not teach the model to stop."
# A common prefix may end inside a tag, since different tags begin alike.
_HALF_A_TAG = re.compile(r"[<[][^]<>[]*$")


@dataclass(frozen=True)
class ReplyFormat:
    header: str
    """The text before every reply."""
    prefill: str
    """The text that the generation prompt adds after the header, such as an empty `<think>` block."""
    endings: tuple[str, ...]
    """The texts that may end a reply, longest first."""
    stops: tuple[str, ...]
    """The tokens among the endings that never occur inside a reply."""
    missing_end: str
    """The text to append to a last reply that the template leaves open, as GLM's does."""
    missing_call_end: str

    @classmethod
    def probe(cls, render: Render, special_tokens: Collection[str], eos: str | None) -> "ReplyFormat":
        def specials(text: str) -> list[str]:
            found = (token for token in special_tokens if token.strip() and token in text)
            return sorted(found, key=lambda token: (text.find(token), -len(token)))

        tried = partial(try_render, render)
        between, found, rest = render([_QUESTION, _ANSWER, _QUESTION]).partition(_ASKED)[2].partition(_ANSWERED)
        if not found:
            raise DataError("The chat template does not write the turns' text. Set model.chat_template to another.")
        header, prefill = _opening(render, between)
        tail, middle = render([_QUESTION, _ANSWER]).partition(_ANSWERED)[2], rest.partition(_ASKED)[0]
        after_call, before_result = tried([_QUESTION, CALL]), tried([_QUESTION, CALL, RESULT]).partition(RETURNED)[0]

        final = _closers(tail, specials(tail)) or [tail.strip() or tail]
        # A call may end with a token of its own, as in Llama 3.1.
        call_ends = [token for token in specials(after_call) if after_call.rstrip().endswith(token)]

        # A reply that is not the last may end otherwise: with another token, or with the next turn's header.
        others = _closers(middle, specials(middle))
        missing_end = missing_call_end = ""
        if not tail.strip():
            next_tokens = specials(before_result.removeprefix(after_call)) if ARGUMENT in after_call else []
            missing_end = others[-1] if others else "" if tail else eos or ""
            missing_call_end = next_tokens[0] if others and next_tokens else missing_end
            call_ends = [missing_call_end] if others else call_ends
        # Apertus's turn goes on after a result, so a call ends with its own closing token alone.
        after_arguments = before_result.partition(ARGUMENT)[2]
        if not any(end in after_arguments for end in filter(None, [*final, *others, *call_ends, eos])):
            call_ends += specials(after_arguments)[:1]
        # Some templates close a reply with two tokens in a row.
        ending, tokens = final[0], final[-1:]
        for token in specials(tail)[1:]:
            if all(text.lstrip().startswith(ending + token) for text in (tail, middle)) and token not in header:
                ending, tokens = ending + token, [*tokens, token]

        endings = list(dict.fromkeys(filter(None, [ending, *final, *tokens, *others, *call_ends, eos])))
        thinking = tried([_QUESTION, {**_ANSWER, **dict.fromkeys(REASONING_FIELDS, PROBE)}])
        inside = thinking.partition(PROBE)[2].partition(_ANSWERED)[0] if _ANSWERED in thinking else ""
        stops = tuple(token for token in endings if token in special_tokens and token.strip() and token not in inside)
        endings.sort(key=len, reverse=True)
        return cls(header, prefill, tuple(endings), stops, missing_end, missing_call_end)


def _opening(render: Render, between: str) -> tuple[str, str]:
    """Return the header and the prefill. `between` is the text between a question and its reply."""
    plain = render([_QUESTION]).partition(_ASKED)[2]
    prompt = render([_QUESTION], add_generation_prompt=True).partition(_ASKED)[2]
    shared = shared_length(prompt, between)
    header = prompt[shared_length(plain, prompt[:shared]) : shared]
    if not header.strip():  # There is no generation prompt, as in Mistral's templates.
        return between.rstrip(" "), ""
    return header, prompt[shared:]


def _closers(text: str, specials: list[str]) -> list[str]:
    """Return the text through its first special token, and that token alone."""
    return [text[: text.find(specials[0])].lstrip() + specials[0], specials[0]] if specials else []


def shared_length(first: Sequence[object], *others: Sequence[object]) -> int:
    """Return the length of the common prefix."""
    shortest = min(map(len, (first, *others)))
    return next((i for i in range(shortest) if any(other[i] != first[i] for other in others)), shortest)


@dataclass(frozen=True)
class Marked:
    text: str
    """The rendered conversation, without marks."""
    marks: list[dict[str, int]]
    """For each turn, the offsets at which its texts end. Blank texts get no mark, since templates test for them."""
    messages: list[Message]
    """The messages with their marks."""


def render_marked(render: Render, messages: list[Message], tools: list[Tool] | None) -> Marked:
    """Render with marks. Raise if the template drops a turn's text, and note anything else that it drops."""
    text = render(messages, tools)
    marked = [_mark(message, index) for index, message in enumerate(messages)]
    parts = MARK.split(render(marked, tools))
    if "".join(parts[::2]) != text:
        raise DataError("The chat template rewrites this conversation so that its replies cannot be found.")
    positions, position = {}, 0
    for part, name in zip(parts[::2], parts[1::2], strict=False):
        position += len(part)
        positions[name] = position
    kinds = (TEXT, THINK_TEXT, *REASONING_FIELDS)
    marks = [{kind: positions[f"{kind}{i}"] for kind in kinds if f"{kind}{i}" in positions} for i in range(len(marked))]
    for index, message in enumerate(messages):
        _check_turn(message, marks[index], index, text)
    if is_collecting():
        _note_unwritten_fields(render, messages, tools, text)
    return Marked(text, marks, marked)


def split_think_text(message: Message) -> tuple[str, str]:
    """Split a reply's content into its leading `<think>` reasoning and the rest."""
    if message["role"] != "assistant":
        return "", MARKER.sub("", message["content"])
    thought, _, answer = message["content"].rpartition(_THINK_END)
    return thought.strip().removeprefix("<think>").strip(), answer


def _check_turn(message: Message, marks: dict[str, int], index: int, text: str) -> None:
    thought, said = split_think_text(message)
    if said.strip() and TEXT not in marks:
        raise DataError(
            f"The chat template leaves out the text of turn {index + 1} ({message['role']}). "
            "Remove that text, or set model.chat_template to another."
        )
    # Many templates write a tool's result as a JSON string.
    pieces = MARKER.split(message["content"])[::2] if MARKER.search(message["content"]) else [said]
    if message["role"] != "tool" and any(piece.strip() not in text for piece in pieces):
        note(f"The chat template changes the text of some {message['role']} turns, or leaves part of it out.")
    fields = reasoning_fields(message)
    if (thought and THINK_TEXT not in marks) or (fields and not marks.keys() & fields):
        note(
            "The chat template leaves out the reasoning of some replies. Most keep only that of the last round, "
            "and some need model.chat_template_kwargs to switch thinking on."
        )


def _note_unwritten_fields(render: Render, messages: list[Message], tools: list[Tool] | None, text: str) -> None:
    """A field is unused if the rendering is the same without it."""
    keys = {key for message in messages for key in _other_fields(message)}
    for key in keys:
        without = [{name: value for name, value in message.items() if name != key} for message in messages]
        try:
            is_unused = render(without, tools) == text
        except DataError:
            continue
        if is_unused:
            note(f"The chat template does not write the field {key!r:.40} of a turn.")


def _other_fields(message: Message) -> list[str]:
    # A result's name repeats that of its call.
    known = _STRUCTURE | {*reasoning_fields(message)} | ({"name"} if message["role"] == "tool" else set())
    return [key for key, value in message.items() if key not in known and not is_blank(value)]


def _mark(message: Message, index: int) -> Message:
    def insert(text: str, end: int, kind: str) -> str:
        end = len(text[:end].rstrip())
        return f"{text[:end]}\ufdd0{kind}{index}\ufdd1{text[end:]}"

    content = message["content"]
    thought, said = split_think_text(message)
    if said.strip():
        # Qwen3 tells a tool's result from a question by this ending, so the mark goes before it.
        ending = "" if message["role"] == "assistant" else "</tool_response>"
        # After a last image it would be a part of its own.
        content = insert(content, len(_LAST_IMAGES.sub("", content.rstrip()).removesuffix(ending)), TEXT)
    if thought:
        content = insert(content, content.rindex(_THINK_END), THINK_TEXT)
    fields = {key: insert(message[key], len(message[key]), key) for key in reasoning_fields(message)}
    return {**message, "content": content, **fields}


class Replies:
    """A rendered conversation's `text`, and the `spans` of its trained replies."""

    def __init__(self, form: ReplyFormat, render: Render, messages: list[Message], tools: list[Tool] | None) -> None:
        self._form, self._render, self._messages, self._tools = form, render, messages, tools
        self._marked = render_marked(render, messages, tools)
        self._ending = re.compile("|".join(map(re.escape, form.endings)) or "(?!)")
        self.text = self._marked.text
        self.spans: list[Span] = []
        self.added = ""
        """The end token to append if the template writes none after the last reply. The last span covers it."""
        self._locate()

    def _locate(self) -> None:
        marks = self._marked.marks
        positions = [*sorted(position for turn in marks for position in turn.values()), len(self.text)]
        cursor = 0
        for index, message in enumerate(self._messages):
            if message["role"] != "assistant":
                # Some templates move the system prompt into a later turn.
                cursor = cursor if message["role"] == "system" else max(cursor, marks[index].get(TEXT, 0))
                continue
            late = self._take_late_text(index)
            ends = marks[index].values()
            following = positions[bisect_right(positions, max(ends, default=cursor), hi=len(positions) - 1)]
            start = self._start(index, cursor, min(ends, default=following))
            end = self._end(index, start, following)
            if message.get("weight") != 0:
                self._check_whole(index, start, end, positions, has_late_text=bool(late))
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
            if (found := text.find(name := call["function"]["name"], end, limit)) >= 0:
                end = found + len(name)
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
        """Check that the span holds the whole reply and nothing of another turn."""
        message, marks, reply = self._messages[index], self._marked.marks[index], self.text[start:end]
        if bisect_right(positions, end, hi=len(positions) - 1) - bisect_right(positions, start) > len(marks):
            raise _not_found(index)
        names = [call["function"]["name"] for call in message.get("tool_calls", ())]
        for call in message.get("tool_calls", ()):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            keys = filter(str.isidentifier, filter(str.isascii, arguments)) if isinstance(arguments, dict) else ()
            if reply.count(name) < names.count(name) or any(key not in reply for key in keys):
                raise _lost_call(index)
        is_last = all(later["role"] != "assistant" for later in self._messages[index + 1 :])
        if is_last and split_think_text(message)[0] and THINK_TEXT not in marks and not has_late_text:
            raise DataError(
                f"The chat template removes the <think> reasoning of turn {index + 1}, the last reply, so it would "
                "not be trained. Set model.chat_template to one that keeps it, or remove it from the data."
            )


def _not_found(index: int) -> DataError:
    return DataError(f"Turn {index + 1} cannot be found in the chat template's text.")


def _lost_call(index: int) -> DataError:
    return DataError(f"The chat template leaves a tool call out of turn {index + 1}. Give each call its own turn.")
