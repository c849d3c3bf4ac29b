"""What generation gives back."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

FinishReason = Literal["stop", "length", "abort", "error"]


class Logprob(NamedTuple):
    """From the model's own distribution, before temperature, penalties and masks."""

    token_id: int
    logprob: float
    top: dict[int, float]
    """The likeliest tokens at this place, best first."""


@dataclass(slots=True)
class Completion:
    """One of a request's `n` answers or, in a stream, its next piece. A stop token is in the ids and not the text."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprob] | None = None
    finish_reason: FinishReason | None = None


@dataclass(slots=True)
class Generation:
    prompt_token_ids: list[int]
    outputs: list[Completion]
    prompt_logprobs: list[Logprob | None] | None = None
    """The first token has none."""
    cached_tokens: int = 0
    """Prompt tokens that came from the prefix cache."""

    def get_text(self) -> str:
        """The first answer."""
        return self.outputs[0].text
