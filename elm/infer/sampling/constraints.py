"""Restrict the next token by `generation_config.json`'s rules and a request's length limits, through masks."""

from collections.abc import Callable, Collection, Mapping, Set
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np
from pydantic import BaseModel, NonNegativeInt, ValidationError

from elm.console import notice_once
from elm.errors import CheckpointError

# Settings of transformers' `generate`, each with the value at which it does nothing.
_SETTINGS: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences", "length_penalty", "typical_p"), 1),
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("early_stopping", "diversity_penalty", "penalty_alpha", "epsilon_cutoff", "eta_cutoff", "top_h")),
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "sequence_bias", "stop_strings", "forced_decoder_ids")),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "exponential_decay_length_penalty", "max_length", "max_time")),
    **dict.fromkeys(("no_speech_threshold", "logprob_threshold", "compression_ratio_threshold")),
    **dict.fromkeys(("condition_on_prev_tokens", "watermarking_config", "dola_layers", "token_healing")),
}
_FEW_TOKENS = 32


def name_unapplied(settings: Mapping[str, Any], applied: Collection[str]) -> None:
    """Log the checkpoint's generation settings that transformers would apply but elm does not."""
    changed = [key for key, idle in _SETTINGS.items() if settings.get(key) and settings[key] != idle]
    changed += [key for key in TokenRules.model_fields if settings.get(key)]
    if names := ", ".join(key for key in changed if key not in applied):
        greedy = ", and decodes greedily by default" if settings.get("do_sample") is False else ""
        beams = f" It has no beam search{greedy}." if "num_beams" in changed else ""
        notice_once(f"The checkpoint's settings for generation have {names}, which elm does not apply.{beams}")


class TokenRules(BaseModel, frozen=True):
    """The rules of `generation_config.json` that force or ban tokens, under transformers' names."""

    suppress_tokens: tuple[NonNegativeInt, ...] = ()
    begin_suppress_tokens: tuple[NonNegativeInt, ...] = ()
    forced_bos_token_id: NonNegativeInt | None = None
    forced_eos_token_id: NonNegativeInt | tuple[NonNegativeInt, ...] | None = None
    min_length: NonNegativeInt = 0
    """This length includes the decoder's prompt."""
    min_new_tokens: NonNegativeInt = 0
    no_repeat_ngram_size: NonNegativeInt = 0
    max_initial_timestamp_index: NonNegativeInt | None = None

    @classmethod
    def read(cls, settings: Mapping[str, Any]) -> Self:
        try:
            return cls(**{key: settings[key] for key in cls.model_fields if settings.get(key) is not None})
        except ValidationError as error:
            problem = error.errors()[0]
            raise CheckpointError(
                f"generation_config.json cannot be used. {problem['loc'][0]}: {problem['msg']}."
            ) from None


class TokenMatcher(Protocol):
    """Follows one sequence, and says which tokens may come next. These are the methods of llguidance's matcher."""

    def compute_bitmask(self) -> bytes: ...
    def consume_token(self, token: int, /) -> bool: ...
    def is_stopped(self) -> bool: ...
    def get_error(self) -> str: ...
    def deep_copy(self) -> "TokenMatcher": ...


class MaskWalk:
    """The masks along a draft. It advances a copy of the matcher, so a rejected token needs no rollback."""

    def __init__(self, matcher: TokenMatcher) -> None:
        self.masks = [matcher.compute_bitmask()]
        self._matcher = matcher.deep_copy()

    def allows(self, token: int) -> bool:
        return bool(self.masks[-1][token >> 3] >> (token & 7) & 1)

    def few_allowed(self) -> list[int]:
        """Return the tokens that may come next if there are only a few. A single one is forced."""
        words = np.frombuffer(self.masks[-1], np.uint32)
        if np.count_nonzero(words) > _FEW_TOKENS:
            return []
        (used,) = words.nonzero()
        rows, bits = (words[used, None] >> np.arange(32, dtype=np.uint32) & 1).nonzero()
        return (32 * used[rows] + bits).tolist() if len(bits) <= _FEW_TOKENS else []

    def take(self, token: int) -> bool:
        """Add the mask after `token`. Return False if the token is not allowed or ends the answer."""
        if not (self.allows(token) and self._matcher.consume_token(token)) or self._matcher.is_stopped():
            return False
        self.masks.append(self._matcher.compute_bitmask())
        return not self._matcher.get_error()


