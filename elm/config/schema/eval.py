"""The `eval` section, and the conditions of its gate."""

import re
from collections.abc import Collection
from difflib import get_close_matches
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from elm.config.schema.base import InputPath, Section
from elm.config.schema.model import REGISTERED_TASKS, TASK_METRICS, AuxiliaryModelConfig
from elm.config.schema.rewards import RewardConfig

_PAIRS = ("accuracy", "loss", "margin", "chosen_reward", "rejected_reward", "aux_loss")
LANGUAGE_METRICS = {
    "perplexity": ("perplexity", "tokens"),
    "kl": ("kl", "kl_p99", "same_top_token", "tokens"),
    "rewards": ("reward", "truncated", "unscored", "examples"),
}
METRICS = LANGUAGE_METRICS | {
    "dpo": _PAIRS,
    "orpo": (*_PAIRS, "nll"),
    "kto": ("accuracy", "loss", "margin", "kl", "aux_loss"),
    "reward": ("accuracy", "loss", "margin", "aux_loss"),
    "grpo": ("reward", "reward_std", "completion_length", "loss", "kl", "clip_ratio", "unscored", "aux_loss"),
    **TASK_METRICS,
}
"""The metrics that each built-in task may give. Any other task is one of lm-eval, or of a registered `Task`."""
ROW_COUNTS = ("cut", "dropped")
"""Every task that tokenizes `data.eval` reports these, unless they are 0."""
RECORD_KEYS = ("baseline", "intervals", "gate", "highlights", "settings")
"""What `eval.json` holds beside the tasks."""
SAMPLING_KEYS = ("max_tokens", "temperature", "top_k", "top_p", "seed", "stop")
EASYDEL_KEYS = ("temperature", "top_p")
"""EasyDeL's configs set these for lm-eval, so without the task `rewards` they get a notice and no error."""

_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,2})?"
_CONDITION = re.compile(
    rf"(?P<significant>significantly)?(?P<operator>[<>]=?|==)"
    rf"(?:(?P<number>[-+]?{_NUMBER})|baseline(?:\*(?P<factor>{_NUMBER})|(?P<offset>[-+]{_NUMBER}))?)"
)


class Condition(NamedTuple):
    """It holds if `value OPERATOR baseline * factor + offset`."""

    text: str
    operator: str
    factor: float | None
    """None if the condition does not use the baseline."""
    offset: float
    is_significant: bool
    """Whether the whole confidence interval of the difference must pass."""


def read_conditions(text: str) -> list[Condition]:
    conditions = []
    for part in re.split(r"\band\b", text):
        if not (found := _CONDITION.fullmatch(re.sub(r"(?<![\d.])\s|\s(?![\d.])", "", part.lower()))):
            forms = '"< 30", "> baseline", ">= baseline - 0.01", "<= baseline * 1.05" or "significantly > baseline"'
            raise ValueError(f"is {text!r}, which is not a condition. Write one like {forms}.")
        if found["significant"] and (found["number"] or found["factor"] or found["operator"] == "=="):
            raise ValueError(f"is {text!r}, but `significantly` needs < or > and `baseline`, plus or minus a number.")
        factor = None if found["number"] else float(found["factor"] or 1)
        offset = float(found["number"] or found["offset"] or 0)
        conditions.append(Condition(part.strip(), found["operator"], factor, offset, bool(found["significant"])))
    return conditions


def split_metric(key: str) -> tuple[str, str]:
    """Split TASK.METRIC. A task of lm-eval may have dots in its name, and so may the filter after a comma."""
    task = key.partition(",")[0].rpartition(".")[0]
    return task, key[len(task) + 1 :]


