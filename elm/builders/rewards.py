"""From a list of rewards in a config to the `Rewards` that score answers, for filters, evaluation and GRPO alike."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import jax

from elm.config import InferenceConfig, ModelConfig, RunConfig
from elm.config.schema.rewards import JudgeConfig, RewardConfig
from elm.data.batches import Batches
from elm.data.chat.messages import is_blank
from elm.data.rows import listing
from elm.errors import ConfigError, DataError, ElmError, RequestError
from elm.files import checksum
from elm.load import load_config
from elm.parallel.hosts import is_primary
from elm.rewards.builtin import builtin_reward
from elm.rewards.checks import check_reward
from elm.rewards.functions import UserFunction, given_function
from elm.rewards.judge import NUMBER, ApiJudge, question, read_score
from elm.rewards.scoring import Failure, Reward, Rewards, Row, SampledAnswer

if TYPE_CHECKING:
    from elm.builders.inference import InferencePlan
    from elm.infer.engine import Engine
    from elm.infer.requests.sequence import Completion

# A judge shares the devices with the model that it judges, and writes only a few tokens.
_JUDGE_ENGINE = InferenceConfig(max_num_seqs=8, hbm_utilization=0.1)
_SCORE_TOKENS = 8
_OPENING = "I give this answer a score of"


@dataclass(frozen=True)
class RewardsPlan:
    configs: tuple[RewardConfig, ...]
    key: str
    functions: Mapping[int, UserFunction]
    """The functions by their index in `configs`. Those that were given in Python follow."""
    judges: Mapping[int, "InferencePlan"]
    """The local judges by their index in `configs`."""
    strict: bool

    @property
    def columns(self) -> set[str]:
        """The columns that the rewards need, in lower case."""
        taken = {column for function in self.functions.values() for column in function.columns}
        return taken | {column for config in self.configs for column in config.columns}

    def check_row(self, row: Row) -> None:
        """Raise a `DataError` if the row, whose columns are in lower case, lacks one that a reward reads."""
        for index, config in enumerate(self.configs):
            missing = [column for column in config.columns if row.get(column) is None]
            missing += sorted(self.functions[index].columns - row.keys()) if index in self.functions else []
            if missing:
                hint = " A judge's prompt has {completion} for the answer to judge." if config.judge else ""
                raise DataError(
                    f"This row has {listing(row)}, but no {missing[0]}, which {self.key}.{index} reads.{hint}"
                )
            if config.exact_answer and is_blank(row[config.columns[0]]):
                raise DataError(f"This row's {config.columns[0]} is empty, so {self.key}.{index} has no right answer.")

    def check_columns(self, batches: Batches) -> None:
        """Refuse a function that takes a column which no row has."""
        missing = {column: one.name for one in self.functions.values() for column in one.columns}
        for step in range(batches.steps_per_epoch):
            if not missing:
                return
            found = {name for row in batches.values(step) for name in row}
            missing = {column: name for column, name in missing.items() if column not in found}
        for column, name in missing.items():
            raise ConfigError(f"has {name}, which takes {column}, but the rows have no such column.", self.key)

    def fingerprint(self) -> str:
        """Return a checksum of the settings, the functions' files and the judges' weights. It downloads those."""
        parts = []
        for index, config in enumerate(self.configs):
            parts.append(config.model_dump_json(exclude={"function", "judge"}))
            if config.judge is not None:
                parts.append(config.judge.model_dump_json(include={"prompt", "name", "extra_body"}))
            if (judge := self.judges.get(index)) is not None:
                parts.append(checksum(judge.identity()))
            if (function := self.functions.get(index)) is not None:
                parts.append(function.name + checksum(function.source))
        return checksum("".join([*parts, *(function.name + checksum(function.source) for function in self._given)]))

    def build(self) -> Rewards:
        """Load the local judges."""
        configured = [self._build_one(index, config) for index, config in enumerate(self.configs)]
        return Rewards([*configured, *(function.as_reward(1, strict=self.strict) for function in self._given)])

    @property
    def _given(self) -> list[UserFunction]:
        return [function for index, function in self.functions.items() if index >= len(self.configs)]

    def _build_one(self, index: int, config: RewardConfig) -> Reward:
        if index in self.functions:
            return self.functions[index].as_reward(config.weight, strict=self.strict)
        if config.judge is None:
            return builtin_reward(config, strict=self.strict)
        score: Callable[..., Any] = ApiJudge(config.judge)
        if index in self.judges:
            score = partial(_judge_locally, self.judges[index].build(), config.judge)  # type: ignore[arg-type]
        elif is_follower():
            score = lambda _, answers: [0] * len(answers)  # noqa: E731 (only the scores of process 0 are used)
        return Reward("judge", config.weight, score, can_fail=True)


def resolve_rewards(
    configs: Sequence[RewardConfig],
    config: RunConfig | None,
    key: str,
    functions: Sequence[Callable[..., Any]] = (),
    *,
    strict: bool = True,
) -> RewardsPlan:
    """Import the functions and plan the local judges, which take `config`'s dtype and mesh unless they have their own.

    `key` is the list's dotted key, and `strict` is `Conventions.strict_rewards`. On several hosts, only process 0 asks
    a chat API, so only its scores count.
    """
    imported, judges = {}, {}
    for index, reward in enumerate(configs):
        if (function := check_reward(reward, f"{key}.{index}")) is not None:
            imported[index] = function
        if reward.judge is not None and reward.judge.model is not None:
            judges[index] = _resolve_judge(reward.judge, config, f"{key}.{index}.judge.model")
    imported |= enumerate(map(given_function, functions), len(configs))
    return RewardsPlan(tuple(configs), key, imported, judges, strict)


def is_follower() -> bool:
    """Return whether another host does the work that needs no device. Asking does not start JAX."""
    return jax.distributed.is_initialized() and not is_primary()


def _resolve_judge(judge: JudgeConfig, config: RunConfig | None, key: str) -> "InferencePlan":
    from elm.builders.inference import resolve_inference
    from elm.builders.mesh import start_backend
    from elm.runs.result import with_meant_model
    from elm.tasks.base import GenerationPlan

    section = judge.model
    assert section is not None
    fields = {name: getattr(section, name) for name in section.model_fields_set & ModelConfig.model_fields.keys()}
    own = {name: value for name, value in section if name not in ModelConfig.model_fields and value is not None}
    try:
        # Loading resolves a run's folder or an adapter that is named as the model.
        run = load_config({"model": ModelConfig(**fields)}).replace(inference=_JUDGE_ENGINE)
        if config is not None:
            run = run.replace_in("loader", dtype=config.loader.dtype).replace(sharding=config.sharding)
        run = with_meant_model(run.replace(**own), named=True)
        start_backend(run.sharding)
        plan = resolve_inference(run)
    except ElmError as error:
        raise ConfigError(f"cannot be used. {error}", key) from error
    if not isinstance(plan.engine, GenerationPlan):
        raise ConfigError(f"must write text, but is a model for {plan.model.description.task.name}.", key)
    # A resumed run needs the same codes on any machine, which only rounding to nearest gives.
    return replace(plan, model=replace(plan.model, fitted=False))


def _judge_locally(
    engine: "Engine", config: JudgeConfig, rows: list[Row], answers: list[SampledAnswer]
) -> list[float | Failure]:
    """Take a short reply that gives a score. Otherwise begin the reply for the judge, and allow only a number next."""
    from elm.infer.sampling.params import SamplingParams

    chat, greedy = engine.preprocessor.chat, partial(SamplingParams, temperature=0, repetition_penalty=1)
    scores: dict[int, float | Failure] = {}

    def replies(opening: str, params: SamplingParams) -> dict[int, "Completion"]:
        requests = {}
        for index in sorted(set(range(len(answers))) - scores.keys()):
            text = question(config, rows[index], answers[index])
            try:
                start = chat.prompt_text([{"role": "user", "content": text}]) if chat.has_template else f"{text}\n\n"
                requests[index] = engine.preprocessor.request(start + opening, params)
            except (RequestError, DataError) as error:
                scores[index] = Failure(str(error))
        engine.complete(list(requests.values()))
        return {index: request.result.outputs[0] for index, request in requests.items()}

    # Rounding depends on what is cached, and a resumed run must get the same scores.
    engine.scheduler.state.reset_prefix_cache()
    for index, reply in replies("", greedy(max_tokens=_SCORE_TOKENS)).items():
        if reply.finish_reason == "stop" and (score := read_score(reply.text, answers[index].text)) is not None:
            scores[index] = score
    # Forced to begin with a digit, a small model writes a numbered list. The text after the number stays free, so
    # that the number ends where the model would end it.
    number = {"regex": r" ?-?[0-9]{1,3}([^0-9](.|\n)*)?"}
    for index, reply in replies(_OPENING, greedy(max_tokens=_SCORE_TOKENS, structured_outputs=number)).items():
        found = re.search(NUMBER, reply.text)
        scores[index] = float(found[0]) if found else Failure(f"The reply was {reply.text!r}.")
    return [scores[index] for index in range(len(answers))]
