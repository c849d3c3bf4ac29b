"""Encoders for rows that judge replies: better against worse, or good and bad one at a time."""

from collections.abc import Iterator
from typing import Any

from elm.data.chat import Chat
from elm.data.encoders import ALPACA_GAP, SFT, Example, RowEncoder, encode_plain, encode_text
from elm.data.messages import Message, read_text
from elm.data.replies import shared_length
from elm.data.rows import (
    PROMPT_FIELDS,
    Row,
    as_turns,
    has_prompt,
    is_turns,
    listing,
    parse_turns,
    read_conversation,
    read_prompt,
    require,
    with_system,
)
from elm.data.tokens import Tokens
from elm.errors import DataError

_LABELS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def _encode_pairs(row: Row, chat: Chat, max_length: int) -> Iterator[Example]:
    chosen, *rejected = _judged(row, chat)
    for other in rejected:
        yield from _if_trained((chosen, other), max_length)


def _encode_ranking(row: Row, chat: Chat, max_length: int) -> Iterator[Example]:
    whole = _judged(row, chat, scored=True)
    chosen, *rejected = (Tokens(ids[:max_length], trained[:max_length]) for ids, trained in whole)
    if rejected := [other for other in rejected if other.ids.tolist() != chosen.ids.tolist()]:
        yield Example((chosen, *rejected), cut=any(len(ids) > max_length for ids, _ in whole))


def _encode_verdicts(row: Row, chat: Chat, max_length: int) -> Iterator[Example]:
    if "label" not in row and "chosen" in row:
        for at, sequence in enumerate(_judged(row, chat)):
            yield from _if_trained((sequence,), max_length, label=at == 0)
        return
    require(row, ["label"], "kto reads messages, or prompt and completion, with a label; or chosen and rejected")
    if (label := _LABELS.get(str(row["label"]).strip().lower())) is None:
        raise DataError(f"label must be true or false for kto, and is {row['label']!r:.60}.")
    if "text" in row and not has_prompt(row):
        sequence = encode_plain("", read_text(row["text"], "text"), chat)
    else:
        *prompt, reply = read_conversation(row)
        sequence = _encode_reply(prompt, [reply], row, chat)
    yield from _if_trained((sequence,), max_length, label=label)


def _if_trained(whole: tuple[Tokens, ...], max_length: int, **values: Any) -> Iterator[Example]:
    if all(trained[1:max_length].any() for _, trained in whole):
        kept = tuple(Tokens(ids[:max_length], trained[:max_length]) for ids, trained in whole)
        yield Example(kept, values, cut=any(trained[max_length:].any() for _, trained in whole))


def _judged(row: Row, chat: Chat, *, scored: bool = False) -> list[Tokens]:
    """The chosen sequence, then the rejected ones. A `scored` text ends as the tokenizer ends it, with no added EOS."""
    require(row, ["chosen", "rejected"], "Expected chosen and rejected, as turns, or as text with a prompt")
    replies = [parse_turns(row["chosen"], "chosen"), *_alternatives(parse_turns(row["rejected"], "rejected"))]
    sides = [as_turns(reply, "chosen or rejected", "assistant") for reply in replies]
    if all(side[0]["role"] != "assistant" for side in sides):
        shared = min(shared_length(*sides), *(len(side) - 1 for side in sides))
        prompt = with_system(row, sides[0])[: -len(sides[0])] + sides[0][:shared]
        sides = [side[shared:] for side in sides]
    else:
        prompt = read_prompt(row) if has_prompt(row) else []
    if any(map(is_turns, replies)) or (prompt and (chat.has_template or len(prompt) > 1)):
        return [_encode_reply(prompt, side, row, chat) for side in sides]
    opening = prompt[0]["content"] + ("" if "prompt" in row else ALPACA_GAP) if prompt else ""
    texts = [opening + side[0]["content"] for side in sides]
    start = len(opening) if prompt else shared_length(*texts)
    if not prompt:
        _check_whole_texts(row, chat, has_start=scored or start > 0)
    if scored:
        return [encode_text(text, chat) for text in texts]
    return [encode_plain(text[:start], text[start:], chat) for text in texts]


def _check_whole_texts(row: Row, chat: Chat, *, has_start: bool) -> None:
    """Pairs whose prompt is missing, or is in a column such as `question`, look just like whole texts."""
    mend = f"Such a row has {listing(row)}. data.columns can name the prompt's column, as in {{prompt: question}}."
    if not has_start:
        raise DataError(f"There is no prompt, and chosen and rejected share no beginning to serve as one. {mend}")
    chat.notice(f"Some rows have no prompt, so chosen and rejected are read as whole texts. {mend}")


def _alternatives(rejected: Any) -> list[Any]:
    """A list is one conversation, unless it holds texts, lists, or replies alone."""
    if not isinstance(rejected, list) or not rejected:
        return [rejected]
    if isinstance(rejected[0], str | list):
        return rejected
    replies = is_turns(rejected) and all(turn["role"] == "assistant" for turn in as_turns(rejected, "rejected", ""))
    return rejected if replies else [rejected]


def _encode_reply(prompt: list[Message], reply: list[Message], row: Row, chat: Chat) -> Tokens:
    if not prompt and reply[0]["role"] == "assistant":
        raise DataError("This row has a reply and no prompt. Add prompt, messages or conversations.")
    if reply[-1]["role"] != "assistant":
        raise DataError(f"What is judged must end with an assistant turn, and this ends with {reply[-1]['role']}.")
    if not chat.has_template and len(prompt) == len(reply) == 1 and isinstance(row.get("prompt"), str):
        return encode_plain(prompt[0]["content"], reply[0]["content"], chat)
    return chat.encode([{**turn, "weight": 0} for turn in prompt] + reply, row.get("tools"))


_FIELDS = ("chosen", "rejected", *PROMPT_FIELDS)
PAIRS = RowEncoder("pairs", _encode_pairs, _FIELDS)
RANKINGS = RowEncoder("rankings", _encode_ranking, _FIELDS)
VERDICTS = RowEncoder("verdicts", _encode_verdicts, ("label", "chosen", "rejected", *SFT.fields), scalars=("label",))