def choices(name: str, options: Collection[str]) -> str:
    """Return the sentence that follows a refusal of `name`."""
    close = get_close_matches(name, options, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose among {', '.join(options):.300}."


class EvalConfig(Section):
    tasks: tuple[str, ...] = Field(("perplexity",), min_length=1)
    """`perplexity`, `kl` and `rewards` read `data.eval`. Other names are tasks, groups or tags of lm-eval.

    With `eval.rewards`, the default is `rewards`. A model that is not a causal-lm is scored on `data.eval` by its own
    task's metrics. By default, so are the rows of dpo, kto, orpo, grpo and reward by their objective's, which can also
    be named here.
    """
    baseline: InputPath | AuxiliaryModelConfig | None = None
    """A model to score on the same rows: a hub id, folder, run or GGUF file, or a section like `teacher_model`."""
    require: dict[str, str] = {}
    """Maps TASK.METRIC to a condition, such as `> baseline` or `< 30`. If one fails, elm exits with status 3."""
    rewards: tuple[RewardConfig, ...] = ()
    """The task `rewards` scores the model's answers to the prompts of `data.eval` by these, as GRPO would."""
    max_tokens: PositiveInt | None = None
    """For `rewards`, the most tokens in an answer. By default 512, or as many as fit after the prompt."""
    temperature: float = Field(0.0, ge=0, le=100)
    """For `rewards`, the sampling temperature. 0 is greedy."""
    top_k: NonNegativeInt = 0
    """For `rewards`, sample among this many likeliest tokens. 0 means all."""
    top_p: float = Field(1.0, ge=0, le=1)
    """For `rewards`, sample among the likeliest tokens that make up this probability."""
    seed: NonNegativeInt = 0
    """For `rewards`, the seed of sampling."""
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """For `rewards`, an answer ends at any of these texts."""
    system: str | None = None
    """For `rewards`, a system message for the rows that have none."""
    raw: bool = False
    """For `rewards`, continue plain-text prompts as they are, without the chat template."""
    max_length: Annotated[int, Field(ge=2)] | Literal["auto"] = "auto"
    """The window length of `perplexity` and `kl`. `auto` keeps rows whole, and cuts plain text every 512 tokens.

    Other tasks use `inference.max_model_len`.
    """
    include_path: InputPath | None = None
    """A folder of your own lm-eval task files."""
    num_fewshot: int | None = Field(None, ge=0)
    """The number of few-shot examples for lm-eval tasks. By default each task's own."""
    limit: int | None = Field(None, ge=1)
    """Score only this many questions of `rewards` and of each lm-eval task."""
    apply_chat_template: bool = False
    """Apply the chat template to the questions of lm-eval tasks."""

    @model_validator(mode="before")
    @classmethod
    def _rewards_choose_the_tasks(cls, given: Any) -> object:
        if not isinstance(given, dict) or not given.get("rewards") or "tasks" in given:
            return given
        keys = given["require"] if isinstance(given.get("require"), dict) else ()
        required = (str(key).partition(".")[0] for key in keys)
        return given | {"tasks": list(dict.fromkeys(["rewards", *filter(LANGUAGE_METRICS.__contains__, required)]))}

    @field_validator("require", mode="before")
    @classmethod
    def _flatten(cls, given: Any) -> object:
        """An override such as `eval.require.rewards.reward` arrives nested, and wins over the file's dotted key."""
        if not isinstance(given, dict):
            return given
        while nested := {key: value for key, value in given.items() if isinstance(value, dict)}:
            inner = {f"{key}.{name}": value for key, section in nested.items() for name, value in section.items()}
            given = {key: value for key, value in given.items() if key not in nested} | inner
        return {key: str(value) for key, value in given.items() if value is not None}

    @model_validator(mode="after")
    def _rewards_are_used(self) -> Self:
        if taken := [task for task in self.tasks if task in RECORD_KEYS]:
            raise ValueError(f"tasks has {taken[0]}, a name that eval.json uses for something else.")
        if "rewards" in self.tasks and not self.rewards:
            raise ValueError("tasks has rewards, which needs eval.rewards, such as [{exact_answer: answer}].")
        for key in () if "rewards" in self.tasks else ("rewards", "system", "raw", *SAMPLING_KEYS):
            if key not in EASYDEL_KEYS and getattr(self, key) != EvalConfig.model_fields[key].default:
                raise ValueError(f"{key} applies only to the task rewards, which eval.tasks lacks.")
        return self

    @model_validator(mode="after")
    def _conditions_can_be_checked(self) -> Self:
        for key, text in self.require.items():
            try:
                self.check_metric(key)
                if any(part.factor is not None for part in read_conditions(text)) and self.baseline is None:
                    raise ValueError("compares with the baseline, but eval.baseline is not set.")
            except ValueError as error:
                raise ValueError(f"require of {key} {error}") from None
        return self

    def check_metric(self, key: str) -> None:
        task, metric = split_metric(key)
        if not task or not metric:
            raise ValueError("needs the form TASK.METRIC, such as perplexity.perplexity.")
        # The default stands for the objective's or the model's own metrics too.
        is_own = task not in LANGUAGE_METRICS and (task in METRICS or bool(REGISTERED_TASKS))
        is_subtask = any(task.startswith(f"{group}_") for group in self.tasks if group not in METRICS)
        if not (task in self.tasks or is_subtask or (is_own and self.tasks == ("perplexity",))):
            raise ValueError(f"names {task}, which is not in eval.tasks. {choices(task, self.tasks)}")
        is_one_reward = task in ("rewards", "grpo") and re.match(r"reward_\d+_", metric)
        if task in METRICS and metric not in (*METRICS[task], *ROW_COUNTS) and not is_one_reward:
            raise ValueError(f"names {metric}, which is not a metric of {task}. {choices(metric, METRICS[task])}")
