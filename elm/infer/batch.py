"""Answer the rows of a file with a model that writes text."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from elm.console import notice_once, warn
from elm.data.answers import Prompt, folded, portable_prompt, prompt_row, split_prompt, with_columns
from elm.data.chat.messages import from_json
from elm.data.chat.template import Chat
from elm.data.media.image_rows import IMAGE_FIELDS, image_markers_of
from elm.data.rows import Row, has_prompt, tools_of
from elm.errors import DataError, NumericalError
from elm.files import checksum
from elm.infer.batch_files import InputRow
from elm.infer.engine import Engine
from elm.infer.requests.preprocessor import Preprocessor
from elm.infer.requests.sequence import Completion, Request
from elm.infer.sampling.params import SamplingParams


class Answerer(Protocol):
    """What batch generation needs of one kind of model."""

    @property
    def media(self) -> Sequence[str]:
        """The media fields that the model reads."""

    def read(self, row: InputRow) -> Any:
        """Check a row, and return the question that it asks."""

    def answer(self, engine: Any, questions: Iterable[Any]) -> Iterator[list[Row]]:
        """Yield the output rows of each question, in order. They must not depend on earlier calls."""

    def stand_in(self, question: Any, index: int) -> list[Row]:
        """Return the question's output rows with placeholders for the answers."""


def row_seed(seed: int, index: int) -> int:
    """Give each row its own seed, so that equal prompts get different answers."""
    return int(checksum([seed, index])[:15], 16)


def engine_prompt(prompt: Prompt, chat: Chat, *, raw: bool) -> Any:
    """Return the turns, or the text of a plain prompt that is continued without the chat template."""
    if prompt.plain is None or (chat.has_template and not raw):
        return prompt.turns
    if not raw:
        notice_once("The tokenizer has no chat template, so the prompt is continued as it is.")
    return prompt.plain


def with_system(prompt: Prompt, system: str | None, chat: Chat, *, raw: bool) -> Prompt:
    if system is not None and prompt.plain is not None and (raw or not chat.has_template):
        raise DataError("A system message needs the chat template, but this prompt is continued without one.")
    return prompt.with_system(system)


class Question(NamedTuple):
    request: Request
    row: Row
    """The output row without its answer."""
    reference: Row
    """The column for the answer that the row already had, if it had one."""


@dataclass(frozen=True)
class TextAnswerer:
    preprocessor: Preprocessor
    sampling: Mapping[str, Any]
    """The sampling fields, which a row's own replace."""
    system: str | None = None
    raw: bool = False
    for_training: bool = False
    """Write one row for each answer, in a form that trains. Otherwise a row keeps its form, and may get lists."""

    @property
    def media(self) -> Sequence[str]:
        return IMAGE_FIELDS if self.preprocessor.chat.images else ()

    def read(self, row: InputRow) -> Question:
        chat, fields = self.preprocessor.chat, row.fields
        raw = self.raw or not has_prompt(fields)
        # This comes first, since marking the images changes the fields.
        output = self._training_row(row, raw) if self.for_training else dict(row.written)
        markers = image_markers_of(fields, chat.images) if chat.images else None
        given = with_system(split_prompt(fields), self.system, chat, raw=raw)
        prompt = engine_prompt(given, chat, raw=raw)
        if markers and markers.any and isinstance(prompt, str):
            raise DataError("Images need a prompt that goes through the chat template.")
        tools, variables = None, None
        if not isinstance(prompt, str):
            tools, variables = tools_of(fields), from_json(fields.get("chat_template_kwargs"), "chat_template_kwargs")
        if not isinstance(variables, Mapping | None):
            raise DataError(f"chat_template_kwargs must be an object, and is {variables!r:.60}.")
        # Without adapters, a column of that name is the user's own.
        adapter = (fields.get("adapter") or None) if self.preprocessor.adapter_ids else None
        sampling = {**self.sampling, "seed": row_seed(self.sampling.get("seed") or 0, row.number)}
        params = SamplingParams(**sampling | {key: fields[key] for key in fields.keys() & SamplingParams.model_fields})
        request = self.preprocessor.request(prompt, params, tools, variables, image_markers=markers, adapter=adapter)
        return Question(request, output, _reference(row, given))

    def answer(self, engine: Engine, questions: Iterable[Question]) -> Iterator[list[Row]]:
        running = deque(questions)
        engine.scheduler.state.reset_prefix_cache()
        engine.submit(*(question.request for question in running))
        while running:
            question = running.popleft()
            request = question.request
            while not request.finished:
                engine.step()
            if isinstance(request.error, NumericalError):
                raise request.error
            if request.error:
                warn(f"An answer has the finish_reason `error`. {request.error}")
            yield self._rows(question, request.result.outputs)
            request.sequences = []  # They and their request hold each other, and would wait for a collection.

    def stand_in(self, question: Question, index: int) -> list[Row]:
        numbers = range(question.request.params.n)
        outputs = [Completion(number, f"Answer {index + 1}.{number + 1}", [0], None, "stop") for number in numbers]
        return self._rows(question, outputs)

    def _training_row(self, row: InputRow, raw: bool) -> Row:
        prompt, images = portable_prompt(row.fields, reads_images=bool(self.media))
        output = prompt_row(row.written, row.fields, prompt.with_system(self.system), images)
        is_continued = {"use_chat_template": False} if raw and prompt.plain is not None else {}
        return with_columns(output, is_continued | {"prompt_index": row.number}, without=("use_chat_template",))

    def _rows(self, question: Question, outputs: list[Completion]) -> list[Row]:
        request, shared = question.request, dict(question.reference)
        answers: list[Row] = [{"completion": output.text, "finish_reason": output.finish_reason} for output in outputs]
        for answer, output in zip(answers, outputs, strict=True):
            if self.for_training:
                answer["completion_tokens"] = len(output.token_ids)
            if request.params.logprobs is not None:
                answer["completion_logprobs"] = [entry._asdict() for entry in output.logprobs or ()]
        if (scored := request.result.prompt_logprobs) is not None:
            shared["prompt_token_logprobs"] = [entry and entry._asdict() for entry in scored]
        if len(answers) > 1 and not self.for_training:
            answers = [{name: [answer[name] for answer in answers] for name in answers[0]}]
        # A column such as `Completion` is replaced too, since no reader takes a row with both spellings.
        row = with_columns(question.row, {}, without=answers[0].keys() - question.row.keys())
        return [row | answer | shared for answer in answers]


def _reference(row: InputRow, prompt: Prompt) -> Row:
    """Keep the answer that the row already has, which the new one would replace or which was cut from its turns."""
    reference = row.fields.get("completion")
    if prompt.reply is not None:
        notice_once("Some rows end with a reply. The model writes its own, and theirs is kept as `reference`.")
        reference = prompt.reply["content"]
    if (written := folded(row.written).get("completion")) not in (None, ""):
        reference = written
    if reference is None or {"reference", "finish_reason"} <= row.fields.keys():  # An earlier model's answer goes.
        return {}
    if "reference" in row.fields:
        raise DataError("The row's own answer would be kept as `reference`, which it has too. Rename one.")
    return {"reference": reference}
