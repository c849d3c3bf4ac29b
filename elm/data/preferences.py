"""Encoders for preference data: chosen and rejected replies, or single replies labelled good or bad."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from elm.data.chat.messages import BOOLEANS, Message, is_blank, read_text
from elm.data.chat.replies import shared_length
from elm.data.chat.template import Chat
from elm.data.encoders import ALPACA_GAP, TEXT_FIELDS, Example, RowEncoder, encode_plain, encode_text, note_empty_texts
from elm.data.labels import ClassName
from elm.data.notes import note
from elm.data.rows import (
    PROMPT_FIELDS,
    SHAPES,
    Row,
    as_turns,
    has_prompt,
    is_turns,
    listing,
    parse_turns,
    read_conversation,
    read_prompt,
    require,
    tools_of,
    with_system,
)
from elm.data.tokens import Tokens, head_of
from elm.errors import DataError

# If the sides differ more tokens than this before the reply, they differ in earlier turns, and not within a word.
_MAX_TOKENS_OF_WORD = 8
_PROMPT_COLUMNS = ("question", "query", "problem", "input")

_FIELDS = ("chosen", "rejected", *PROMPT_FIELDS)


def _encode_pairs(row: Row, chat: Chat, max_length: int) -> Iterator[Example]:
    chosen, *rejected = _judged(row, chat, max_length)
    for other in rejected:
        yield from _if_trained(_from_first_difference(chosen, other), max_length)


def _from_first_difference(*pair: Tokens) -> tuple[Tokens, ...]:
    """Where the sides diverge inside a token, as "Sure thing" and "Surely" do, both are scored from that token."""
    split = shared_length(*(ids.tolist() for ids, _ in pair))
    starts = [int(trained.argmax()) for _, trained in pair]
    if not 0 < max(starts) - split <= _MAX_TOKENS_OF_WORD:
        return pair
    widened = []
    for (ids, trained), start in zip(pair, starts, strict=True):
        places = np.arange(len(ids))
        widened.append(Tokens(ids, trained | ((split <= places) & (places < start))))
    return tuple(widened)


def _encode_ranking(row: Row, chat: Chat, max_length: int) -> Iterator[Example]:
    whole = _judged(row, chat, max_length, scored=True)
    chosen, *rejected = (Tokens(ids[:max_length], trained[:max_length]) for ids, trained in whole)
    if rejected := [other for other in rejected if other.ids.tolist() != chosen.ids.tolist()]:
        yield Example((chosen, *rejected), cut=any(len(ids) > max_length for ids, _ in whole))


def _encode_verdicts(row: Row, chat: Chat, max_length: int) -> Iterator[Example]:
    if "label" not in row and row.keys() & {"chosen", "rejected"}:
        for index, sequence in enumerate(_judged(row, chat, max_length)):
            yield from _if_trained((sequence,), max_length, label=index == 0)
        return
    require(row, ["label"], "kto reads messages, or prompt and completion, with a label; or chosen and rejected")
    given = row["label"]
    label = BOOLEANS.get(str(given).strip().lower())
    if label is None and isinstance(given, ClassName):  # Names such as bad and good count by their numbers.
        label = BOOLEANS.get(str(given.number))
    if label is None:
        raise DataError(f"label must be true or false for kto, and is {row['label']!r:.60}.")
    if "text" in row and not has_prompt(row):
        sequence = encode_plain("", read_text(row["text"], "text"), chat, max_length)
    else:
        *prompt, reply = read_conversation(row)
        sequence = _encode_reply(prompt, [reply], row, chat, max_length)
    yield from _if_trained((sequence,), max_length, label=label)


def _if_trained(whole: tuple[Tokens, ...], max_length: int, **values: object) -> Iterator[Example]:
    if all(trained[1:max_length].any() for _, trained in whole):
        kept = tuple(Tokens(ids[:max_length], trained[:max_length]) for ids, trained in whole)
        yield Example(kept, values, cut=any(trained[max_length:].any() for _, trained in whole))


def _judged(row: Row, chat: Chat, max_length: int, *, scored: bool = False) -> list[Tokens]:
    """Return the chosen sequence, then the rejected ones. A `scored` text gets no added EOS."""
    # In ms-swift's rows the conversation itself is the chosen side.
    field = next((name for name in ("chosen", *SHAPES["chat"]) if name in row), "chosen")
    require(row, [field, "rejected"], "Expected chosen and rejected, as turns, or as text with a prompt")
    replies = [parse_turns(row[field], field), *_alternatives(parse_turns(row["rejected"], "rejected"))]
    sides = _all_whole([as_turns(reply, "chosen or rejected", "assistant") for reply in replies])
    if all(side[0]["role"] != "assistant" for side in sides):
        shared = min(shared_length(*sides), *(len(side) - 1 for side in sides))
        prompt = with_system(row, sides[0])[: -len(sides[0])] + sides[0][:shared]
        sides = [side[shared:] for side in sides]
    else:
        prompt = read_prompt(row) if has_prompt(row) else []
        if prompt[-len(sides[0]) :] == sides[0]:
            prompt = prompt[: -len(sides[0])]
    if any(map(is_turns, replies)) or (prompt and (chat.has_template or len(prompt) > 1)):
        return [_encode_reply(prompt, side, row, chat, max_length, scored) for side in sides]
    opening = prompt[0]["content"] + ("" if "prompt" in row else ALPACA_GAP) if prompt else ""
    texts = [opening + read_text(reply, "chosen or rejected") for reply in replies]
    start = len(opening) if prompt else shared_length(*texts)
    if prompt:
        note_empty_texts(opening, *(text[start:] for text in texts))
    else:
        _check_whole_texts(row, has_start=scored or start > 0)
    if scored:
        return [encode_text(head_of(chat.tokenizer, text, max_length), chat) for text in texts]
    return [encode_plain(text[:start], text[start:], chat, max_length) for text in texts]


def _all_whole(sides: list[list[Message]]) -> list[list[Message]]:
    """A bare reply beside a whole conversation answers that conversation's last question."""
    whole = next((side for side in sides if side[0]["role"] in ("system", "user")), [])
    # A reply that makes no calls of its own follows the results of the conversation's.
    calls = any(turn.get("tool_calls") for side in sides if side[0]["role"] == "assistant" for turn in side)
    questions = [
        end for end, turn in enumerate(whole, 1) if turn["role"] == "user" or (turn["role"] == "tool" and not calls)
    ]
    if not questions or all(side[0]["role"] != "assistant" for side in sides):
        return sides
    return [whole[: questions[-1]] + side if side[0]["role"] == "assistant" else side for side in sides]


