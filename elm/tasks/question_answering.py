"""`question-answering`: the span of a context that answers a question."""

import re
import string
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from elm.config import RunConfig
from elm.data import Batches, RowEncoder
from elm.data.chat.messages import as_list, is_blank, read_text
from elm.data.chat.template import Chat
from elm.data.encoders import Example
from elm.data.notes import note
from elm.data.rows import Row, parsed_cell, read_list, require
from elm.data.tokenizer import Tokenizer
from elm.data.tokens import Span, Tokens
from elm.errors import DataError, RequestError
from elm.evaluate import Metrics, Scores
from elm.layers.inputs import Inputs
from elm.models.description import Description
from elm.models.transformer import Classifier
from elm.ops.runtime import Runtime
from elm.tasks.base import USUAL_TRAINING, Scorer, Starter
from elm.tasks.classification import RowObjective
from elm.tasks.passages import Passage, Windowed, WindowPredictor, WindowReader, softmax, whole_rows_of
from elm.tasks.predictor import PredictionTask, Predictor
from elm.train.auxiliary import DeviceBatch, inputs_of
from elm.train.objectives.base import Terms

_FIELDS = ("question", "context", "answers")
_WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)
MAX_ANSWER_TOKENS = 30
_ABSTAINS = "handle_impossible_answer"


class SpanOutput(NamedTuple):
    start_logits: Array
    end_logits: Array


class QuestionAnswerer(Classifier):
    def __init__(self, description: Description, runtime: Runtime) -> None:
        super().__init__(description, runtime, pooler=description.spec.head.pooler_norm is not None)
        self.span_classifier = self.head_layer(2, bias=True)

    def as_output(self, logits: Array) -> SpanOutput:
        return SpanOutput(*jnp.unstack(logits, axis=-1))

    def read_out(self, hidden: Float[Array, "batch seq embed"], inputs: Inputs) -> Float[Array, "batch seq 2"]:
        return self.through_head("span_classifier", hidden, inputs)


def read_question(tokenizer: Tokenizer, question: str, context: str) -> Passage:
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
    """Flatten SQuAD's files, whose articles hold paragraphs, which hold questions."""
    try:
        articles = read_list(row["data"], "data") if "data" in row else [row]
        paragraphs = [part for article in articles for part in read_list(article["paragraphs"], "paragraphs")]
        return [{**question, "context": part["context"]} for part in paragraphs for question in part["qas"]]
    except (KeyError, TypeError) as error:
        raise DataError("This row is not nested as SQuAD is: data, paragraphs, and then context with qas.") from error


def _encode_question(keep_rows: bool, row: Row, chat: Chat, max_length: int) -> Iterator[Example]:
    """Yield an example for each window. If a window lacks the whole answer, its target is its first token."""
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
    """Return each answer's text and start, from an object of two lists, a list of objects, or bare texts."""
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
"""The same examples as `QUESTIONS`, but the first of each question also holds its `row`, for scoring."""


class Answering(RowObjective):
    """The mean of the cross-entropies of an answer's first and last token, in each window."""

    encoder = QUESTIONS
    metrics = ("accuracy",)

    def row_targets(self, examples: Sequence[Mapping[str, Any]], labels: tuple[str, ...]) -> np.ndarray:
        return np.array([values["span"] for values in examples], np.int32).reshape(-1, 2)

    def __call__(self, model: QuestionAnswerer, batch: DeviceBatch, remat: bool) -> Terms:
        inputs, span, real = inputs_of(batch), batch["target"], batch["segment_ids"] > 0
        logits = model.read_out(model.forward(inputs, remat=remat).hidden, inputs)
        # Padding takes no share of the softmax, so the loss does not depend on the batch's length.
        logits = jnp.where(real[..., None], logits, -1e9)
        log_probs = jnp.take_along_axis(jax.nn.log_softmax(logits, axis=1), span[:, None], 1).mean((1, 2))
        right = real.any(1) & (logits.argmax(1) == span).all(1)
        return Terms(-jnp.where(real.any(1), log_probs, 0).sum(), {"accuracy": right.sum()})


class Answer(NamedTuple):
    """The answer to one question, which is `context[start:end]`."""

    answer: str
    """It is empty if the model finds no answer."""
    start: int
    end: int
    score: float
    """The probability of its first token as the start, times that of its last as the end."""


