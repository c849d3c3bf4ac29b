"""A reward, as `trainer.rewards`, `eval.rewards` and `filter.rewards` list them."""

import re
from typing import Annotated, Any, Self

from pydantic import Field, PositiveFloat, PositiveInt, SecretStr, field_validator, model_validator

from elm.config.interpolation import EnvironmentSecret
from elm.config.schema.base import PathRole, Regex, Section
from elm.config.schema.model import AuxiliaryModelConfig

PLACEHOLDER = re.compile(r"\{(\{\w+\})\}|\{([^\W\d]\w*)\}")
"""Matches `{{text}}`, which stands for `{text}`, or else `{name}`."""
_KINDS = ("exact_answer", "regex", "length", "function", "judge")
_API_KEYS = ("name", "api_key", "extra_body", "concurrency", "timeout_seconds", "retries")


class JudgeConfig(Section):
    prompt: Annotated[str, Field(min_length=1)] = "Rate this answer from 0 to 10. Reply with only the number."
    """What the judge is asked. It may hold `{prompt}`, `{completion}` and any `{column}`.

    Without `{completion}`, the prompt and the answer are appended.
    """
    model: AuxiliaryModelConfig | None = None
    """A local model that judges. Unless its short reply gives a score, it is constrained to write one."""
    base_url: str | None = None
    """The URL of an OpenAI-compatible chat API that judges, such as `http://localhost:8000/v1`."""
    name: Annotated[str, Field(min_length=1)] | None = None
    """The API's name for the model."""
    api_key: SecretStr | None = None
    """The API's key, written as `${oc.env:NAME}`. By default no key is sent."""
    extra_body: dict[str, Any] = {}
    """More fields for each request, such as `{max_tokens: 256}`. `temperature` is 0 unless it is set here."""
    concurrency: int = Field(8, ge=1, le=1024)
    """The most requests to the API at once."""
    timeout_seconds: PositiveFloat = 120
    """The time limit of one request."""
    retries: int = Field(3, ge=0, le=20)
    """How often a request is repeated after a timeout, a connection error, or the status 408, 429 or 5xx."""

    @property
    def placeholders(self) -> set[str]:
        return {name.lower() for _, name in PLACEHOLDER.findall(self.prompt) if name}

    @field_validator("base_url")
    @classmethod
    def _is_plain_url(cls, url: str | None) -> str | None:
        if url is not None and not re.fullmatch(r"https?://([\w.-]+|\[[\da-fA-F:.]+\])(:\d{1,5})?(/[^\s?#]*)?", url):
            raise ValueError("must be a URL such as http://localhost:8000/v1, with no password or query.")
        return url

    @field_validator("api_key")
    @classmethod
    def _is_from_environment(cls, key: SecretStr | None) -> SecretStr | None:
        # A saved config would name ELM_API_KEY for a literal key, and so send the server's own key to the judge.
        if key is not None and not isinstance(key, EnvironmentSecret):
            raise ValueError("must name an environment variable, as in ${oc.env:JUDGE_API_KEY}.")
        return key

    @model_validator(mode="after")
    def _is_local_or_remote(self) -> Self:
        if (self.model is None) == (self.base_url is None):
            raise ValueError("needs either a local model, or the base_url and name of a chat API.")
        if self.base_url is not None and self.name is None:
            raise ValueError("name is required with base_url. It is the API's name for the model.")
        for key in _API_KEYS:
            if self.model is not None and getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"{key} applies only to a judge with a base_url. Remove it.")
        return self


class RewardConfig(Section):
    exact_answer: Annotated[str, Field(min_length=1)] | None = None
    """The column with the right answer. A final answer that equals it, as text or as mathematics, earns 1."""
    regex: Regex | None = None
    """An answer that contains a match of this pattern earns 1, and any other 0."""
    length: PositiveInt | None = None
    """The target length in tokens. The reward is minus the answer's relative distance from it."""
    function: Annotated[str, PathRole.FUNCTION] | None = None
    """`file.py:name` or `module:name`, called as TRL calls reward functions. It may be async."""
    judge: JudgeConfig | None = None
    """A model that is asked for a score. An answer that it fails to judge has no reward at all."""
    weight: float = 1.0
    """This reward's weight in the sum."""

    @property
    def kinds(self) -> list[str]:
        return [kind for kind in _KINDS if getattr(self, kind) is not None]

    @property
    def columns(self) -> list[str]:
        """The columns that every row must have, in lower case. A function's are in its signature."""
        if self.judge is None:
            return [self.exact_answer.lower()] if self.exact_answer else []
        return sorted(self.judge.placeholders - {"prompt", "completion"})

    @model_validator(mode="after")
    def _is_one_reward(self) -> Self:
        if len(self.kinds) != 1:
            raise ValueError("needs exactly one of exact_answer, regex, length, function and judge.")
        if self.function is not None and not re.fullmatch(r"[^.:].*:\w+|.+\.py:\w+", self.function):
            raise ValueError("function must be written as file.py:name or module:name.")
        return self
