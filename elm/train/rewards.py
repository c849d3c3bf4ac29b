"""The rewards of GRPO: built-in checks such as the exact answer, the user's functions, and a reward model."""

import hashlib
import importlib
import importlib.util
import math
import re
import sys
import threading
from collections.abc import Callable, Sequence
from copy import deepcopy
from decimal import Decimal
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from elm.config import TrainerConfig
from elm.config.schema.trainer import RewardConfig
from elm.console import notice_once
from elm.data import Chat
from elm.data.batches import assemble, bucket
from elm.data.encoders import encode_text
from elm.data.tokens import Tokens
from elm.errors import ConfigError, TrainingError
from elm.models.transformer import Classifier
from elm.parallel.hosts import from_primary
from elm.train.auxiliary import DeviceBatch, Reward, SampledAnswer, inputs_of, map_rows

Rows = list[dict[str, Any]]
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
_TIMEOUT_SECONDS = 5


def total_rewards(
    rewards: Sequence[Reward], rows: Rows, answers: list[SampledAnswer]
) -> tuple[np.ndarray, dict[str, float]]:
    """Return each answer's weighted sum, and the means to log. The sum is NaN if every reward gave None."""
    scores = np.stack([_checked(reward, rows, answers) for reward in rewards])
    weighted = scores * np.array([[reward.weight] for reward in rewards])
    totals = np.where(np.isnan(scores).all(0), np.nan, np.nansum(weighted, 0))
    if np.isnan(totals).any():
        notice_once("Every reward gave None for some answers, so those have no advantage and count in no mean.")
    means = {f"reward_{index + 1}_{reward.name}": _mean(scores[index]) for index, reward in enumerate(rewards)}
    return totals, {"reward": _mean(totals)} | (means if len(rewards) > 1 else {})


def _checked(reward: Reward, rows: Rows, answers: list[SampledAnswer]) -> np.ndarray:
    given = reward.score(rows, answers)
    try:
        values = [None if value is None else float(value) for value in given]
    except (TypeError, ValueError):
        values = []
    if len(values) != len(answers) or not all(value is None or math.isfinite(value) for value in values):
        raise TrainingError(
            f"The reward {reward.name} must give {len(answers)} finite numbers or None, but gave {given!r:.200}."
        )
    # A function may draw at random or ask a judge, and all hosts must train on the same rewards.
    return from_primary(np.array(values, np.float64))


def _mean(values: np.ndarray) -> float:
    return math.nan if np.isnan(values).all() else float(np.nanmean(values))


def open_reward(config: RewardConfig, strict: bool = True) -> tuple[Reward, str]:
    """Return the reward, and a fingerprint of its settings and of the content of its function's file.

    `strict` is `Conventions.strict_rewards`.
    """
    settings = config.model_dump_json(exclude={"function"})
    if config.function is not None:
        function, source = _import(config.function)
        name = config.function.rpartition(":")[2]
        fingerprint = settings + name + hashlib.sha256(source).hexdigest()
        return Reward(name, config.weight, partial(_call, function, None if strict else 0)), fingerprint

    def check(row: dict[str, Any], answer: SampledAnswer) -> float:
        if config.exact_answer is not None:
            return (is_exact_answer if strict else has_last_number)(answer.text, str(row[config.exact_answer.lower()]))
        if config.regex is not None:
            return re.search(config.regex, answer.text) is not None
        assert config.length is not None
        return -abs(len(answer.token_ids) - config.length) / config.length

    return Reward(config.kinds[0], config.weight, lambda rows, answers: list(map(check, rows, answers))), settings


def _import(reference: str) -> tuple[Callable[..., Any], bytes]:
    place, _, name = reference.rpartition(":")
    try:
        if place.endswith(".py"):
            spec: Any = importlib.util.spec_from_file_location(f"elm_rewards_{Path(place).stem}", place)
            module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        else:
            module = importlib.import_module(place)
    except (ImportError, OSError, SyntaxError) as error:
        raise ConfigError(f"names {place}, which cannot be imported: {error}.", "trainer.rewards") from error
    if not callable(function := getattr(module, name, None)):
        raise ConfigError(f"names {name}, which is not a function in {place}.", "trainer.rewards")
    file = getattr(module, "__file__", None)
    return function, Path(file).read_bytes() if file else b""


def _call(function: Callable[..., Any], for_none: float | None, rows: Rows, answers: list[SampledAnswer]) -> Any:
    """Call the function as TRL does: with a list for each column, and completions in the form of their prompts."""
    columns = {name: [deepcopy(row.get(name)) for row in rows] for name in {name for row in rows for name in row}}
    columns["completions"] = [
        answer.text if isinstance(row["prompt"], str) else [{"role": "assistant", "content": answer.text}]
        for row, answer in zip(rows, answers, strict=True)
    ]
    columns["completion_ids"] = [list(answer.token_ids) for answer in answers]
    columns["prompts"] = columns.pop("prompt")
    given = function(**columns)
    return [for_none if value is None else value for value in given] if isinstance(given, list | tuple) else given


def model_reward(model: Classifier, chat: Chat, config: TrainerConfig) -> Reward:
    """Reward with a classifier's score for the conversation, in the classifier's own tokenizer and template."""
    limit = model.description.spec.max_positions

    def encode(row: dict[str, Any], answer: SampledAnswer) -> Tokens:
        turns = [{"role": "user", "content": row["prompt"]}] if isinstance(row["prompt"], str) else row["prompt"]
        turns = [*turns, {"role": "assistant", "content": answer.text}]
        if not chat.has_template:
            return encode_text("".join(turn["content"] for turn in turns), chat, limit)
        ids = chat.rendered_ids(turns, row.get("tools"))[-limit:]
        return Tokens(np.array(ids), np.zeros(len(ids), bool))

    def score(rows: Rows, answers: list[SampledAnswer]) -> list[float]:
        sequences = list(map(encode, rows, answers))
        batch = assemble([[one] for one in sequences], min(limit, bucket(max(len(one.ids) for one in sequences))))
        return map_rows(_scores, model, batch, config, packed=False)[:, 0].tolist()

    return Reward("model", 1.0, score)


def _scores(model: Classifier, batch: DeviceBatch) -> jax.Array:
    return model.scores(inputs_of(batch))


def is_exact_answer(text: str, expected: str) -> bool:
    """Return whether a reply's final answer is the expected one, by math-verify for mathematics or else as text."""
    given, wanted = _final_answer(_after_reasoning(text)), _final_answer(_after_reasoning(expected))
    if _as_text(given) == _as_text(wanted):
        return True
    if not _is_math(wanted):
        return False
    from math_verify import verify

    # A column often gives a percentage as a bare number.
    readings = dict.fromkeys([given, re.sub(r"\\?%", "", given)])
    return any(verify(_parse(wanted), _parse(reading), timeout_seconds=_timeout()) for reading in readings)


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
