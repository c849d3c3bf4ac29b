"""A source's own prompt format, and whether it uses the chat template."""

import re
from dataclasses import dataclass

from elm.config.schema.data import SourceConfig
from elm.data.chat.parts import is_blank, read_text
from elm.data.rows import SHAPES, TrackedRow, is_turns, listing, parse_turns
from elm.errors import DataError

_SLOT = re.compile(r"\{(instruction|input)\}")
_NEED_A_TEMPLATE = (*SHAPES["chat"], "system", "history", "tools")


@dataclass(frozen=True)
class PromptStyle:
    prompt_format: str | None = None
    no_input_format: str | None = None
    use_chat_template: bool = True

    @classmethod
    def of(cls, config: SourceConfig) -> "PromptStyle":
        return cls(config.prompt_format, config.no_input_format, config.use_chat_template)

    def skips_template(self, row: TrackedRow) -> bool:
        if self.use_chat_template:
            return False
        fields = dict(row)
        if any(is_turns(parse_turns(fields.get(name), name)) for name in ("prompt", "completion", "chosen")):
            return False
        # A format has no place for a system prompt, which is then named as unused.
        return bool(self.prompt_format) or all(is_blank(fields.get(name)) for name in _NEED_A_TEMPLATE)

    def write_prompt(self, row: TrackedRow) -> None:
        """In place. The row's own text is never searched for slots."""
        if self.prompt_format is None:
            return
        if "instruction" not in row:
            raise DataError(f"This row has {listing(row)}, and prompt_format needs an instruction.")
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