@dataclass
class RuleMatcher:
    """The `TokenMatcher` that applies `TokenRules` to one sequence."""

    rules: TokenRules
    vocab_size: int
    prompt: list[int]
    max_tokens: int
    eos_ids: Set[int]
    """This is empty if the request sets `ignore_eos`."""
    only: Collection[int] = ()
    """If any are given, no other token is allowed."""
    first_timestamp: int = 0
    """The first timestamp token, if the answer has timestamps. All later ids are timestamps too."""
    answer: tuple[int, ...] = ()

    def deep_copy(self) -> "RuleMatcher":
        return replace(self)

    def consume_token(self, token: int) -> bool:
        self.answer += (token,)
        return True

    def is_stopped(self) -> bool:
        return False

    def get_error(self) -> str:
        return ""

    def compute_bitmask(self) -> bytes:
        allowed = np.zeros(-(-self.vocab_size // 32) * 32, bool)
        if forced := self._forced():
            allowed[forced] = True
        else:
            allowed[: self.vocab_size] = True
            allowed[[token for token in self._banned() if token < self.vocab_size]] = False
            if self.first_timestamp:
                self._pair_timestamps(allowed)
        return np.packbits(allowed, bitorder="little").tobytes()

    def _forced(self) -> list[int]:
        first, last = self.rules.forced_bos_token_id, self.rules.forced_eos_token_id
        if self.only:
            return list(self.only)
        if last is not None and self.eos_ids and len(self.answer) == self.max_tokens - 1:
            return np.ravel(last).tolist()
        return [first] if first is not None and len(self.prompt) + len(self.answer) == 1 else []

    def _banned(self) -> list[int]:
        rules, tokens = self.rules, [*self.prompt, *self.answer]
        banned = list(rules.suppress_tokens)
        # A forced first token does not count as the beginning.
        if len(self.answer) == (rules.forced_bos_token_id is not None and len(self.prompt) == 1):
            banned += rules.begin_suppress_tokens
        if len(self.answer) < (rules.min_new_tokens or rules.min_length - len(self.prompt)):
            banned += self.eos_ids
        if 0 < (size := rules.no_repeat_ngram_size) <= len(tokens):
            ngrams = np.lib.stride_tricks.sliding_window_view(tokens, size)
            banned += ngrams[(ngrams[:, :-1] == ngrams[-1, 1:]).all(1), -1].tolist()
        return banned

    def _pair_timestamps(self, allowed: np.ndarray) -> None:
        """Text stands between a timestamp and a later one, and the next text begins no earlier."""
        first, answer = self.first_timestamp, self.answer
        allowed[first - 1] = False  # It would turn timestamps off.
        if not answer:
            allowed[:first] = False
            if (latest := self.rules.max_initial_timestamp_index) is not None:
                allowed[first + latest + 1 :] = False
            return
        last = max(answer)
        if answer[-1] < first:
            allowed[first : last + 1] = False
        elif len(answer) == 1 or answer[-2] >= first:
            allowed[first:] = False
        else:
            allowed[: min(self.eos_ids)] = False
            allowed[first:last] = False


@dataclass(frozen=True)
class ReasoningBudget:
    tokens: int
    opener: bytes
    """The text that opens the reasoning, or empty if the prompt has opened it."""
    closer: bytes
    closing_ids: list[int]
    """The tokens that are forced once the budget is spent."""
    bytes_of: Callable[[list[int]], bytes]


@dataclass
class LengthLimits:
    """The `TokenMatcher` that applies `min_tokens` and a reasoning budget, on top of any `grammar`."""

    grammar: TokenMatcher | None
    vocab_size: int
    min_tokens: int
    stop_ids: Set[int]
    budget: ReasoningBudget | None
    """This is None once the reasoning is over, or can no longer begin."""
    _count: int = 0
    _forced: int = 0
    _text: bytes = b""

    @property
    def is_spent(self) -> bool:
        return self.budget is None and self._count >= self.min_tokens

    def deep_copy(self) -> "LengthLimits":
        return replace(self, grammar=self.grammar and self.grammar.deep_copy())

    def is_stopped(self) -> bool:
        return self.grammar is not None and self.grammar.is_stopped()

    def get_error(self) -> str:
        return "" if self.grammar is None else self.grammar.get_error()

    def consume_token(self, token: int) -> bool:
        if self.budget is not None:
            self._follow_reasoning(self.budget, token)
        self._count += 1
        return self.grammar is None or self.grammar.consume_token(token)

    def compute_bitmask(self) -> bytes:
        words = -(-self.vocab_size // 32)
        if self.grammar is None:
            allowed = np.ones(32 * words, np.uint8)
        else:
            allowed = np.unpackbits(np.frombuffer(self.grammar.compute_bitmask(), np.uint8), bitorder="little")
        limited = allowed.copy()
        if self.budget is not None and self._is_closing(self.budget):
            limited &= np.arange(len(limited)) == self.budget.closing_ids[self._forced]
        elif self._count < self.min_tokens:
            limited[[token for token in self.stop_ids if token < len(limited)]] = 0
        # If the limits and the grammar together allow no token, the grammar wins.
        return np.packbits(limited if limited.any() else allowed, bitorder="little").tobytes()

    def _is_closing(self, budget: ReasoningBudget) -> bool:
        return not budget.opener and self._count >= budget.tokens

    def _follow_reasoning(self, budget: ReasoningBudget, token: int) -> None:
        if self._is_closing(budget):
            self._forced += 1
            self.budget = budget if self._forced < len(budget.closing_ids) else None
            return
        text = self._text + budget.bytes_of([token])
        if budget.opener:
            self._text = text.lstrip()
            if self._text.startswith(budget.opener):
                self.budget = replace(budget, opener=b"")
            elif not budget.opener.startswith(self._text):
                self.budget = None
        else:
            self._text = text[-len(budget.closer) :]
            self.budget = None if budget.closer in text else budget
