"""EasyDeL's `mixture` as elm's `data.train`."""

from pathlib import PurePath
from typing import Any

from elm.config.dialect.editing import give, peek, refuse_rest, take, word
from elm.config.dialect.keys import FILE_TYPES, HUB_TYPES
from elm.config.document import Document, parse_key
from elm.console import notice_once

_INFORM_KEYS = ["type", "data_files", "dataset_split_name", "split", "content_field", "num_rows", "format_fields"]
_CHAT_FIELDS = ("messages", "conversations")
_JUDGING = ("dpo", "orpo", "kto", "reward")
_OWN_FIELDS = ("prompt", "chosen", "rejected")


def translate_mixture(document: Document) -> None:
    informs, weights = take(document, "mixture.informs"), take(document, "mixture.mixture_weights")
    refuse_rest(document, "mixture.tokenization", take(document, "mixture.tokenization"), ["max_length"])
    refuse_rest(document, "mixture", take(document, "mixture"), ["informs", "mixture_weights", "seed", "pack_tokens"])
    if not informs:
        return
    if not isinstance(informs, list) or not all(isinstance(inform, dict) for inform in informs):
        return document.fault(("mixture", "informs"), "must be a list of data sets, each with `data_files` or `type`.")
    groups = [_sources(document, f"mixture.informs.{at}", dict(inform)) for at, inform in enumerate(informs)]
    if weights is not None:
        weights = list(weights.values()) if isinstance(weights, dict) else weights
        if not isinstance(weights, list) or len(weights) != len(groups) or any(len(group) > 1 for group in groups):
            return document.fault(
                ("mixture", "mixture_weights"), "needs one weight, and one file or glob, for each inform."
            )
        groups = [
            [source | {"weight": weight} for source in group] for group, weight in zip(groups, weights, strict=True)
        ]
    give(document, "data.train", [source for group in groups for source in group], "mixture.informs")


def _sources(document: Document, key: str, inform: dict[str, Any]) -> list[dict[str, Any]]:
    kind, files, name, split, content, rows, renames = (inform.pop(name, None) for name in _INFORM_KEYS)
    if more := inform.pop("additional_fields", None):
        notice_once(f"{key}.additional_fields has no effect: elm reads every column that the objective uses.")
    refuse_rest(document, key, {name: value for name, value in inform.items() if value is not None}, _INFORM_KEYS)
    if not isinstance(renames, dict | None):
        document.fault((*parse_key(key), "format_fields"), "must map each column to its new name.")
    objective = word(peek(document, "trainer.trainer_type"))
    judges = objective in _JUDGING or (isinstance(more, list) and "rejected" in more)
    if content in _OWN_FIELDS and (judges or (objective, content) == ("grpo", "prompt")):
        content = None  # The objective reads that column by its name.
    elif content is not None and objective == "grpo" and content not in _CHAT_FIELDS and not renames:
        content, renames = None, {content: "prompt"}
    source = {"columns": _columns(content, renames if isinstance(renames, dict) else {}), "num_rows": rows}
    files = [] if files is None else files if isinstance(files, list) else [files]
    if kind is not None and word(kind) not in FILE_TYPES:
        if word(kind) in HUB_TYPES and len(files) != 1:
            document.fault((*parse_key(key), "data_files"), "must name one hub data set. Give each its own inform.")
        elif files and word(kind) not in HUB_TYPES:
            message = f"must be one of {', '.join(FILE_TYPES)} with data_files. Download a hub set's files first."
            document.fault((*parse_key(key), "type"), message)
        return [source | {"path": files[0] if files else kind, "name": name, "split": split}]
    if not files:
        document.fault(parse_key(key), "needs `data_files`.")
    if len(files) > 1 and rows is not None:
        document.fault((*parse_key(key), "num_rows"), "needs one file or glob, and not a list.")
    if split not in (None, "train"):
        document.fault((*parse_key(key), "split"), "applies to hub data sets. Name the split's own file.")
    for file in files if kind else ():
        suffix = PurePath(str(file).lower().removesuffix(".gz")).suffix
        if suffix and not suffix.startswith(FILE_TYPES[word(kind)]):
            document.fault(
                (*parse_key(key), "type"), f"is {kind}, and elm reads {file} by its ending. Make them agree."
            )
    return [source | {"path": file} for file in files]


def _columns(content: Any, renames: dict[str, Any]) -> dict[str, Any]:
    """elm maps each field to its column, and EasyDeL each column to its new name."""
    columns = {str(field): column for column, field in renames.items()}
    if content is None or content in _CHAT_FIELDS or columns.keys() & {"prompt", "chosen", *_CHAT_FIELDS}:
        return columns
    column = columns.pop(str(content), content)
    return {"text": column} | columns
