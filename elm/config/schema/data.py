"""The `data` section."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from elm.config.schema.base import InputPath, Section


class SourceConfig(Section):
    path: InputPath
    """A file, a glob or a hub dataset."""
    weight: PositiveFloat | None = None
    """This source's share of the rows in a mixture. Without weights, sources are concatenated."""
    name: str | None = None
    """The subset of a hub dataset, or the sheet of a workbook."""
    split: str | None = None
    """The split of a hub dataset."""
    revision: Annotated[str, Field(min_length=1)] | None = None
    """The branch, tag or commit of a hub dataset. A run records the commit, and resumes with it."""
    columns: dict[str, str] = {}
    """Replaces `data.columns` for this source."""
    num_rows: PositiveInt | None = None
    """Use only this many rows from the start."""
    use_chat_template: bool = True
    """If false, a plain-text prompt and reply are joined without the chat template. Conversations still use it."""
    prompt_format: str | None = None
    """The prompt for instruction rows, with `{instruction}` and `{input}` as placeholders."""
    no_input_format: str | None = None
    """Replaces `prompt_format` for rows that have no input."""

    @model_validator(mode="after")
    def _formats_hold_the_instruction(self) -> Self:
        if self.no_input_format is not None and self.prompt_format is None:
            raise ValueError("no_input_format needs a prompt_format beside it.")
        for name in ("prompt_format", "no_input_format"):
            if (form := getattr(self, name)) is not None and "{instruction}" not in form:
                raise ValueError(f"{name} must hold {{instruction}}.")
        return self


Sources = InputPath | SourceConfig | tuple[InputPath | SourceConfig, ...]


class DataConfig(Section):
    train: Sources | None = None
    """The training data: a file, a glob or a hub dataset, or a list of them with optional weights."""
    eval: Annotated[float, Field(gt=0, lt=1)] | Sources | None = None
    """The evaluation data, given like `train`, or the fraction of its rows to hold out, the same for any seed."""
    columns: dict[str, str] = {}
    """Maps each field to the column that holds it, such as `{prompt: question, completion: answer}`."""
    train_on_inputs: bool | Literal["conversations"] = False
    """For sft, train on prompts as well as replies. `conversations` does so only in rows with `messages`."""
    on_false_label: Literal["refuse", "skip", "train"] = "refuse"
    """For sft, what to do with a row whose `label` is false, which marks a bad reply."""
    language: Annotated[str, Field(min_length=1)] | None = None
    """For speech models, the language of rows that give none. By default the checkpoint's, or else detected per row."""
