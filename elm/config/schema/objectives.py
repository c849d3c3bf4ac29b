"""Which settings each objective has, and the entries of `trainer.rewards`."""

import re
from typing import Annotated, Any, Self

from pydantic import Field, PositiveInt, model_validator

from elm.config.schema.base import PathRole, Regex, Section

DEFAULTS: dict[str, dict[str, Any]] = {
    "dpo": {"beta": 0.1, "loss_type": "sigmoid"},
    "orpo": {"beta": 0.1},
    "kto": {"beta": 0.1, "desirable_weight": 1.0, "undesirable_weight": 1.0},
    "grpo": {
        "beta": 0.0,
        "num_generations": 8,
        "max_completion_length": 256,
        "temperature": 1.0,
        "rewards": (),
        "loss_type": "dapo",
        "num_iterations": 1,
        "epsilon": 0.2,
        "epsilon_high": None,
        "scale_rewards": "group",
        "mask_truncated_completions": False,
    },
    "distillation": {"temperature": 1.0, "alpha": 1.0},
    "contrastive": {"temperature": 0.05},
}
DPO_LOSS_DEFAULTS: dict[str, dict[str, Any]] = {
    "sigmoid": {"label_smoothing": 0.0},
    "ipo": {},
    "simpo": {"label_smoothing": 0.0, "simpo_gamma": 0.5},
}
GRPO_LOSSES = ("dapo", "grpo", "dr_grpo", "gspo")


class RewardConfig(Section):
    exact_answer: Annotated[str, Field(min_length=1)] | None = None
    """The column with the right answer. A final answer that equals it, as text or as mathematics, earns 1."""
    regex: Regex | None = None
    """An answer in which this pattern is found earns 1, and any other 0."""
    length: PositiveInt | None = None
    """The ideal count of tokens. An answer loses its distance from that, as a share of it."""
    function: Annotated[str, PathRole.FUNCTION] | None = None
    """`file.py:name` or `module:name`, called as TRL calls reward functions."""
    weight: float = 1.0
    """This reward's factor in the sum."""

    @property
    def kinds(self) -> list[str]:
        return [kind for kind in ("exact_answer", "regex", "length", "function") if getattr(self, kind) is not None]

    @model_validator(mode="after")
    def _is_one_reward(self) -> Self:
        if len(self.kinds) != 1:
            raise ValueError("needs exactly one of exact_answer, regex, length and function.")
        if self.function is not None and not re.fullmatch(r"[^.:].*:\w+|.+\.py:\w+", self.function):
            raise ValueError("function must be written as file.py:name or module:name.")
        return self
