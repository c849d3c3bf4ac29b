"""Score answers with several rewards, and add them up."""

import asyncio
import inspect
import json
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from elm.console import counted, warn
from elm.errors import TrainingError

Row = dict[str, Any]
"""A row's columns under lower-case names. Its `prompt` is text or a list of turns."""
MAX_FAILURES_IN_A_ROW = 64


class SampledAnswer(NamedTuple):
    token_ids: list[int]
    """Empty if the answer came from a file, and there is no tokenizer."""
    text: str
    truncated: bool = False
    num_tokens: int | None = None
    """The count that generation recorded, if `token_ids` are not those that it sampled."""


class Failure(NamedTuple):
    """A judgement that gave no score."""

    cause: str


class Reward(NamedTuple):
    name: str
    weight: float
    score: Callable[[list[Row], list[SampledAnswer]], Any]
    """It may be async. For each answer it gives a number, a `Failure`, or None if the reward does not apply."""
    can_fail: bool = False


class Scores(NamedTuple):
    table: np.ndarray
    """A row of `totals`, and then one of each reward's unweighted values, with NaN for none."""
    failures: dict[int, str]
    """The cause of each failed judgement, by the answer's index."""

    @property
    def totals(self) -> np.ndarray:
        """Each answer's weighted sum. It is NaN if a judgement failed, or if every reward gave None."""
        return self.table[0]


class Rewards:
    def __init__(self, parts: Sequence[Reward]) -> None:
        self.parts = list(parts)
        self._has_scored, self._failed_in_a_row = False, 0

    def score(self, rows: list[Row], answers: list[SampledAnswer], *, partial: bool = False) -> Scores:
        """Score each answer against its row, and warn of failed judgements.

        It raises if every judgement so far has failed, or the last `MAX_FAILURES_IN_A_ROW` have. With `partial`, the
        caller scores a file piece by piece, so the warning and the first of those errors are left to it.
        """
        given = [reward.score(rows, answers) for reward in self.parts]
        if any(map(inspect.isawaitable, given)):
            given = self._await(given)
        table = np.stack([_checked(*pair, len(answers)) for pair in zip(self.parts, given, strict=True)])
        failures = {at: one.cause for scores in given for at, one in enumerate(scores) if isinstance(one, Failure)}
        weighted = table * np.array([[reward.weight] for reward in self.parts])
        totals = np.where(np.isnan(table).all(0), np.nan, np.nansum(weighted, 0))
        totals[list(failures)] = np.nan
        if len(failures) < len(answers):
            self._has_scored, self._failed_in_a_row = True, 0
        elif failures:
            self._failed_in_a_row += len(failures)
            if self._failed_in_a_row >= MAX_FAILURES_IN_A_ROW or not (partial or self._has_scored):
                raise all_failed(self._failed_in_a_row, failures[0])
        if failures and not partial:
            warn_of_failures(len(failures), len(answers), failures[min(failures)])
        return Scores(np.vstack([totals, table]), failures)

    def named(self, table: np.ndarray) -> dict[str, np.ndarray]:
        """Return the rows of `Scores.table` by the names of their metrics. A single reward is only the total."""
        parts = {f"reward_{at}_{reward.name}": table[at] for at, reward in enumerate(self.parts, 1)}
        return {"reward": table[0]} | (parts if len(parts) > 1 else {})

    @cached_property
    def _runner(self) -> asyncio.Runner:
        """All calls share one event loop, since a function may keep a client or a semaphore that is bound to it."""
        runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        weakref.finalize(self, runner.get_loop().close)
        return runner

    def _await(self, given: list[Any]) -> list[Any]:
        async def gather() -> list[Any]:
            tasks = [asyncio.ensure_future(one if inspect.isawaitable(one) else asyncio.sleep(0, one)) for one in given]
            try:
                return await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)

        if not _is_loop_running():
            return self._runner.run(gather())
        with ThreadPoolExecutor(1) as thread:  # A thread runs only one loop, and a notebook's already has one.
            return thread.submit(self._runner.run, gather()).result()


def means(columns: Mapping[str, np.ndarray]) -> dict[str, float]:
    return {name: math.nan if np.isnan(x).all() else float(np.nanmean(x)) for name, x in columns.items()}


def as_text(value: Any) -> str:
    """Return a column's value as text. A single turn is its content."""
    if isinstance(value, list) and value and all(isinstance(turn, dict) and "role" in turn for turn in value):
        if len(value) == 1:
            return as_text(value[0].get("content", ""))
        return "\n\n".join(f"{turn['role']}: {as_text(turn.get('content', ''))}" for turn in value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def all_failed(count: int, cause: str) -> TrainingError:
    return TrainingError(f"The judge gave no score for {counted(count, 'answer')} in a row. {cause}")


def warn_of_failures(count: int, total: int, cause: str) -> None:
    warn(f"The judge gave no score for {count:,} of {counted(total, 'answer')}, which are left out. {cause}")


def _is_loop_running() -> bool:
    try:
        return asyncio.get_running_loop().is_running()
    except RuntimeError:
        return False


def _checked(reward: Reward, given: Any, count: int) -> np.ndarray:
    try:
        values = [None if value is None or isinstance(value, Failure) else float(value) for value in given]
    except (TypeError, ValueError):
        values = []
    if len(values) != count or not all(value is None or math.isfinite(value) for value in values):
        raise TrainingError(
            f"The reward {reward.name} must give {count} finite numbers or None, but gave {given!r:.200}."
        )
    return np.array(values, np.float64)
