"""The conditions of `eval.require`, applied to a metric."""

import math
import operator
from typing import NamedTuple

from elm.config.schema.eval import Condition

# With fewer, a bootstrap interval is far too narrow: three wins out of three would be certain.
LEAST_SAMPLES = 20
_OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "==": operator.eq}


class Interval(NamedTuple):
    """The 95% confidence interval of a difference between two models on the same samples."""

    low: float
    high: float
    samples: int

    def __str__(self) -> str:
        return f"{self.low:+.4g} to {self.high:+.4g}"

    @property
    def includes_zero(self) -> bool:
        return self.low <= 0 <= self.high


class Verdict(NamedTuple):
    metric: str
    condition: str
    passed: bool
    sentence: str


def judge(metric: str, condition: Condition, value: float, baseline: float, interval: Interval | None) -> Verdict:
    """Apply one condition. A missing score is NaN, and never passes."""

    def verdict(passed: bool, facts: str, remark: str = "") -> Verdict:
        sentence = f'{metric} {facts}, which {"meets" if passed else "fails"} "{condition.text}". {remark}'
        return Verdict(metric, condition.text, passed, sentence.strip())

    holds = _OPERATORS[condition.operator]
    if not math.isfinite(value):
        return verdict(False, "has no score")
    if condition.factor is None:
        return verdict(holds(excess(value, condition.offset), 0), f"is {value:.6g}")
    if not math.isfinite(baseline):
        return verdict(False, "has no score for the baseline")
    facts = f"is {value:.6g} against the baseline's {baseline:.6g}"
    passed = holds(excess(value, baseline * condition.factor + condition.offset), 0)
    if interval is None:
        return verdict(passed and not condition.is_significant, facts, "The difference has no confidence interval.")
    remark = f"The 95% interval of the difference is {interval}{', and includes 0' * interval.includes_zero}."
    if condition.is_significant and interval.samples < LEAST_SAMPLES:
        return verdict(False, facts, f"Significance needs {LEAST_SAMPLES} samples, but there are {interval.samples}.")
    if condition.is_significant:
        passed = passed and all(holds(excess(end, condition.offset), 0) for end in (interval.low, interval.high))
    return verdict(passed, facts, remark)


def excess(value: float, bound: float) -> float:
    """Ignore rounding, so that 0.3 is at least 0.4 - 0.1, and the order of a sum decides nothing."""
    return 0.0 if math.isclose(value, bound, rel_tol=1e-12, abs_tol=1e-15) else value - bound
