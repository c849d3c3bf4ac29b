"""The task `rewards`: a model answers the prompts of `data.eval`, and rewards score the answers."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from elm.config import EvalConfig
from elm.config.schema.eval import SAMPLING_KEYS
from elm.console import showing_progress
from elm.data.labels import class_numbers
from elm.data.media.image_rows import IMAGE_FIELDS, image_markers_of
from elm.data.rows import TrackedRow, from_json, has_prompt, is_blank, name_fields, refuse_media, tools_of
from elm.data.sources import RowSource
from elm.errors import DataError, RequestError
from elm.evaluate.results import Scores
from elm.infer.batch import IN_FLIGHT, Prompting, _prompt
from elm.infer.engine import Engine
from elm.infer.requests.preprocessor import Preprocessor
from elm.infer.requests.sequence import Request
from elm.infer.sampling.params import SamplingParams
from elm.parallel.hosts import from_primary
from elm.rewards import Rewards, SampledAnswer

DEFAULT_MAX_TOKENS = 512


class Question(NamedTuple):
    place: str
    row: TrackedRow
    prompt: Any
    """Text, or a list of turns."""
    is_raw: bool
    """Whether the text is continued as it is, even by a model that has a chat template."""
    reference: Any

    @property
    def columns(self) -> dict[str, Any]:
        """What the rewards read. As in GRPO, a class is its number."""
        columns = {name: class_numbers(value) for name, value in dict(self.row).items()}
        return {"completion": self.reference} | columns | {"prompt": self.prompt}


def read_questions(
    sources: Sequence[RowSource],
    chosen: Collection[tuple[int, int]] | None,
    check: Callable[[dict[str, Any]], None],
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
                prompt, reference = _prompt(row, Prompting(lambda text: text, []))
                question = Question(place, row, prompt, skips_template or not has_prompt(row), reference)
                check(question.columns)
            except DataError as error:
                raise DataError(f"{place}: {error}") from error
            yield question


def requests_for(questions: Sequence[Question], preprocessor: Preprocessor, config: EvalConfig) -> Iterator[Request]:
    for index, question in enumerate(questions):
        seed = int(np.random.SeedSequence([config.seed, index]).generate_state(1)[0])
        # Checkpoints have defaults of their own, but a model and its baseline must decode alike.
        sampling = config.model_dump(include={*SAMPLING_KEYS}) | {"seed": seed, "min_p": 0, "repetition_penalty": 1}
        try:
            if config.max_tokens is None:
                length = len(_request(question, preprocessor, SamplingParams(max_tokens=1)).result.prompt_token_ids)
                sampling["max_tokens"] = min(DEFAULT_MAX_TOKENS, preprocessor.max_length - length)
            yield _request(question, preprocessor, SamplingParams(**sampling))
        except (DataError, RequestError) as error:
            raise DataError(f"{question.place}: {error}") from error


def _request(question: Question, preprocessor: Preprocessor, params: SamplingParams) -> Request:
    row, prompt, chat = question.row, question.prompt, preprocessor.chat
    if isinstance(prompt, str) and chat.has_template and not question.is_raw:
        prompt = [{"role": "user", "content": prompt}]
    markers = image_markers_of(row, chat.images) if chat.images else None
    if isinstance(prompt, str):
        if markers and markers.any:
            raise DataError("Images need a prompt that goes through the chat template.")
        return preprocessor.request(prompt, params)
    given = row.get("chat_template_kwargs")
    if not isinstance(variables := {} if is_blank(given) else from_json(given, "chat_template_kwargs"), dict):
        raise DataError(f"chat_template_kwargs must be an object, and is {variables!r:.60}.")
    return preprocessor.request(prompt, params, tools_of(row), variables, image_markers=markers)


def answer(engine: Engine, questions: Sequence[Question], config: EvalConfig) -> list[SampledAnswer]:
    answers: list[SampledAnswer] = []
    waiting = requests_for(questions, engine.preprocessor, config)
    with showing_progress(lambda: f"Answered {len(answers):,} of {len(questions):,} prompts.") as advance:
        while requests := list(islice(waiting, IN_FLIGHT)):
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


def grade(rewards: Rewards, questions: Sequence[Question], answers: list[SampledAnswer], column: str | None) -> Scores:
    """Score the answers. `column` holds the reference to show, if it is not the row's own reply."""
    rows = [question.columns for question in questions]
    found = rewards.score(rows, answers)
    totals, *values = from_primary(np.stack([found.totals, *found.values.values()]))
    columns = {"reward": totals}
    if len(values) > 1:
        columns |= {f"reward_{index + 1}_{part.name}": values[index] for index, part in enumerate(rewards.parts)}
    columns["truncated"] = np.array([one.truncated for one in answers], np.float64)
    columns["unscored"] = np.isnan(totals).astype(np.float64)
    samples = [
        {"prompt": row["prompt"], "answer": one.text, "reference": row[column or "completion"]}
        | {"scores": {name: float(scores[index]) for name, scores in columns.items()}}
        for index, (row, one) in enumerate(zip(rows, answers, strict=True))
    ]
    means = {name: math.nan if np.isnan(x).all() else float(np.nanmean(x)) for name, x in columns.items()}
    return Scores(means, samples).adding(examples=len(samples))
