"""A request's sampling parameters, and the checkpoint's defaults for them."""

from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from elm.config.schema.sampling import SamplingConfig, StructuredOutputs
from elm.errors import CheckpointError, RequestError
from elm.infer.sampling.constraints import RuleMatcher, TokenRules, name_unapplied
from elm.layers.spec import ModelSpec

_DEFAULTED = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class RequestParams(BaseModel):
    """A field given as None keeps its default, and a bad value raises a `RequestError`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**{name: value for name, value in fields.items() if value is not None})
        except ValidationError as error:
            raise request_error(error) from None


class SamplingParams(RequestParams, SamplingConfig):
    """How to sample a request's answers, under the names of vLLM and OpenAI. A bad value raises `RequestError`.

    If `max_tokens`, `temperature`, `top_k`, `top_p`, `min_p` or `repetition_penalty` is None, it comes from the
    checkpoint's `generation_config.json`, and is otherwise off. A `temperature` of 0 decodes greedily. `n` is the
    number of answers, and `json_schema` or `structured_outputs` constrains them.

        params = elm.SamplingParams(max_tokens=32, temperature=0.7, top_p=0.9, stop=["END"], seed=0)
    """

    model_config = ConfigDict(defer_build=False)

    def __init__(self, /, **fields: Any) -> None:
        super().__init__(**fields)
        if self.json_schema is not None and self.structured_outputs is not None:
            raise RequestError(
                "structured_outputs cannot go with a JSON schema or a forced call.", "structured_outputs"
            )

    @property
    def constraint(self) -> StructuredOutputs | None:
        return self.structured_outputs if self.json_schema is None else StructuredOutputs(json_schema=self.json_schema)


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
