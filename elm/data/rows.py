"""Rows: mapping their columns to fields, recognising their shape, and reading them as conversations."""

import ast
import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from elm.config.schema.data import SourceConfig
from elm.data.chat.messages import (
    MEDIA_FIELDS,
    ROLES,
    TOOL_FIELDS,
    Message,
    Tool,
    from_json,
    is_blank,
    read_messages,
    read_text,
    read_tools,
    read_turn,
    with_more_tools,
)
from elm.data.notes import note
from elm.errors import DataError

Row = dict[str, Any]

SHAPES = {
    "chat": ("messages", "conversations"),
    "alpaca": ("instruction", "output"),
    "completion": ("prompt", "completion"),
    "text": ("text",),
}
"""The fields that identify each shape. If a row matches several shapes, the first complete one wins."""
PROMPT_FIELDS = ("prompt", "messages", "conversations", "instruction", "input", "system", "history", "tools")
_TURNS_OPEN = re.compile(r"""[\s[]*\{\s*["'](role|from|content|value)["']\s*:""")
_ROLE = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(ROLES)})["']""", re.IGNORECASE)
_ALIASES = {"chosen_messages": "chosen", "rejected_response": "rejected", "rejected_messages": "rejected"}
_PLACEHOLDER = re.compile("<(image|video|audio)>")
# What generate and filter stages record about an answer.
_STAGE_COLUMNS = {"prompt_index", "finish_reason", "completion_tokens", "reward", "chosen_reward", "rejected_reward"}
_STAGE_MARKS = (
    {"prompt", "completion", "finish_reason", "prompt_index"},
    {"prompt", "completion", "finish_reason", "reward"},
    {"prompt", "chosen", "chosen_reward", "prompt_index"},
)
_ROW_WEIGHTS = ("loss_weight", "sample_weight", "loss_mask")

_SLOT = re.compile(r"\{(instruction|input)\}")
_NEED_A_TEMPLATE = (*SHAPES["chat"], "system", "history", "tools")

_ITEM = re.compile(r"""(?>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|-?\d+(?:\.\d*)?)""")
# NumPy separates items with spaces alone, and Python would join such strings into one.
_FLAT_LIST = re.compile(rf"\[\s*(?:{_ITEM.pattern}(?:[,\s]+|(?=\])))*\]")


class TrackedRow(dict[str, Any]):
    """A row that records which fields were read, so that unused columns can be reported."""

    def __init__(self, fields: Mapping[str, object], aside: Sequence[str], renamed: Mapping[str, str]) -> None:
        """`aside` lists the columns that are hidden from the encoder. `renamed` maps each field to its column."""
        super().__init__(fields)
        self.read: set[str] = set()
        self.folder = Path()
        """The folder that the row's media paths are relative to."""
        self.nulls: list[str] = []
        """The fields that were dropped because they are null."""
        self._aside, self.renamed = aside, renamed

    def __getitem__(self, field: str) -> Any:
        self.read.add(field)
        return super().__getitem__(field)

    def get(self, field: str, default: object = None) -> Any:
        self.read.add(field)
        return super().get(field, default)

    def put_aside(self, *fields: str) -> None:
        """Hide fields from the encoder. Those that have not been read yet count as unused."""
        for field in fields:
            if not is_blank(self.pop(field, None)) and field not in self.read:
                self._aside = [*self._aside, self.renamed.get(field, field)]

    def unused_columns(self) -> set[str]:
        unread = {field for field, value in self.items() if field not in self.read and not is_blank(value)}
        columns = {self.renamed.get(field, field) for field in unread} | {*self._aside}
        return columns - {self.renamed.get(field) for field in self.read}


