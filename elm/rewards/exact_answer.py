"""Compare the final answer of a reply with the expected one."""

import re
import threading
from decimal import Decimal
from functools import lru_cache
from typing import Any

_BOXED = re.compile(r"\\boxed\s*\{")
_TEXT = re.compile(r"\\(?:text|textbf|mathrm|mbox)\{([^{}]*)\}")
_WORD = re.compile(r"(?<![\\\w])(?:[^\W\d]{3,}|[^\W\d]{2}\s+\w)")
_MATH_SIGN = re.compile(r"[\d\\+*^=]")
# Dates and versions, which are no subtractions or quotients.
_CODE = re.compile(r"\d+([-/:.])\d+\1\d+")
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?")
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*)</answer>", re.DOTALL)
# LaTeX between its delimiters, or else a number with all that is joined to it. A dollar sign may also be a currency.
_EXPRESSION = re.compile(
    r"\$\$?(?=\S)(?P<dollars>[^$\n]{1,500}?)(?<=\S)\$(?!\d)|\\[(\[](?P<brackets>.{1,500}?)\\[)\]]"
    r"|(?:(?<![\w)])-)?(?:\\[a-z]+\{|\.?\d)(?:[\w\\{}^%]|[.,](?=\d)|[-+*/](?=[\d\\])| [-+*/] (?=[\d\\]))*",
    re.DOTALL | re.ASCII,
)
# An operation on two numbers, other than a power of ten or a fraction.
_OPERATION = re.compile(r"[\d)]\s*(?:[-+*\u00d7\u00f7\u2212]|\\times|\\cdot|\\div)\s*(?!10\s*\^)[\d(]")
_TIMEOUT_SECONDS = 5


def is_exact_answer(text: str, expected: str) -> bool:
    """Return whether a reply's final answer is the expected one, by math-verify for mathematics or else as text."""
    given, wanted = _final_answer(_after_reasoning(text)), _final_answer(_after_reasoning(expected))
    if _as_text(given) == _as_text(wanted):
        return True
    if not _is_math(wanted):
        return False
    from math_verify import verify

    # A column often gives a percentage as a bare number.
    readings = [_parse(reading) for reading in dict.fromkeys([given, re.sub(r"\\?%", "", given)])]
    # Where a number is wanted, "3 + 4" only repeats the question. A parse ends with the text that was read.
    if _NUMBER.fullmatch(wanted) and readings[0] and _OPERATION.search(str(readings[0][-1]).rpartition("=")[2]):
        return False
    return any(verify(_parse(wanted), reading, timeout_seconds=_timeout()) for reading in readings)


def has_last_number(text: str, expected: str) -> bool:
    """Compare only the last number, as runs without `Conventions.strict_rewards` do."""
    given, wanted = _final_answer(text), _final_answer(expected)
    if not _NUMBER.fullmatch(wanted):
        return given.casefold() == wanted.casefold()
    numbers = [Decimal(number.replace(",", "")) for number in (*_NUMBER.findall(given)[-1:], wanted)]
    return len(numbers) == 2 and numbers[0] == numbers[1]


def _after_reasoning(text: str) -> str:
    text = text.rpartition("</think>")[2]
    text = (_TAGGED.findall(text) or [text])[-1]
    _, marker, rest = text.rpartition("####")
    line = rest.strip().partition("\n")[0]
    # A small model goes on after its answer, while a heading has words.
    return line if marker and _is_math(line) and not _BOXED.search(rest) else text


def _final_answer(text: str) -> str:
    answer = text.rpartition("####")[2]
    boxes = (_within_braces(answer[box.end() :]) for box in reversed(list(_BOXED.finditer(answer))))
    return next((box for box in boxes if box is not None), answer).strip().removesuffix(".")


def _within_braces(text: str) -> str | None:
    """Return the text up to the brace that closes one which was opened before it."""
    depth = 1
    for brace in re.finditer(r"(?<!\\)[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return text[: brace.start()]
    return None


def _as_text(answer: str) -> str:
    return _TEXT.sub(r"\1", answer).strip().casefold()


def _is_math(answer: str) -> bool:
    """Tell mathematics from words, which LaTeX reads as products of letters and so as equal to their anagrams."""
    bare = _TEXT.sub("", answer)
    return bool(_MATH_SIGN.search(bare)) and not _WORD.search(bare) and not _CODE.fullmatch(bare)


@lru_cache(maxsize=1024)
def _parse(answer: str) -> list[Any]:
    """Parse a whole formula, or else the last expression in a sentence."""
    from math_verify import parse

    is_formula = _is_math(answer) and not re.search(
        r"\n|\$.*\$|\d\s+\d|[A-Za-z]:|[>*]{2}|^\d+!$|[^\x00-\x7f\u03c0\u221a\u2212]", answer
    )
    # math-verify's own search misses a number that follows markup or Chinese, and then takes an earlier one.
    if not is_formula and (found := list(_EXPRESSION.finditer(answer))):
        answer = found[-1]["dollars"] or found[-1]["brackets"] or found[-1][0]
    elif not is_formula:
        return []
    return parse(f"\\boxed{{{answer}}}", parsing_timeout=_timeout())


def _timeout() -> int | None:
    """math-verify times out by an alarm signal, which only the main thread can receive."""
    return _TIMEOUT_SECONDS if threading.current_thread() is threading.main_thread() else None
