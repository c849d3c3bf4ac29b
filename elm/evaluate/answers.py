"""The task `rewards`: a model answers the prompts of `data.eval`, and rewards score the answers."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from elm.config import EvalConfig
from elm.config.schema.eval import SAMPLING_KEYS
from elm.console import showing_progress
from elm.data.answers import reward_columns, split_prompt
from elm.data.media.image_rows import IMAGE_FIELDS
from elm.data.rows import TrackedRow, name_fields, refuse_media
from elm.data.sources import RowSource
from elm.errors import DataError, RequestError
from elm.evaluate.results import Scores
from elm.infer.batch import TextAnswerer
from elm.infer.batch_files import InputRow
from elm.infer.engine import Engine
from elm.infer.requests.preprocessor import Preprocessor
from elm.infer.requests.sequence import Request
from elm.infer.sampling.params import SamplingParams
from elm.parallel.hosts import from_primary
from elm.rewards.scoring import Rewards, Row, SampledAnswer, means

DEFAULT_MAX_TOKENS = 512
_ANSWERED_AT_ONCE = 1024
# Batch generation reads these from a row. Here they are the user's own columns, and `eval` alone says how to decode.
_NOT_READ = {*SamplingParams.model_fields, "adapter", "reference"}


class Question(NamedTuple):
    place: str
    fields: TrackedRow
    skips_template: bool
    columns: dict[str, Any]
    """What the rewards read."""


def read_questions(
    sources: Sequence[RowSource],
    chosen: Collection[tuple[int, int]] | None,
    check: Callable[[dict[str, Any]], None],
    system: str | None,
    reads_images: bool,
) -> Iterator[Question]:
    """Yield the sources' rows, or those whose source and row number are `chosen`."""
    for number, source in enumerate(sources):
        for index, (place, given) in enumerate(source.rows()):
            if chosen is not None and (number, index) not in chosen:
                continue
            try:
                row = name_fields(given, source.columns)
                row.folder = getattr(place, "folder", row.folder)
                refuse_media(row, IMAGE_FIELDS if reads_images else (), has_columns=bool(source.columns))
                skips_template = source.style.skips_template(row)
                source.style.write_prompt(row)
                check(columns := reward_columns(given, row, split_prompt(row).with_system(system)))
            except DataError as error:
                raise DataError(f"{place}: {error}") from error
            yield Question(place, row, skips_template, columns)


def requests_for(questions: Sequence[Question], preprocessor: Preprocessor, config: EvalConfig) -> Iterator[Request]:
    # Checkpoints have defaults of their own, but a model and its baseline must decode alike.
    sampling = config.model_dump(include={*SAMPLING_KEYS}) | {"min_p": 0, "repetition_penalty": 1}
    answerer = TextAnswerer(preprocessor, sampling, config.system, config.raw)
    for index, question in enumerate(questions):
        try:
            if (max_tokens := config.max_tokens) is None:
                length = len(_request(answerer, question, index, 1).result.prompt_token_ids)
                max_tokens = min(DEFAULT_MAX_TOKENS, preprocessor.max_length - length)
            yield _request(answerer, question, index, max_tokens)
        except (DataError, RequestError) as error:
            raise DataError(f"{question.place}: {error}") from error


def _request(answerer: TextAnswerer, question: Question, index: int, max_tokens: int) -> Request:
    fields = TrackedRow({name: value for name, value in question.fields.items() if name not in _NOT_READ}, (), {})
    fields["max_tokens"], fields.folder = max_tokens, question.fields.folder
    return replace(answerer, raw=answerer.raw or question.skips_template).read(InputRow(index, {}, fields)).request


def answer(engine: Engine, questions: Sequence[Question], config: EvalConfig) -> list[SampledAnswer]:
    answers: list[SampledAnswer] = []
    waiting = requests_for(questions, engine.preprocessor, config)
    with showing_progress(lambda: f"Answered {len(answers):,} of {len(questions):,} prompts.") as advance:
        while requests := list(islice(waiting, _ANSWERED_AT_ONCE)):
            engine.submit(*requests)
            for request in requests:
                while not request.finished:
                    engine.step()
                    advance()
                if request.error:
                    raise request.error
                (output,) = request.result.outputs
                answers.append(SampledAnswer(output.token_ids, output.text, output.finish_reason == "length"))
    return answers


def grade(
    rewards: Rewards, questions: Sequence[Question], sides: Sequence[list[SampledAnswer]], column: str | None
) -> list[Scores]:
    """Score each model's answers. `column` holds the reference to show, if it is not the row's own reply."""
    rows = [question.columns for question in questions]
    tables = np.stack([from_primary(rewards.score(rows, answers).table) for answers in sides])
    # A mean over other rows than the baseline's would not compare, so a score counts only if both have it.
    tables[:, np.isnan(tables).any(0)] = np.nan
    return [_as_scores(rewards.named(tables[index]), rows, answers, column) for index, answers in enumerate(sides)]


def _as_scores(
    columns: dict[str, np.ndarray], rows: list[Row], answers: list[SampledAnswer], column: str | None
) -> Scores:
    columns["truncated"] = np.array([one.truncated for one in answers], np.float64)
    columns["unscored"] = np.isnan(columns["reward"]).astype(np.float64)
    samples = [
        {"prompt": row["prompt"], "answer": one.text, "reference": row.get(column or "reference")}
        | {"scores": {name: float(scores[index]) for name, scores in columns.items()}}
        for index, (row, one) in enumerate(zip(rows, answers, strict=True))
    ]
    return Scores(means(columns), samples).adding(examples=len(samples))
