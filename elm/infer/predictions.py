"""A classifier's or an embedder's results as JSON, for one input or a file of them."""

import json
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from elm.console import counted, notice
from elm.data.messages import read_messages, read_text
from elm.data.readers import read_file
from elm.errors import DataError, RequestError
from elm.files import atomic_file
from elm.infer.batch import IN_FLIGHT, require_new_file
from elm.infer.inputs import Encoded, InputReader
from elm.infer.predictor import Predictor

Row = tuple[Mapping[str, Any], Encoded]


def predictions(predictor: Predictor, inputs: list[Encoded]) -> list[dict[str, Any]]:
    if predictor.model.task == "embedding":
        return [{"embedding": vector.tolist()} for vector in predictor.run(inputs)]
    return [predictor.classification(logits)._asdict() for logits in predictor.run(inputs)]


def read_inputs(path: Path, output: Path, reader: InputReader) -> Iterator[Row]:
    """Every row is checked now, and read again when its turn comes."""

    def rows() -> Iterator[Row]:
        for place, row in read_file(path):
            try:
                yield row, reader.read(_input(row))
            except (DataError, RequestError) as error:
                raise DataError(f"{place}: {error}") from error

    require_new_file(output)
    if not sum(1 for _ in rows()):
        raise DataError(f"{path} has no rows.")
    return rows()


def write_predictions(predictor: Predictor, rows: Iterator[Row], output: Path) -> None:
    count = 0
    with atomic_file(output) as draft, draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
        while part := list(islice(rows, IN_FLIGHT)):
            for (row, _), result in zip(part, predictions(predictor, [each for _, each in part]), strict=True):
                kept = {"reference": row["label"]} if "label" in row and "label" in result else {}
                print(json.dumps({**row, **result, **kept}, ensure_ascii=False, default=str), file=file)
            count += len(part)
    notice(f"Wrote {counted(count, 'row')} to {output}.")


def _input(row: Any) -> Any:
    given = {key: value for key, value in row.items() if value not in (None, "")} if isinstance(row, Mapping) else {}
    if len(fields := given.keys() & {"text", "prompt", "messages"}) != 1:
        raise DataError("A row needs one of `text`, `prompt` and `messages`.")
    if given.keys() >= {"label", "reference"}:
        raise DataError("The row's `label` would be kept as `reference`, which it has too. Rename one.")
    if "messages" in given:
        return read_messages(given["messages"])
    text = read_text(given[fields.pop()], "The text")
    return {"text": text, "text_pair": read_text(given["text_pair"], "text_pair")} if "text_pair" in given else text