def _check_whole_texts(row: Row, *, has_start: bool) -> None:
    """Pairs whose prompt is missing, or is in a column such as `question`, look just like whole texts."""
    hint = f"Such a row has {listing(row)}. data.columns can name the prompt's column, as in {{prompt: question}}."
    if not has_start:
        raise DataError(f"There is no prompt, and chosen and rejected share no beginning to serve as one. {hint}")
    if column := next((name for name in _PROMPT_COLUMNS if not is_blank(dict(row).get(name))), None):
        raise DataError(
            f"The column {column} looks like the prompt, and would be left out. Set data.columns.prompt={column}."
        )
    note(f"Some rows have no prompt, so chosen and rejected are read as whole texts. {hint}")


def _alternatives(rejected: object) -> list[Any]:
    """Split `rejected` into alternatives. A list is one conversation, unless it holds only texts, lists or replies."""
    if not isinstance(rejected, list) or not rejected:
        return [rejected]
    if isinstance(rejected[0], str | list):
        return rejected
    replies = is_turns(rejected) and all(turn["role"] == "assistant" for turn in as_turns(rejected, "rejected", ""))
    return rejected if replies else [rejected]


def _encode_reply(
    prompt: list[Message], reply: list[Message], row: Row, chat: Chat, max_length: int, scored: bool = False
) -> Tokens:
    if not prompt and reply[0]["role"] == "assistant":
        raise DataError("This row has a reply and no prompt. Add prompt, messages or conversations.")
    if reply[-1]["role"] != "assistant":
        raise DataError(f"A judged reply must end with an assistant turn, but this ends with {reply[-1]['role']}.")
    if not chat.has_template and len(prompt) == len(reply) == 1 and isinstance(row.get("prompt"), str):
        note_empty_texts(prompt[0]["content"], reply[0]["content"])
        for key in reply[0].keys() - {"role", "content"}:
            note(f"Without a chat template, the field {key!r:.40} of a turn is not used.")
        return encode_plain(prompt[0]["content"], reply[0]["content"], chat, max_length)
    return chat.encode([{**turn, "weight": 0} for turn in prompt] + reply, tools_of(row), max_length, scored=scored)


PAIRS = RowEncoder("pairs", _encode_pairs, _FIELDS, takes_images=True)
RANKINGS = RowEncoder("rankings", _encode_ranking, _FIELDS)
VERDICTS = RowEncoder("verdicts", _encode_verdicts, ("label", "chosen", "rejected", *TEXT_FIELDS), scalars=("label",))
