"""The rewards that need no code and no model: `exact_answer`, `regex` and `length`."""

import re

from elm.config.schema.rewards import RewardConfig
from elm.rewards.exact_answer import has_last_number, is_exact_answer
from elm.rewards.scoring import Reward, Row, SampledAnswer, as_text


def builtin_reward(config: RewardConfig, *, strict: bool) -> Reward:
    """`strict` is `Conventions.strict_rewards`."""

    def check(row: Row, answer: SampledAnswer) -> float:
        if config.exact_answer is not None:
            right = row[config.exact_answer.lower()]
            if not strict:
                return has_last_number(answer.text, str(right))
            return is_exact_answer(answer.text, as_text(right) if isinstance(right, list) else str(right))
        if config.regex is not None:
            return re.search(config.regex, answer.text) is not None
        assert config.length is not None
        count = len(answer.token_ids) if answer.num_tokens is None else answer.num_tokens
        return -abs(count - config.length) / config.length

    return Reward(config.kinds[0], config.weight, lambda rows, answers: list(map(check, rows, answers)))