def name_fields(row: object, columns: Mapping[str, str]) -> TrackedRow:
    """Rename a row's columns to lower-case field names, and drop null values."""
    if not isinstance(row, Mapping):
        raise DataError(f"A row must be an object with named fields, but this is {row!r:.60}.")
    named = {_fold(key): value for key, value in row.items()}
    if len(named) < len(row):
        raise DataError(f"Two fields differ only in case, among {listing(row)}. Rename one.")
    if columns and is_from_stage(named):
        columns = _columns_for_stage_row(named, columns)
    for column in columns.values():
        if _fold(column) not in named:
            raise DataError(f"There is no column {column}, which data.columns names. The row has {listing(row)}.")
    renamed = {
        field: alias for alias, field in _ALIASES.items() if field not in named and not is_blank(named.get(alias))
    }
    renamed |= {field: _fold(column) for field, column in columns.items()}
    chosen = {field: named[column] for field, column in renamed.items()}
    others: set[str] = set()
    if any(field in columns for fields in SHAPES.values() for field in fields):
        # The user has said which shape they mean, so the fields of the others must not compete.
        others = {field for fields in SHAPES.values() if not columns.keys() & fields for field in fields}
    aside = [field for field, value in named.items() if (field in others or field in chosen) and not is_blank(value)]
    named = {field: value for field, value in named.items() if field not in others}
    nulls = [field for field, value in (named | chosen).items() if value is None]
    named = {field: value for field, value in (named | chosen).items() if value is not None}
    # EasyDeL's `content_field` names a column without saying whether it holds text or turns.
    if "text" in columns and is_turns(named.get("text")):
        named["messages"] = named.pop("text")
        renamed["messages"] = renamed.pop("text")
    # After a plain prompt, a completion that looks like turns is JSON that the model is meant to write.
    if is_turns(prompt := parse_turns(named.get("prompt"), "prompt")):
        named["prompt"] = prompt
        if "completion" in named:
            named["completion"] = parse_turns(named["completion"], "completion")
    fields = TrackedRow(named, aside, renamed)
    fields.nulls = nulls
    return fields


def is_from_stage(row: Row) -> bool:
    return any(marks <= row.keys() for marks in _STAGE_MARKS)


def _columns_for_stage_row(row: Row, columns: Mapping[str, str]) -> Mapping[str, str]:
    """The mapping that read a stage's input would put the input's own answer in place of the generated one."""
    sources = {_fold(column) for field, column in columns.items() if (field, column) != ("output", "completion")}
    if sources & {"completion", "reference", "chosen", "rejected"}:  # This mapping is meant for the stage's result.
        return columns
    replaced = {*row, *PROMPT_FIELDS, *(field for fields in SHAPES.values() for field in fields)}
    if ignored := sorted(columns.keys() & replaced):
        note(f"A stage wrote the prompt and the answer, so data.columns does not apply to {', '.join(ignored)}.")
    return {field: column for field, column in columns.items() if field not in replaced}


def with_own_answer(row: Row, reply: Message | None) -> Row:
    """Name the row's own answer `reference` and `completion` for rewards. `reply` is the turn that closed the row."""
    own = row.get("completion", reply["content"] if reply else row.get("reference", row.get("output")))
    # A generated `completion` is not the row's own.
    reference = row.get("reference", row.get("output", own) if "finish_reason" in row else own)
    named = {"reference": reference, "completion": reference if is_from_stage(row) else own}
    return row if own is None else row | named


def present_fields(row: object, columns: Mapping[str, str], folder: Path) -> TrackedRow:
    """Like `name_fields`, but map only the columns that the row has, as a file of questions lacks the answers."""
    names = set(map(_fold, row)) if isinstance(row, Mapping) else set()
    present = {field: column for field, column in columns.items() if _fold(column) in names}
    named = name_fields(row, present)
    fields = TrackedRow({field: value for field, value in named.items() if value != ""}, (), named.renamed)
    fields.folder = folder
    return fields


def refuse_media(row: Row, readable: Sequence[str], *, has_columns: bool) -> None:
    """Refuse media that the encoder cannot read. With `data.columns`, do so only if the text refers to them."""
    media = [field for field, value in row.items() if field in MEDIA_FIELDS and not is_blank(value)]
    media = [field for field in media if field not in readable]
    if media and (not has_columns or _PLACEHOLDER.search(str(row))):
        cause = "elm reads no video" if "video" in media[0] else f"this run reads only {[*readable, 'text'][0]}"
        hint = "" if has_columns else " If the text can stand alone, name its columns in data.columns."
        raise DataError(f"This row has {media[0]}, but {cause}.{hint}")


