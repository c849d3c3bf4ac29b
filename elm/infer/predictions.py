"""A classifier's or an embedder's results, for one input or a file of them."""

from itertools import islice
from pathlib import Path
from typing import Any

from elm.config.schema.data import DataConfig
from elm.console import counted, notice
from elm.data.messages import read_text
from elm.data.rows import SHAPES, Row, has_prompt, is_turns, listing, read_conversation, read_prompt
from elm.errors import DataError
from elm.infer.answer_file import TABLES, answer_file, require_new_file
from elm.infer.batch import IN_FLIGHT
from elm.infer.input_file import InputFile, read_input_file
from elm.infer.inputs import Encoded, InputReader
from elm.infer.predictor import Predictor


def predictions(predictor: Predictor, inputs: list[Encoded]) -> list[dict[str, Any]]:
    if predictor.model.task == "embedding":
        return [{"embedding": vector.tolist()} for vector in predictor.run(inputs)]
    return [predictor.classification(logits)._asdict() for logits in predictor.run(inputs)]


def read_inputs(path: Path, output: Path, data: DataConfig, reader: InputReader) -> InputFile[Encoded]:
    require_new_file(output)
    return read_input_file(path, data, lambda row: reader.read(_input(row, reader.chat.has_template)))


def write_predictions(predictor: Predictor, inputs: InputFile[Encoded], output: Path) -> None:
    with answer_file(output) as write:
        while part := list(islice(inputs.rows, IN_FLIGHT)):
            for (row, _), result in zip(part, predictions(predictor, [each for _, each in part]), strict=True):
                kept = {"reference": row["label"]} if "label" in row and "label" in result else {}
                if "probs" in result and output.suffix.lower() in TABLES:
                    names = (f"prob_{label}" for label in predictor.model.labels)
                    result |= dict(zip(names, result.pop("probs"), strict=True))
                write({**row, **result, **kept})
    notice(f"Wrote {counted(inputs.size, 'row')} to {output}.")


def _input(row: Row, has_template: bool) -> Any:
    if row.keys() >= {"label", "reference"}:
        raise DataError("The row's `label` would be kept as `reference`, which it has too. Rename one.")
    has_reply = any(row.keys() >= set(SHAPES[shape]) for shape in ("alpaca", "completion"))
    if row.keys() & SHAPES["chat"] or (has_reply and has_template):
        return read_conversation(row)
    if len(fields := row.keys() & {"text", "prompt"}) > 1:
        raise DataError("This row has both text and prompt. Name the one to read in data.columns, as `text`.")
    if not fields or is_turns(row.get("prompt")):
        if has_prompt(row):
            return read_prompt(row)
        raise DataError(
            f"This row has {listing(row)}. It needs text, prompt, messages or conversations. "
            "data.columns can name another column, as in {text: review}."
        )
    text = read_text(row[fields.pop()], "The text")
    return {"text": text, "text_pair": read_text(row["text_pair"], "text_pair")} if "text_pair" in row else text
