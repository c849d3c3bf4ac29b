"""A file of prompts into a file of answers."""

import json
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from rich.progress import MofNCompleteColumn, Progress

from elm.console import console, counted, notice
from elm.data.messages import read_messages, read_text
from elm.data.readers import read_file
from elm.errors import DataError, RequestError
from elm.infer.engine import Engine
from elm.infer.intake import Intake, Prompt
from elm.infer.params import SamplingParams
from elm.infer.sequence import Request

# Enough rows to keep the engine full while a long answer holds back those behind it.
IN_FLIGHT = 1024


@dataclass(frozen=True)
class PromptFile:
    size: int
    rows: Iterator[tuple[Mapping[str, Any], Request]]


def read_batch(
    path: Path, output: Path, intake: Intake, params: SamplingParams, as_prompt: Callable[[str], Prompt]
) -> PromptFile:
    """Every row is checked now, and read again when its turn comes."""

    def rows() -> Iterator[tuple[Mapping[str, Any], Request]]:
        for place, row in read_file(path):
            try:
                yield row, _request(row, intake, params, as_prompt)
            except (DataError, RequestError) as error:
                raise DataError(f"{place}: {error}") from error

    require_new_file(output)
    if not (size := sum(1 for _ in rows())):
        raise DataError(f"{path} has no rows.")
    return PromptFile(size, rows())


def require_new_file(output: Path) -> None:
    if output.exists():
        raise DataError(f"{output} already exists. Choose another --output, or remove it.")
    if not output.parent.is_dir():
        raise DataError(f"{output.parent} is not a folder. Make it, or choose another --output.")


def write_answers(engine: Engine, batch: PromptFile, output: Path) -> None:
    """Rows are written in order as they finish, so a run that is interrupted keeps them."""
    running: deque[tuple[Mapping[str, Any], Request]] = deque()
    progress = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console)
    try:
        with output.open("x", encoding="utf-8", errors="backslashreplace", buffering=1) as file, progress:
            for _ in progress.track(range(batch.size), description="Generating"):
                for entry in islice(batch.rows, IN_FLIGHT - len(running)):
                    running.append(entry)
                    engine.submit(entry[1])
                row, request = running.popleft()
                while not request.finished:
                    engine.step()
                print(json.dumps({**row, **_answer(row, request)}, ensure_ascii=False, default=str), file=file)
    except OSError as error:
        raise DataError(f"Could not write {output}: {error.strerror}.") from error
    notice(f"Wrote {counted(batch.size, 'row')} to {output}.")


def _request(row: Any, intake: Intake, params: SamplingParams, as_prompt: Callable[[str], Prompt]) -> Request:
    given = {key: value for key, value in row.items() if value not in (None, "")} if isinstance(row, Mapping) else {}
    if len(given.keys() & {"prompt", "messages"}) != 1:
        raise DataError("A row needs either `prompt` or `messages`.")
    if "reference" in given and "completion" in given:
        raise DataError("The row's `completion` would be kept as `reference`, which it has too. Rename one.")
    own = SamplingParams(
        **params.model_dump() | {key: given[key] for key in given.keys() & SamplingParams.model_fields}
    )
    if "messages" in given:
        return intake.request(read_messages(given["messages"]), own, given.get("tools"))
    return intake.request(as_prompt(read_text(given["prompt"], "The prompt")), own)


def _answer(row: Mapping[str, Any], request: Request) -> dict[str, Any]:
    """With `n` above 1, each field is a list."""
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
    return answer | ({} if row.get("completion") in (None, "") else {"reference": row["completion"]})