def note_unused(row: TrackedRow) -> None:
    for column in sorted(row.unused_columns() - (_STAGE_COLUMNS if is_from_stage(row) else set())):
        if column in _ROW_WEIGHTS and str(value := dict(row).get(column)).strip() not in ("1", "1.0"):
            raise DataError(f"This row has {column}: {value!r:.40}, but elm weighs all rows alike. Remove that column.")
        hint = ""
        if column in ("input", "context") and {"prompt", "completion"} <= row.read:
            columns = f"{{instruction: prompt, input: {column}, output: completion}}"
            hint = f" To add it to the prompt, set data.columns: {columns}."
        elif column == "input_ids":
            hint = " For sft on the ids in place of the text, set data.columns: {input_ids: input_ids}."
        note(f"The column {column!r:.40} is not used.{hint}")


def tools_of(row: Row) -> list[Tool] | None:
    tools = read_tools(row.get("tools"))
    for field in TOOL_FIELDS[1:]:
        try:
            tools = with_more_tools(tools, row.get(field))
        except DataError:  # In a dataset of code, `functions` may be something else.
            note(f"The column {field!r} is not used, as it holds no JSON schemas of tools.")
    return tools


def shape_of(row: Row) -> str:
    for shape, fields in SHAPES.items():
        if (any if shape == "chat" else all)(field in row for field in fields):
            return shape
    for fields in SHAPES.values():
        if present := [field for field in fields if field in row]:
            missing = next(field for field in fields if field not in row)
            raise DataError(f"This row has {present[0]} but no {missing}. Add it, or name its column in data.columns.")
    raise DataError(
        f"This row has {listing(row)}. Expected text, messages, conversations, prompt and completion, or instruction "
        "and output. Name your columns in data.columns, such as {prompt: question, completion: answer}."
    )


def is_tokenized(fields: Collection[str], columns: Mapping[str, str]) -> bool:
    """A row with both text and ids is read as text, unless `columns` names the ids."""
    if "input_ids" not in fields:
        return "input_ids" in columns
    named = {*fields, *columns}
    has_text = any((any if shape == "chat" else all)(key in named for key in keys) for shape, keys in SHAPES.items())
    return "input_ids" in columns or not has_text


def is_plain_pair(row: Row) -> bool:
    """Whether the row is one prompt and one reply, and so can be trained without a chat template."""
    extras = row.get("system") or dict(row).get("history") or tools_of(row)
    return shape_of(row) != "chat" and not extras and not is_turns(row.get("prompt"))


def read_pair(row: Row) -> tuple[str, str]:
    if shape_of(row) == "completion":
        return read_text(row["prompt"], "prompt"), read_text(row["completion"], "completion")
    return _instruction(row), read_text(row["output"], "output")


def _instruction(row: Row) -> str:
    parts = [read_text(row.get(field, ""), field) for field in ("instruction", "input")]
    return "\n\n".join(part for part in parts if part.strip())


def _alpaca_prompt(row: Row) -> list[Message]:
    history = from_json(row.get("history") or [], "history")
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise DataError("history must be a list of [question, answer] pairs.")
    earlier = [
        {"role": role, "content": read_text(text, "history")}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    return [*earlier, {"role": "user", "content": _instruction(row)}]


def read_conversation(row: Row) -> list[Message]:
    if shape_of(row) == "chat":
        messages = read_messages(row["messages" if "messages" in row else "conversations"])
    elif shape_of(row) == "completion":
        # Replies inside the prompt are context, and are not trained.
        prompt = [{**message, "weight": 0} for message in as_turns(row["prompt"], "prompt", "user")]
        messages = prompt + as_turns(row["completion"], "completion", "assistant")
    else:
        messages = _alpaca_prompt(row) + read_turn({"role": "assistant", "content": row["output"]}, "output")
    return with_system(row, messages)


def has_prompt(row: Row) -> bool:
    return any(field in row for field in PROMPT_FIELDS[:4])


def read_prompt(row: Row) -> list[Message]:
    """Return the prompt's turns, for a row whose reply is in another field or is yet to be generated."""
    if "prompt" in row:
        return with_system(row, as_turns(row["prompt"], "prompt", "user"))
    return read_conversation(row) if row.keys() & SHAPES["chat"] else with_system(row, _alpaca_prompt(row))


def require(row: Row, fields: Sequence[str], expected: str) -> None:
    if missing := [field for field in fields if field not in row]:
        raise DataError(
            f"This row has {listing(row)}, but no {missing[0]}. {expected}. data.columns can name another column."
        )


def with_system(row: Row, messages: list[Message]) -> list[Message]:
    if row.get("system"):
        system = {"role": "system", "content": read_text(row["system"], "system")}
        return messages if messages[0]["content"] == system["content"] else [system, *messages]
    return messages


def is_turns(value: object) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, Mapping) and ("role" in first or "from" in first)


