"""Prompt lookup: guess a sequence's next tokens from its own text, and say how likely each guess is."""

import math
from collections import defaultdict
from typing import NamedTuple

from elm.infer.sampling.constraints import MaskWalk

Matches = dict[int, int]
"""For each position that may hold the next token, the number of tokens before it that equal the text's last ones."""

# A token starts matches only at its latest occurrences, so that the work of a step does not grow with the text.
_OCCURRENCES = 32
# A match of this length is a copy. After an edit, a match that starts soon after the break counts as longer.
_COPY_LENGTH, _EDIT_REACH, _EDIT_CREDIT = 5, 12, 2
# A logistic regression on SmolLM2-1.7B's answers to those tasks of benchmarks/tasks.py that are not reported.
_INTERCEPT, _PER_LOG_LENGTH, _PER_SHARE_OF_VOTES, _IF_FEW_ALLOWED = -4.7, 1.6, 3.2, 1.3
_LEARNING_RATE = 0.2
_LEAST_CHANCE = 0.05


class Guess(NamedTuple):
    token: int
    chance: float
    """The probability that it is accepted if the guesses before it are."""


class Lookup:
    """An incremental index of one sequence, which corrects its estimates by how its guesses turn out."""

    def __init__(self, prompt: list[int]) -> None:
        self._tokens: list[int] = []
        self._positions: defaultdict[int, list[int]] = defaultdict(list)
        self._matches: Matches = {}
        self._copy: int | None = None
        """The position that the latest copy has reached."""
        self._guesses: list[Guess] = []
        self._bias = 0.0
        self.since_copy = 0
        """The number of tokens since one last continued a copy."""
        self._index(prompt)
        self._prompt_length = len(prompt)

    def update(self, answer: list[int]) -> None:
        """Read the tokens that are new in the answer so far."""
        new = answer[len(self._tokens) - self._prompt_length :]
        for guess, token in zip(self._guesses, new, strict=False):
            if guess.chance < 1:
                self._bias += _LEARNING_RATE * ((guess.token == token) - guess.chance)
            if guess.token != token:
                break
        self._guesses = []
        for token in new:
            self._matches = self._after(self._matches, token)
            self._index([token])
            length, position = max(zip(self._matches.values(), self._matches, strict=True), default=(0, 0))
            self.since_copy += 1
            if length >= _COPY_LENGTH:
                self._copy, self.since_copy = position, 0

    def guess(self, most: int, walk: MaskWalk | None = None) -> list[Guess]:
        """Guess up to `most` tokens, while all of them together have some chance. `walk` follows their masks."""
        matches, length, together = self._matches, len(self._tokens), 1.0
        guesses: list[Guess] = []
        while len(guesses) < most and (guess := self._best(matches, walk)):
            together *= guess.chance
            if (guesses and together < _LEAST_CHANCE) or (walk and not walk.take(guess.token)):
                break
            guesses.append(guess)
            matches = self._after(matches, guess.token)
            self._tokens.append(guess.token)  # A match that reaches the end of the text is a loop, and goes on.
        del self._tokens[length:]
        self._guesses = guesses
        return guesses

    def _index(self, tokens: list[int]) -> None:
        for position, token in enumerate(tokens, len(self._tokens)):
            self._positions[token].append(position)
        self._tokens += tokens

    def _after(self, matches: Matches, token: int) -> Matches:
        tokens, found = self._tokens, {position + 1: 1 for position in self._positions[token][-_OCCURRENCES:]}
        if self._copy is not None:
            near = enumerate(tokens[self._copy : self._copy + _EDIT_REACH], self._copy + 1)
            found |= {position: 1 + _EDIT_CREDIT for position, other in near if other == token}
        for position, length in matches.items():
            if tokens[position] == token:
                found[position + 1] = max(length + 1, found.get(position + 1, 0))
        return found

    def _best(self, matches: Matches, walk: MaskWalk | None) -> Guess | None:
        """Let the matches vote for the next token. A long one has far more weight."""
        few = walk.few_allowed() if walk else []
        if len(few) == 1:
            return Guess(few[0], 1.0)
        votes = {token: len(self._positions[token]) / len(self._tokens) for token in few if self._positions[token]}
        lengths: dict[int, int] = {}
        for position, length in matches.items():
            token = self._tokens[position]
            if walk is None or walk.allows(token):
                votes[token] = votes.get(token, 0) + length**3
                lengths[token] = max(length, lengths.get(token, 0))
        if not votes:
            return None
        token = max(reversed(votes), key=votes.__getitem__)
        score = _INTERCEPT + self._bias + _PER_LOG_LENGTH * math.log1p(min(lengths.get(token, 0), 32))
        score += _PER_SHARE_OF_VOTES * votes[token] / sum(votes.values()) + _IF_FEW_ALLOWED * bool(few)
        return Guess(token, (1 + math.tanh(score / 2)) / 2)
