"""`min_tokens` and a budget for reasoning. They reach the sampler as masks, over those of any grammar."""

from collections.abc import Callable, Set
from dataclasses import dataclass, replace
from typing import Any

import numpy as np


@dataclass(frozen=True)
class ReasoningBudget:
    tokens: int
    opener: bytes
    """Empty if the prompt has opened the reasoning."""
    closer: bytes
    closing_ids: list[int]
    """What is forced once the budget is spent."""
    bytes_of: Callable[[list[int]], bytes]


@dataclass
class LengthLimits:
    """One sequence's place in them, with the methods of a grammar's matcher."""

    grammar: Any
    vocab_size: int
    min_tokens: int
    stop_ids: Set[int]
    budget: ReasoningBudget | None
    """None once the reasoning is over, or can no longer begin."""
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
        return self.grammar.get_error()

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
        # The grammar decides where the two leave nothing.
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
