"""A request's sampling parameters, and the checkpoint's defaults for them."""

from collections.abc import Set
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from elm.errors import CheckpointError, RequestError
from elm.infer.sampling.constraints import RuleMatcher, TokenRules, name_unapplied
from elm.layers.spec import ModelSpec

MAX_TOP_LOGPROBS = 20
_DEFAULTED = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")

Penalty = Annotated[float, Field(ge=-2, le=2)]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class StructuredOutputs(BaseModel):
    """A constraint on the answer, under vLLM's names. Exactly one field must be set."""

    model_config = ConfigDict(extra="forbid", frozen=True, populate_by_name=True)

    json_schema: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: Literal[True] | None = None
    choice: tuple[str, ...] | None = Field(None, min_length=1)
    regex: str | None = None
    grammar: str | None = None
    """A grammar in GBNF or Lark."""

    @model_validator(mode="after")
    def _has_one_kind(self) -> Self:
        if sum(value is not None for _, value in self) != 1:
            raise ValueError("give one of json, json_object, choice, regex and grammar")
        return self


class RequestParams(BaseModel):
    """A field given as None keeps its default, and a bad value raises a `RequestError`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**{name: value for name, value in fields.items() if value is not None})
        except ValidationError as error:
            raise request_error(error) from None


class SamplingParams(RequestParams):
    """How to sample a request's answers, under the names of vLLM and OpenAI. A bad value raises `RequestError`.

    If `max_tokens`, `temperature`, `top_k`, `top_p`, `min_p` or `repetition_penalty` is None, it comes from the
    checkpoint's `generation_config.json`, and is otherwise off. A `temperature` of 0 decodes greedily. `n` is the
    number of answers, and `json_schema` or `structured_outputs` constrains them.

        params = elm.SamplingParams(max_tokens=32, temperature=0.7, top_p=0.9, stop=["END"], seed=0)
    """

    max_tokens: NonNegativeInt | None = None
    temperature: float | None = Field(None, ge=0, le=100)
    top_k: int | None = Field(None, ge=-1)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: dict[NonNegativeInt, Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: int | None = None
    n: int = Field(1, ge=1, le=128)
    stop: tuple[Annotated[str, Field(min_length=1, max_length=1024)], ...] = Field((), max_length=64)
    stop_token_ids: frozenset[NonNegativeInt] = frozenset()
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: TopCount | None = None
    """Give each output token's log-probability, and those of this many of the likeliest tokens."""
    prompt_logprobs: TopCount | None = None
    json_schema: dict[str, Any] | None = None
    structured_outputs: StructuredOutputs | None = None
    min_tokens: NonNegativeInt = 0
    """Stop tokens and stop strings do not end the answer before it has this many tokens."""
    truncate_prompt_tokens: PositiveInt | Literal[-1] | None = None
    """Keep only this many of the prompt's last tokens, or with -1 as many as fit."""
    thinking_token_budget: NonNegativeInt | None = None
    """The reasoning of a chat reply is closed after this many tokens."""

    def __init__(self, /, **fields: Any) -> None:
        super().__init__(**fields)
        if self.json_schema is not None and self.structured_outputs is not None:
            raise RequestError(
                "structured_outputs cannot go with a JSON schema or a forced call.", "structured_outputs"
            )

    @property
    def constraint(self) -> StructuredOutputs | None:
        return self.structured_outputs if self.json_schema is None else StructuredOutputs(json_schema=self.json_schema)

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return (stop,) if isinstance(stop, str) else stop


def request_error(error: ValidationError) -> RequestError:
    problem = error.errors(include_input=False)[0]
    if not problem["loc"]:
        return RequestError(f"{problem['msg']}.")
    place = ".".join(map(str, problem["loc"]))[:200]
    cause = "This parameter is not supported" if problem["type"] == "extra_forbidden" else problem["msg"]
    return RequestError(f"{place}: {cause}.", place.partition(".")[0])


@dataclass(frozen=True)
class Defaults:
    """The checkpoint's generation settings."""

    params: SamplingParams
    eos_ids: frozenset[int]
    rules: TokenRules = field(default_factory=TokenRules)

    @classmethod
    def read(cls, generation_config: Any, model_config: dict[str, Any], spec: ModelSpec) -> Self:
        if not isinstance(generation_config, dict):
            raise CheckpointError("generation_config.json must hold a JSON object.")
        rules = TokenRules()
        if spec.encoder is not None:
            # Older checkpoints keep these settings in config.json.
            generation_config = _of_encoder_decoder(generation_config or model_config, spec)
            rules = TokenRules.read(generation_config)
        else:
            # A decoder's max_length is mostly just its context length.
            name_unapplied(generation_config, {"max_length"})
        fields = {name: generation_config.get(name) for name in _DEFAULTED}
        if generation_config.get("do_sample") is False:
            fields["temperature"] = 0
        eos = generation_config.get("eos_token_id", model_config.get("eos_token_id"))
        try:
            ends = SamplingParams(stop_token_ids=[eos] if isinstance(eos, int) else eos).stop_token_ids
            return cls(SamplingParams(max_tokens=generation_config.get("max_new_tokens"), **fields), ends, rules)
        except RequestError as error:
            raise CheckpointError(f"generation_config.json cannot be used. {error}") from error

    def fill(self, params: SamplingParams, room: int) -> SamplingParams:
        """Fill in the parameters that are None. `room` is how many tokens fit after the prompt."""
        missing = {name: getattr(self.params, name) for name in _DEFAULTED if getattr(params, name) is None}
        if params.max_tokens is None:
            missing["max_tokens"] = min(self.params.max_tokens or room, room)
        return params.model_copy(update=missing)

    def matcher(self, params: SamplingParams, start_id: int, eos_ids: Set[int], vocab_size: int) -> RuleMatcher | None:
        """Return a matcher if an encoder-decoder's checkpoint has token rules. `params` must be filled in."""
        if self.rules == TokenRules():
            return None
        ends = frozenset() if params.ignore_eos else eos_ids
        return RuleMatcher(self.rules, vocab_size, [start_id], params.max_tokens or 0, ends)


def _of_encoder_decoder(settings: dict[str, Any], spec: ModelSpec) -> dict[str, Any]:
    """Return the settings as elm applies them, and log those that it does not apply."""
    applied = {*TokenRules.model_fields, *(("max_length", "forced_decoder_ids") if spec.audio else ())}
    # Alone, max_length is mostly transformers' old default of 20. With a forced end it is the length of a summary.
    if settings.get("forced_eos_token_id") is not None and isinstance(length := settings.get("max_length"), int):
        applied.add("max_length")
        settings = {"max_new_tokens": length - 1} | settings
    # As in transformers, it samples only if asked to. Greedy decoding is also the nearest to a beam search.
    settings = settings | {"do_sample": bool(settings.get("do_sample"))}
    name_unapplied(settings, applied)
    return settings
