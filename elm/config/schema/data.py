"""The `data` section."""

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from elm.config.schema.base import InputPath, Section


class SourceConfig(Section):
    path: InputPath
    """A file, a glob or a hub data set."""
    weight: PositiveFloat | None = None
    """This source's share of the rows in a mixture. Without weights, sources are joined as they are."""
    name: str | None = None
    """The subset of a hub data set."""
    split: str | None = None
    """The split of a hub data set."""
    columns: dict[str, str] = {}
    """As `data.columns`, for this source."""
    num_rows: PositiveInt | None = None
    """Take only the first rows."""


Sources = InputPath | SourceConfig | tuple[InputPath | SourceConfig, ...]


class DataConfig(Section):
    train: Sources | None = None
    """A file, glob or hub data set, or a list of them with weights."""
    eval: Annotated[float, Field(gt=0, lt=1)] | Sources | None = None
    """The same, or the fraction of `train` to hold out."""
    columns: dict[str, str] = {}
    """Which column holds each field, such as `{prompt: question, completion: answer}`."""
