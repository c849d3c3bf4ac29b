"""The `data` section."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from elm.config.schema.base import InputPath, Section


class SourceConfig(Section):
    path: InputPath
    """A file, a glob or a hub data set."""
    weight: PositiveFloat | None = None
    """This source's share of the rows in a mixture. Without weights, sources are joined as they are."""
    name: str | None = None
    """The subset of a hub data set, or the sheet of a workbook."""
    split: str | None = None
    """The split of a hub data set."""
    revision: Annotated[str, Field(min_length=1)] | None = None
    """The branch, tag or commit of a hub data set. A run records the commit, and resumes with it."""
    columns: dict[str, str] = {}
    """As `data.columns`, for this source."""
    num_rows: PositiveInt | None = None
    """Take only the first rows."""
    use_chat_template: bool = True
    """False joins a prompt and a reply of plain text as they are. Conversations take the template all the same."""
    prompt_format: str | None = None
    """The prompt of a row of instructions, with `{instruction}` and `{input}` where those go."""
    no_input_format: str | None = None
    """The same, for rows with no input."""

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
    """A file, glob or hub data set, or a list of them with weights."""
    eval: Annotated[float, Field(gt=0, lt=1)] | Sources | None = None
    """The same, or the fraction of `train`'s rows to hold out, which are the same for every seed."""
    columns: dict[str, str] = {}
    """Which column holds each field, such as `{prompt: question, completion: answer}`."""
    train_on_inputs: bool | Literal["conversations"] = False
    """sft: train on prompts as well as replies. `conversations` does so only in rows of `messages`."""
    on_false_label: Literal["refuse", "skip", "train"] = "refuse"
    """sft: what to do with a row whose `label` is false, which marks a bad reply."""
    language: Annotated[str, Field(min_length=1)] | None = None
    """Speech: the language of rows that name none. By default the checkpoint's, or else it is detected in each row."""
