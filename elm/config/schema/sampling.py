"""The sampling fields, which `SamplingParams` and the `generate` section share."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, NonNegativeInt, PlainSerializer, PositiveInt, field_validator, model_validator

from elm.config.schema.base import Section

MAX_TOP_LOGPROBS = 20

Penalty = Annotated[float, Field(ge=-2, le=2)]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class StructuredOutputs(Section):
    """A constraint on the answer, under vLLM's names. Exactly one field must be set."""

    model_config = ConfigDict(populate_by_name=True)

    json_schema: dict[str, Any] | str | None = Field(None, alias="json")
    """A JSON schema."""
    json_object: Literal[True] | None = None
    """Any JSON object."""
    choice: tuple[str, ...] | None = Field(None, min_length=1)
    """One of these texts."""
    regex: str | None = None
    """A regular expression that matches the whole answer."""
    grammar: str | None = None
    """A grammar in GBNF or Lark."""

    @model_validator(mode="after")
    def _has_one_kind(self) -> Self:
        if sum(value is not None for _, value in self) != 1:
            raise ValueError("give one of json, json_object, choice, regex and grammar")
        return self


class SamplingConfig(Section):
    max_tokens: NonNegativeInt | None = None
    """The most tokens in an answer. This and the next five default to the checkpoint's `generation_config.json`."""
    temperature: float | None = Field(None, ge=0, le=100)
    """The sampling temperature. 0 decodes greedily."""
    top_k: int | None = Field(None, ge=-1)
    """Sample from this many of the likeliest tokens. 0 and -1 mean all."""
    top_p: float | None = Field(None, ge=0, le=1)
    """Sample from the likeliest tokens whose probabilities add up to this."""
    min_p: float | None = Field(None, ge=0, le=1)
    """Leave out tokens whose probability is below this fraction of the likeliest token's."""
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    """Above 1, it discourages the tokens of the prompt and of the answer so far."""
    presence_penalty: Penalty = 0
    """Subtracted from the logit of each token that is already in the answer."""
    frequency_penalty: Penalty = 0
    """Subtracted from a token's logit for each time that it is in the answer."""
    logit_bias: dict[NonNegativeInt, Annotated[float, Field(ge=-100, le=100)]] = {}
    """A value to add to the logit of each of these token ids."""
    seed: int | None = None
    """Makes sampling repeatable."""
    n: int = Field(1, ge=1, le=128)
    """The number of answers to each prompt."""
    stop: tuple[Annotated[str, Field(min_length=1, max_length=1024)], ...] = Field((), max_length=64)
    """Strings that end an answer."""
    stop_token_ids: Annotated[frozenset[NonNegativeInt], PlainSerializer(lambda ids: sorted(ids))] = frozenset()
    """Token ids that end an answer, in addition to the model's own."""
    ignore_eos: bool = False
    """Continue past the model's own end tokens."""
    skip_special_tokens: bool = True
    """Leave special tokens out of the text."""
    logprobs: TopCount | None = None
    """Give each output token's log-probability, and those of this many of the likeliest tokens."""
    prompt_logprobs: TopCount | None = None
    """The same as `logprobs`, for the prompt's tokens."""
    json_schema: dict[str, Any] | None = None
    """A JSON schema that each answer follows."""
    structured_outputs: StructuredOutputs | None = None
    """Another constraint that each answer follows."""
    min_tokens: NonNegativeInt = 0
    """Stop tokens and stop strings do not end the answer before it has this many tokens."""
    truncate_prompt_tokens: PositiveInt | Literal[-1] | None = None
    """Keep only this many of the prompt's last tokens, or with -1 as many as fit."""
    thinking_token_budget: NonNegativeInt | None = None
    """The reasoning of a chat reply is closed after this many tokens."""

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return (stop,) if isinstance(stop, str) else stop