def parse_turns(value: Any, field: str) -> Any:
    """Parse turns that a CSV cell holds as JSON. pandas' Python-style quotes are refused, and not trained as text."""
    is_structure = isinstance(value, str) and _TURNS_OPEN.match(value) and value.rstrip().endswith(("]", "}"))
    if is_structure and _ROLE.search(value):
        return from_json(value, f"{field}, which begins as turns do,")
    return value


def as_turns(value: object, field: str, role: str) -> list[Message]:
    if is_turns(value):
        return read_messages(value if isinstance(value, list) else [value])
    return read_turn({"role": role, "content": value}, field)


def _fold(name: object) -> str:
    return str(name).strip().lower()


def listing(row: Mapping[str, object]) -> str:
    return f"the fields {', '.join(map(str, row)):.200}" if row else "no fields"


@dataclass(frozen=True)
class PromptStyle:
    """A source's prompt format, and whether it uses the chat template."""

    prompt_format: str | None = None
    no_input_format: str | None = None
    use_chat_template: bool = True

    @classmethod
    def of(cls, config: SourceConfig) -> "PromptStyle":
        return cls(config.prompt_format, config.no_input_format, config.use_chat_template)

    def skips_template(self, row: TrackedRow) -> bool:
        # A `generate` stage marks the rows whose prompt it continued without the template.
        if self.use_chat_template and row.get("use_chat_template") is not False:
            return False
        fields = dict(row)
        if any(is_turns(parse_turns(fields.get(name), name)) for name in ("prompt", "completion", "chosen")):
            return False
        # A prompt format has no slot for a system prompt, which is then reported as unused.
        return bool(self.prompt_format) or all(is_blank(fields.get(name)) for name in _NEED_A_TEMPLATE)

    def write_prompt(self, row: TrackedRow) -> None:
        """Fill in the prompt format, in place. Braces in the row's text are left alone."""
        if self.prompt_format is None:
            return
        if "instruction" not in row:
            raise DataError(f"This row has {listing(row)}, but prompt_format needs an instruction.")
        has_input = bool(read_text(dict(row).get("input", ""), "input").strip())
        form = self.prompt_format if has_input or self.no_input_format is None else self.no_input_format
        text = _SLOT.sub(lambda slot: read_text(row.get(slot[1], ""), slot[1]), form)
        if self.use_chat_template:
            row.put_aside("input")
            row["instruction"] = text
            return
        row.put_aside("instruction", "input", "prompt", "completion", *_NEED_A_TEMPLATE)
        row["prompt"] = text
        if "output" in row:
            row["completion"] = row["output"]
            row.put_aside("output")


def parsed_cell(value: object) -> Any:
    """Parse a string that holds a list or an object. Return anything else unchanged."""
    if not isinstance(value, str):
        return value.tolist() if hasattr(value, "tolist") else list(value) if isinstance(value, tuple) else value
    if not (text := value.strip()).startswith(("[", "{")):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if _FLAT_LIST.fullmatch(text):
            return [ast.literal_eval(item) for item in _ITEM.findall(text)]
        if isinstance(parsed := ast.literal_eval(text), Mapping) or (parsed and isinstance(parsed[0], Mapping)):
            return parsed
    return value


def read_list(value: object, name: str) -> list[Any]:
    if not isinstance(items := parsed_cell(value), list):
        raise DataError(f"{name} must be a list, and is {value!r:.60}. In a table, write it as JSON.")
    return items