class QuestionReader(WindowReader):
    reads_context = True

    def windowed(self, given: Any) -> Windowed:
        fields = dict(given) if isinstance(given, Mapping) else {}
        abstains = fields.pop(_ABSTAINS, True)
        if fields.keys() != {"question", "context"} or not all(isinstance(text, str) for text in fields.values()):
            raise RequestError("An input has the texts `question` and `context`.", "input")
        if not isinstance(abstains, bool):
            raise RequestError(f"{_ABSTAINS} must be true or false.", "input")
        passage = read_question(self.chat.tokenizer, **fields)
        return Windowed(passage, passage.windows(self.max_length), abstains=abstains)

    def read_flags(self, prompt: str | None, context: str | None, images: list[str]) -> Any:
        if images:
            return super().read_flags(prompt, context, images)
        if context is None:
            raise DataError("This model answers a question from a text. Give that with --context.")
        return self.read({"question": prompt, "context": context})

    def read_row(self, row: Row) -> Any:
        require(row, fields := ("question", "context"), "Question answering reads question and context")
        return self.read({field: read_text(row[field], field) for field in fields})


class AnswerPredictor(WindowPredictor):
    def answer(self, inputs: Any) -> list[Answer]:
        """Return the best span of each context, or an empty answer if the model finds none.

        Example:
            engine.answer({"question": "Who wrote it?", "context": "Ada wrote the notes."})[0].answer
        """
        return [find_answer(*question) for question in self._by_window(self.reader.read_all(inputs))]

    def results(self, inputs: Sequence[Any]) -> list[dict[str, Any]]:
        return [find_answer(*question)._asdict() for question in self._by_window(inputs)]


def find_answer(question: Windowed, logits: Sequence[np.ndarray]) -> Answer:
    """Return the span with the highest sum of logits, or no answer if every window rates its first token higher."""
    passage, spans, abstentions = question.passage, [], []
    for window, outputs in zip(question.windows, logits, strict=True):
        scores = np.concatenate([outputs[:1], outputs[passage.lead : passage.lead + len(window)]])
        probs = softmax(scores, axis=0)
        abstentions.append((scores[0].sum(), Answer("", 0, 0, float(probs[0].prod()))))
        ends = np.pad(scores[1:, 1], (0, MAX_ANSWER_TOKENS - 1), constant_values=-np.inf)
        sums = scores[1:, :1] + np.lib.stride_tricks.sliding_window_view(ends, MAX_ANSWER_TOKENS)
        first, more = divmod(int(sums.argmax()), MAX_ANSWER_TOKENS)
        start, end = passage.characters_of(window[first], window[first + more])
        score = float(probs[1 + first, 0] * probs[1 + first + more, 1])
        spans.append((sums.max(), Answer(passage.text[start:end], start, end, score)))
    return max([*spans, min(abstentions)] if question.abstains else spans)[1]


def answer_metrics(actual: Sequence[Sequence[str]], predicted: Sequence[str]) -> Metrics:
    """Compute SQuAD's metrics, from 0 to 1. The best reference counts, and no reference means no answer."""
    exact, f1 = [], []
    for answers, answer in zip(actual, predicted, strict=True):
        references, words = [found for found in map(_answer_words, answers) if found] or [[]], _answer_words(answer)
        exact.append(words in references)
        f1.append(max(_overlap(reference, words) for reference in references))
    return {"exact_match": float(np.mean(exact)), "f1": float(np.mean(f1))}


def _answer_words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_WITHOUT_PUNCTUATION)).split()


def _overlap(reference: list[str], words: list[str]) -> float:
    if not reference or not words:
        return float(reference == words)
    return 2 * (Counter(reference) & Counter(words)).total() / (len(reference) + len(words))


class QuestionAnswering(PredictionTask):
    name = metrics_name = pipeline_tag = "question-answering"
    model = QuestionAnswerer
    objectives = MappingProxyType({"sft": Answering})
    predictor = AnswerPredictor
    reader = QuestionReader
    routes = ("/question-answering",)
    starter = Starter(
        'Rows hold "question", "context" and "answers", as in SQuAD.',
        USUAL_TRAINING | {"learning_rate": 3e-5, "max_length": 384},
    )
    class_endings = ("ForQuestionAnswering",)
    head = ("pooler", "pooler_norm", "span_classifier")
    peft_type = "QUESTION_ANS"

    def eval_encoder(self, config: RunConfig, description: Description) -> RowEncoder:
        return QUESTION_ROWS

    def scorer(self, description: Description, chat: Chat, batches: Batches) -> Scorer:
        rows = whole_rows_of(batches)
        actual = [row.pop("answers") for row in rows]

        def score(predictor: Predictor) -> Scores:
            # As with SQuAD 1.1 and 2.0, the model may decline only if some question has no answer.
            answers = predictor.answer([row | {_ABSTAINS: not all(actual)} for row in rows])
            texts = [found.answer for found in answers]
            samples = [
                {"answer": text, "reference": references, "scores": answer_metrics([references], [text])}
                for references, text in zip(actual, texts, strict=True)
            ]
            return Scores(answer_metrics(actual, texts), samples).with_prompts(row["question"] for row in rows)

        return score


TASK = QuestionAnswering()
