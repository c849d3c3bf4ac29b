"""Answer a file of prompts, and write the answers to another file."""

from collections import deque
from collections.abc import Callable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from rich.progress import MofNCompleteColumn, Progress

from elm.config.schema.data import DataConfig
from elm.console import console, counted, notice, notice_once, warn
from elm.data.chat.messages import Message, read_text
from elm.data.media.image_rows import IMAGE_FIELDS, image_markers_of
from elm.data.rows import SHAPES, Row, has_prompt, is_turns, listing, read_prompt, tools_of
from elm.errors import DataError, NumericalError
from elm.infer.batch_files import InputFile, answer_file, read_input_file, require_new_file
from elm.infer.engine import Engine
from elm.infer.requests.preprocessor import Preprocessor, Prompt
from elm.infer.requests.sequence import Request
from elm.infer.sampling.params import SamplingParams

# Enough rows to keep the engine full while a long answer holds back those behind it.
IN_FLIGHT = 1024


class Question(NamedTuple):
    request: Request
    reference: Any
    """The answer that the row already had, if the new one would replace it or it was cut from the turns."""


class Prompting(NamedTuple):
    as_prompt: Callable[[str], Prompt]
    """Makes the prompt for a row that has one text and no turns."""
    opening: list[Message]
    """These messages are put before turns that have no system message."""


def read_batch(
    path: Path, output: Path, data: DataConfig, preprocessor: Preprocessor, params: SamplingParams, prompting: Prompting
) -> InputFile[Question]:
    def read(row: Row) -> Question:
        overrides = {key: row[key] for key in row.keys() & SamplingParams.model_fields}
        image_markers = image_markers_of(row, preprocessor.chat.images) if preprocessor.chat.images else None
        prompt, reference = _prompt(row, prompting)
        if image_markers and image_markers.any and isinstance(prompt, str):
            raise DataError("Images need a prompt that goes through the chat template.")
        if reference is not None and "reference" in row:
            raise DataError("The row's own answer would be kept as `reference`, which it has too. Rename one.")
        tools = None if isinstance(prompt, str) else tools_of(row)
        # Without adapters, a column of that name is the user's own.
        adapter = (row.get("adapter") or None) if preprocessor.adapter_ids else None
        sampling = SamplingParams(**params.model_dump() | overrides)
        request = preprocessor.request(prompt, sampling, tools, image_markers=image_markers, adapter=adapter)
        return Question(request, reference)

    require_new_file(output)
    return read_input_file(path, data, read, IMAGE_FIELDS if preprocessor.chat.images else ())


def write_answers(engine: Engine, batch: InputFile[Question], output: Path) -> None:
    """Rows are written in order as they finish, so a run that is interrupted keeps them."""
    running: deque[tuple[Mapping[str, Any], Question]] = deque()
    progress = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console)
    with answer_file(output) as write, progress:
        for _ in progress.track(range(batch.size), description="Generating"):
            for entry in islice(batch.rows, IN_FLIGHT - len(running)):
                running.append(entry)
                engine.submit(entry[1].request)
            row, (request, reference) = running.popleft()
            while not request.finished:
                engine.step()
            if isinstance(request.error, NumericalError):
                raise request.error
            if request.error:
                warn(f"An answer has the finish_reason `error`. {request.error}")
            reference = reference if row.get("completion") in (None, "") else row["completion"]
            write({**row, **_answer(request), **({} if reference is None else {"reference": reference})})
    notice(f"Wrote {counted(batch.size, 'row')} to {output}.")


def _prompt(row: Row, prompting: Prompting) -> tuple[Prompt, Any]:
    """Return the row's prompt, and the answer that the row already has."""
    if not has_prompt(row):
        if "text" not in row:
            raise DataError(
                f"This row has {listing(row)}. It needs prompt, messages, conversations, instruction or text. "
                "data.columns can name another column, as in {prompt: question}."
            )
        if prompting.opening:
            raise DataError("A row of `text` is continued as it is, so --system has no place in it.")
        return read_text(row["text"], "text"), row.get("completion")
    is_chat = bool(row.keys() & SHAPES["chat"])
    # As in training, turns win over a `prompt` beside them.
    turns = read_prompt({field: value for field, value in row.items() if field != "prompt" or not is_chat})
    reference = row.get("completion")
    if len(turns) > 1 and turns[-1]["role"] == "assistant":
        notice_once("Some rows end with a reply. The model writes its own, and theirs is kept as `reference`.")
        reference = turns.pop()["content"]
    if len(turns) == 1 and not is_chat and not is_turns(row.get("prompt")):
        return prompting.as_prompt(turns[0]["content"]), reference
    return (turns if turns[0]["role"] == "system" else [*prompting.opening, *turns]), reference


def _answer(request: Request) -> dict[str, Any]:
    """Return the output columns. With `n` above 1, each is a list."""
    outputs, scored = request.result.outputs, request.result.prompt_logprobs
    fields: dict[str, Any] = {
        "completion": [output.text for output in outputs],
        "finish_reason": [output.finish_reason for output in outputs],
    }
    if request.params.logprobs is not None:
        fields["completion_logprobs"] = [[entry._asdict() for entry in output.logprobs or ()] for output in outputs]
    answer = {name: values[0] if len(outputs) == 1 else values for name, values in fields.items()}
    if scored is not None:
        answer["prompt_token_logprobs"] = [entry and entry._asdict() for entry in scored]
    return answer
