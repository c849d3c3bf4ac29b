"""The rewards of GRPO: built-in checks, the user's functions, and a reward model."""

import hashlib
import importlib
import importlib.util
import math
import re
import sys
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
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
from elm.models.classifier import Classifier
from elm.parallel.hosts import from_primary
from elm.train.answers import has_last_number, is_exact_answer
from elm.train.auxiliary import DeviceBatch, Reward, SampledAnswer, inputs_of, map_rows

Rows = list[dict[str, Any]]


def total_rewards(
    rewards: Sequence[Reward], rows: Rows, answers: list[SampledAnswer]
) -> tuple[np.ndarray, dict[str, float]]:
    """Each answer's weighted sum, and the means to log. An answer to which every reward gave None has NaN."""
    scores = np.stack([_checked(reward, rows, answers) for reward in rewards])
    weighted = scores * np.array([[reward.weight] for reward in rewards])
    totals = np.where(np.isnan(scores).all(0), np.nan, np.nansum(weighted, 0))
    if np.isnan(totals).any():
        notice_once("Every reward gave None for some answers, so those have no advantage and count in no mean.")
    means = {f"reward_{at + 1}_{reward.name}": _mean(scores[at]) for at, reward in enumerate(rewards)}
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
    # A function may draw at random or ask a judge, and all hosts must train on the same figures.
    return from_primary(np.array(values, np.float64))


def _mean(values: np.ndarray) -> float:
    return math.nan if np.isnan(values).all() else float(np.nanmean(values))


def open_reward(config: RewardConfig, strict: bool = True) -> tuple[Reward, str]:
    """The reward, and a fingerprint that changes with its settings and its function's file, not with its place.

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
    """TRL's convention: a list for each column, and completions in the form of their prompts."""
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
    """A classifier's one score, for the conversation as its own tokenizer and template write it."""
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
