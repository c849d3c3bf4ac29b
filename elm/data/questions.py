"""Rows of a question, a context and the answers that stand in it."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from elm.data.cells import parsed_cell, read_list
from elm.data.chat.parts import as_list, is_blank, read_text
from elm.data.chat.template import Chat
from elm.data.encoders import Example, RowEncoder
from elm.data.notes import note
from elm.data.passages import Passage
from elm.data.rows import Row, require
from elm.data.tokens import Span, Tokens
from elm.errors import DataError

_FIELDS = ("question", "context", "answers")


def read_question(tokenizer: Any, question: str, context: str) -> Passage:
    if not question.strip():
        raise DataError("The question is empty.")
    return Passage.of(tokenizer, context, question.strip())


def _encode(keep_rows: bool, row: Row, chat: Chat, max_length: int) -> Iterator[Example]:
    if "question" in row or not row.keys() & {"data", "paragraphs"}:
        yield from _encode_question(keep_rows, row, chat, max_length)
        return
    for nested in _nested_questions(row):
        try:
            yield from _encode_question(keep_rows, nested, chat, max_length)
        except DataError as error:
            raise DataError(f"At the question {nested.get('id') or nested.get('question')!r:.60}: {error}") from error


def _nested_questions(row: Row) -> list[Row]:
    """SQuAD's own files hold articles, which hold paragraphs, which hold questions."""
    try:
        articles = read_list(row["data"], "data") if "data" in row else [row]
        paragraphs = [each for article in articles for each in read_list(article["paragraphs"], "paragraphs")]
        return [{**question, "context": each["context"]} for each in paragraphs for question in each["qas"]]
    except (KeyError, TypeError) as error:
        raise DataError("This row is not nested as SQuAD is: data, paragraphs, and then context with qas.") from error


def _encode_question(keep_rows: bool, row: Row, chat: Chat, max_length: int) -> Iterator[Example]:
    """One example for each window. One that lacks the whole answer points at its first token."""
    impossible = str(row.get("is_impossible")).lower() in ("true", "1")
    require(row, _FIELDS[: 2 if impossible else 3], "Question answering reads question, context and answers")
    question, context = read_text(row["question"], "question"), read_text(row["context"], "context")
    spans = [_locate(text, start, context) for text, start in _read_answers(row.get("answers"))]
    if spans and impossible:
        raise DataError("This row has is_impossible, and an answer too. Remove one.")
    passage = read_question(chat.tokenizer, question, context)
    answer = passage.tokens_of(*spans[0]) if spans else range(0)
    windows = passage.windows(max_length)
    holding = [window for window in windows if answer and answer[0] in window and answer[-1] in window]
    if spans and not holding:
        if answer and len(answer) <= (room := len(windows[0])):
            start = min(max(0, answer[0] - (room - len(answer)) // 2), windows[-1].stop - room)
            windows += (holding := [range(start, start + room)])
        elif not keep_rows:
            note("Questions whose answers are longer than a window are left out. Raise max_length.")
            return
    whole = {"question": question, "context": context, "answers": [context[slice(*span)] for span in spans]}
    kept = {"row": whole} if keep_rows else {}
    for window in windows:
        ids, types = passage.framed(window)
        shift = passage.lead - window.start
        span = [answer[0] + shift, answer[-1] + shift] if window in holding else [0, 0]
        values = {"span": span, "second_text": [*types, 1].index(1)}
        yield Example((Tokens(np.array(ids, np.int32), np.ones(len(ids), bool)),), values | kept)
        kept = {}


def _read_answers(given: Any) -> list[tuple[Any, Any]]:
    """Each text with its start, from an object of two lists, a list of objects, or bare texts."""
    if is_blank(parsed := parsed_cell(given)):
        return []
    if isinstance(parsed, str) and parsed.lstrip().startswith(("{'", '{"', "[{")):
        raise DataError(f"answers is text that is not valid JSON: {parsed!r:.60}.")
    answers: list[tuple[Any, Any]] = []
    for entry in as_list(parsed):
        if not isinstance(entry, Mapping):
            entry = {"text": entry}
        if "text" not in entry:
            raise DataError(f"answers needs text, with an optional answer_start, and is {given!r:.60}.")
        texts = _as_list(entry["text"])
        starts = [None] * len(texts) if entry.get("answer_start") is None else _as_list(entry["answer_start"])
        if len(texts) != len(starts):
            raise DataError(f"answers has {len(texts)} entries in text and {len(starts)} in answer_start.")
        answers += zip(texts, starts, strict=True)
    return [(text, start) for text, start in answers if text != ""]


def _as_list(value: Any) -> list[Any]:
    return as_list(value.tolist() if hasattr(value, "tolist") else value)


def _locate(given: Any, start: Any, context: str) -> Span:
    text = read_text(given, "An answer")
    if text not in context or not text.strip():
        raise DataError(f"The answer {text!r:.60} is not in the context. It must be a piece of it.")
    if start is None:
        start = context.index(text)
        if context.count(text) > 1:
            note("An answer has no answer_start and is in the context several times. The first place is trained.")
    elif not isinstance(start, int) or start < 0 or not context.startswith(text, start):
        raise DataError(
            f"The answer {text!r:.60} is not at its answer_start, {start!r:.20}. "
            f"It is first found at character {context.index(text)}."
        )
    start += len(text) - len(text.lstrip())
    return start, start + len(text.strip())


QUESTIONS = RowEncoder("questions", partial(_encode, False), _FIELDS, splits=True)
QUESTION_ROWS = RowEncoder("question rows", partial(_encode, True), _FIELDS, splits=True)
"""The same examples. The first of each question also holds its `row`, for scoring."""
