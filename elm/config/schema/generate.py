"""The `generate` and `filter` sections of a pipeline's stages."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from elm.config.schema.base import InputPath, Section, word
from elm.config.schema.rewards import RewardConfig
from elm.config.schema.sampling import SamplingConfig


class GenerateConfig(SamplingConfig):
    input: InputPath
    """A file of prompts. It is read as training data is, with `data.columns`."""
    seed: int = 0
    """Each row's seed follows from this and from the row's index."""
    json_schema: dict[str, Any] | InputPath | None = None  # type: ignore[assignment]
    """A JSON schema that each answer follows, or a JSON file that holds one."""
    system: str | None = None
    """A system message for the rows that have none."""
    raw: bool = False
    """Continue plain-text prompts as they are, without the chat template."""
    limit: PositiveInt | None = None
    """Answer only this many rows from the start."""
    language: str | None = None
    """For speech models, the language of rows that give none. By default it is detected."""
    translate: bool = False
    """For speech models, translate into English."""
    timestamps: bool = False
    """For speech models, add each transcript's `segments`."""

    @model_validator(mode="after")
    def _has_one_constraint(self) -> Self:
        if self.json_schema is not None and self.structured_outputs is not None:
            raise ValueError("json_schema and structured_outputs are both set. Keep one.")
        return self


class FilterConfig(Section):
    input: InputPath
    """A file of prompts with their answers, such as the result of a `generate` stage."""
    rewards: tuple[RewardConfig, ...] = Field(min_length=1)
    """An answer's reward is the weighted sum of these."""
    min_reward: float | None = None
    """Keep only answers with at least this reward. In a pair, it applies to the chosen answer."""
    keep: Annotated[Literal["all", "best", "pairs"], word()] = "all"
    """Keep `all` answers, each prompt's `best`, or `pairs` of each prompt's best and worst as DPO rows."""
    keep_truncated: bool = False
    """Score and keep answers that `max_tokens` cut off too."""
    columns: dict[str, str] = {}
    """Replaces `data.columns` for the input."""
