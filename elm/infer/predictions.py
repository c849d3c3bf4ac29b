"""The results of a model that writes no text, for one input or a file of them."""

from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from elm.config.schema.data import DataConfig
from elm.console import counted, notice
from elm.data.chat.parts import read_text
from elm.data.labelled_images import image_of
from elm.data.media.image_rows import IMAGE_FIELDS
from elm.data.rows import SHAPES, Row, has_prompt, is_turns, listing, read_conversation, read_prompt, require
from elm.errors import DataError
from elm.infer.batch import IN_FLIGHT
from elm.infer.batch_files import TABLES, InputFile, answer_file, read_input_file, require_new_file
from elm.infer.image_predictor import ImageInputReader
from elm.infer.inputs import Encoded, InputReader
from elm.infer.predictor import Predictor

# Fields of a result that a row may have too, as the right answer, and the names that they are then kept under.
_REFERENCES = {
    "label": "reference",
    **{name: f"reference_{name}" for name in ("labels", "score", "tags", "entities", "answer")},
}


def read_prompt_flags(reader: InputReader, prompt: str | None, context: str | None, images: list[str]) -> Any:
    """`--prompt`, which with `--context` is a question, or else `--image`."""
    if images or reader.task == "image-classification":
        if not isinstance(reader, ImageInputReader):
            raise DataError("--image needs a model that reads images.")
        if len(images) != 1 or prompt is not None:
            raise DataError("This model takes one --image, with no --prompt beside it. --input takes a file of many.")
        return reader.read({"image": images[0]}, folder=Path())
    if context is None and reader.task == "question-answering":
        raise DataError("This model answers a question from a text. Give that with --context.")
    return reader.read(prompt if context is None else {"question": prompt, "context": context})


def read_inputs(path: Path, output: Path, data: DataConfig, reader: InputReader) -> InputFile[Encoded]:
    require_new_file(output)
    return read_input_file(
        path, data, partial(_read, reader), IMAGE_FIELDS if isinstance(reader, ImageInputReader) else ()
    )


def write_predictions(predictor: Predictor, inputs: InputFile[Encoded], output: Path) -> None:
    with answer_file(output) as write:
        while part := list(islice(inputs.rows, IN_FLIGHT)):
            for (row, _), result in zip(part, predictor.results([each for _, each in part]), strict=True):
                kept = {new: row[name] for name, new in _REFERENCES.items() if name in row and name in result}
                if "probs" in result and output.suffix.lower() in TABLES:
                    names = (f"prob_{label}" for label in predictor.model.labels)
                    result |= dict(zip(names, result.pop("probs"), strict=True))
                write({**row, **result, **kept})
    notice(f"Wrote {counted(inputs.size, 'row')} to {output}.")


def _read(reader: InputReader, row: Row) -> Any:
    if reader.task == "image-classification" or (isinstance(reader, ImageInputReader) and row.keys() & IMAGE_FIELDS):
        if reader.task == "embedding" and "text" in row:
            raise DataError("This row has an image and a text, and each has a vector of its own. Give each a row.")
        return reader.read({"image": image_of(row)})
    if reader.task == "question-answering":
        require(row, fields := ("question", "context"), "Question answering reads question and context")
        return reader.read({field: read_text(row[field], field) for field in fields})
    if reader.task == "token-classification" and "tokens" in row:
        return reader.read({"tokens": row["tokens"]})
    prompt_name = read_text(row["prompt_name"], "prompt_name") if "prompt_name" in row else None
    return reader.read(_input(row, reader.chat.has_template), prompt_name)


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
