"""Entities and answers: pieces of a text, found window by window."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from elm.data.passages import Passage
from elm.data.questions import read_question
from elm.data.tags import OUTSIDE, entities_of, joined, read_words
from elm.data.tokens import Span
from elm.errors import RequestError

MAX_ANSWER_TOKENS = 30
_ABSTAINS = "handle_impossible_answer"


class Entity(NamedTuple):
    entity_group: str
    word: str
    start: int
    end: int
    """It is `text[start:end]`."""
    score: float
    """The mean probability of its words' tags."""


class Answer(NamedTuple):
    answer: str
    """Empty where the model finds none."""
    start: int
    end: int
    score: float
    """The probability of its first token as the start, times that of its last as the end."""


@dataclass(frozen=True)
class Windowed:
    passage: Passage
    windows: list[range]
    words: list[Span] | None = None
    """Where the caller has split the text into words."""
    abstains: bool = True
    """Whether a question may get no answer."""

    @property
    def ids(self) -> list[int]:
        return self.passage.ids


def read_text_to_tag(given: Any, tokenizer: Any, max_length: int) -> Windowed:
    is_split = isinstance(given, Mapping) and given.keys() == {"tokens"}
    if not is_split and not isinstance(given, str):
        raise RequestError("An input is a text, or `tokens` with a list of words.", "input")
    text, words = joined(read_words(given["tokens"])) if is_split else (given, None)
    passage = Passage.of(tokenizer, text)
    return Windowed(passage, passage.windows(max_length), words)


def read_question_to_answer(given: Any, tokenizer: Any, max_length: int) -> Windowed:
    fields = dict(given) if isinstance(given, Mapping) else {}
    abstains = fields.pop(_ABSTAINS, True)
    if fields.keys() != {"question", "context"} or not all(isinstance(text, str) for text in fields.values()):
        raise RequestError("An input has the texts `question` and `context`.", "input")
    if not isinstance(abstains, bool):
        raise RequestError(f"{_ABSTAINS} must be true or false.", "input")
    passage = read_question(tokenizer, **fields)
    return Windowed(passage, passage.windows(max_length), abstains=abstains)


def find_entities(
    text: Windowed, logits: Sequence[np.ndarray], labels: Sequence[str]
) -> tuple[list[Entity], list[str]]:
    """The entities, and each word's tag, which is that of its first token. `logits` are those of each window."""
    passage, probs = text.passage, _softmax(_joined_windows(text, logits), axis=-1)
    words = _words(passage) if text.words is None else text.words
    pieces = [passage.tokens_of(start, end) if start < end else range(0) for start, end in words]
    tags = [labels[probs[tokens[0]].argmax()] if tokens else OUTSIDE for tokens in pieces]
    entities = []
    for kind, first, last in entities_of(tags):
        start, end = words[first][0], words[last][1]
        score = np.mean([probs[tokens[0]].max() for tokens in pieces[first : last + 1]])
        entities.append(Entity(kind, passage.text[start:end], start, end, float(score)))
    return entities, tags


def _joined_windows(text: Windowed, logits: Sequence[np.ndarray]) -> np.ndarray:
    """Two windows meet in the middle of what they share, so that each token has context on both sides."""
    windows, parts = text.windows, []
    seams = [(before.stop + after.start) // 2 for before, after in pairwise(windows)]
    for window, own, start, stop in zip(windows, logits, [0, *seams], [*seams, windows[-1].stop], strict=True):
        shift = text.passage.lead - window.start
        parts.append(own[start + shift : stop + shift])
    return np.concatenate(parts)


def _words(passage: Passage) -> list[Span]:
    """The tokenizer's words. Some keep punctuation on them, which is split off."""
    words: list[Span] = []
    before = None
    for at, word_id in enumerate(passage.word_ids):
        start, end = passage.characters_of(at, at)
        if start == end:
            continue
        is_mark = all(unicodedata.category(character)[0] == "P" for character in passage.text[start:end])
        # The bytes of one character may be several tokens.
        if words and (start < words[-1][1] or (start == words[-1][1] and word_id == before and not is_mark)):
            start = words.pop()[0]
        words.append((start, end))
        before = None if is_mark else word_id
    return words


def find_answer(question: Windowed, logits: Sequence[np.ndarray]) -> Answer:
    """The span with the highest sum of logits, unless every window rates its own first token higher."""
    passage, spans, refusals = question.passage, [], []
    for window, own in zip(question.windows, logits, strict=True):
        scores = np.concatenate([own[:1], own[passage.lead : passage.lead + len(window)]])
        probs = _softmax(scores, axis=0)
        refusals.append((scores[0].sum(), Answer("", 0, 0, float(probs[0].prod()))))
        ends = np.pad(scores[1:, 1], (0, MAX_ANSWER_TOKENS - 1), constant_values=-np.inf)
        sums = scores[1:, :1] + np.lib.stride_tricks.sliding_window_view(ends, MAX_ANSWER_TOKENS)
        first, more = divmod(int(sums.argmax()), MAX_ANSWER_TOKENS)
        start, end = passage.characters_of(window[first], window[first + more])
        score = float(probs[1 + first, 0] * probs[1 + first + more, 1])
        spans.append((sums.max(), Answer(passage.text[start:end], start, end, score)))
    return max([*spans, min(refusals)] if question.abstains else spans)[1]


def _softmax(logits: np.ndarray, axis: int) -> np.ndarray:
    return np.exp(logits - np.logaddexp.reduce(logits, axis=axis, keepdims=True))
