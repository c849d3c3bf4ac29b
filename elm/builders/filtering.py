"""From a `filter` section to a job that scores a file's answers, and keeps the good ones as training rows."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import jax
import numpy as np

from elm.builders.rewards import RewardsPlan, is_follower, resolve_rewards
from elm.config import RunConfig
from elm.config.schema.generate import FilterConfig
from elm.console import counted, notice, notice_once, showing_progress
from elm.data.answers import folded
from elm.data.candidates import Candidate, pair_row, read_candidates
from elm.data.rows import Row, listing
from elm.data.selection import best_and_worst
from elm.data.tokenizer import Tokenizer
from elm.errors import ConfigError, DataError
from elm.evaluate.gate import excess
from elm.files import checksum
from elm.infer.batch_files import InputFile, InputRow, input_columns, read_input_file, write_rows
from elm.infer.batch_journal import Journal, journaled_output
from elm.rewards.scoring import SampledAnswer, all_failed, warn_of_failures

_SCORED_AT_ONCE = 32
_SHOWN_REWARDS = 10_000
Scored = tuple[Candidate, float]


@dataclass(frozen=True)
class FilterPlan:
    filter: FilterConfig
    rewards: RewardsPlan
    tokenizer: Tokenizer | None
    inputs: InputFile[list[Candidate]]
    output: Path

    def run(self) -> dict[str, float]:
        """Write `output`, which must not exist, and continue what a killed run left. Only process 0 does so."""
        if is_follower():
            return {}
        with journaled_output(self.output, self._identity(), restart=True) as journal:
            figures = self._score(journal)

            def kept() -> Iterator[Row]:
                figures["kept"] = 0
                for row in self._kept(self._scored(journal)):
                    figures["kept"] += 1
                    yield row

            write_rows(kept, journal.draft)
            if not figures["kept"]:
                raise DataError(f"The filter keeps none of the answers in {self.inputs.path}. {self._why(journal)}")
        if skipped := figures["skipped"]:
            notice(f"Left out {counted(int(skipped), 'answer')} that max_tokens cut off or that ended in an error.")
        notice(f"Kept {counted(int(figures['kept']), 'row')} of {counted(int(figures['answers']), 'answer')}.")
        return {name: figures[name] for name in ("kept", "reward")} | figures

    def stand_in_rows(self, count: int) -> list[Row]:
        """Return the output of the first `count` input rows as if every answer passed. It calls no reward."""
        candidates = list(chain.from_iterable(islice(self.inputs.read(), count)))
        least = self.filter.min_reward or 0.0
        scored = [(one, least + 1) for one in candidates]
        if self.filter.keep == "pairs":  # A prompt's other answers may come later in the file.
            scored += [(one._replace(answer={"completion": f"Not {one.text}"}), least) for one in candidates]
        return list(self._kept(iter(scored)))

    def _identity(self) -> dict[str, Any]:
        return {
            "input": self.inputs.checksum(),
            "rewards": self.rewards.fingerprint(),
            "tokenizer": self.tokenizer and checksum(self.tokenizer.backend_tokenizer.to_str()),
            **self.filter.model_dump(include={"columns", "keep_truncated"}),
        }

    def _is_whole(self, candidate: Candidate) -> bool:
        reason = candidate.answer.get("finish_reason")
        return reason not in ("error", "abort") and (reason != "length" or self.filter.keep_truncated)

    def _all(self) -> Iterator[Candidate]:
        return chain.from_iterable(self.inputs.read())

    def _score(self, journal: Journal) -> dict[str, float]:
        """Give the journal a line for each block of answers, with a reward, a failure's cause or null for each."""
        done, answers = sum(map(len, journal)), 0
        if done:
            notice(f"Resuming after {counted(done, 'scored answer')}.")
        judges = [reward.judge for reward in self.filter.rewards if reward.judge and reward.judge.base_url]
        block = max((judge.concurrency for judge in judges), default=_SCORED_AT_ONCE)

        def whole() -> Iterator[Candidate]:
            nonlocal answers
            for candidate in self._all():
                answers += 1
                if self._is_whole(candidate):
                    yield candidate

        waiting, rewards = islice(whole(), done, None), self.rewards.build()
        line: list[float | str | None] = []
        with showing_progress(lambda: f"Scoring: {counted(answers, 'answer')} so far") as advance:
            while part := list(islice(waiting, block)):
                scores = rewards.score([one.columns for one in part], list(map(self._sampled, part)), partial=True)
                totals = [None if math.isnan(total) else total for total in scores.totals.tolist()]
                line += [scores.failures.get(index, total) for index, total in enumerate(totals)]
                # If the judge turns out to be down, a resumed run should ask about these again.
                if len(scores.failures) < len(part):
                    journal.append(line)
                    line = []
                advance()
        if line and not journal.size:
            raise all_failed(len(line), str(line[-1]))
        if line:
            journal.append(line)
        return {"rows": self.inputs.size} | _figures(journal, answers)

    def _sampled(self, candidate: Candidate) -> SampledAnswer:
        reason, count = candidate.answer.get("finish_reason"), candidate.answer.get("completion_tokens")
        ids = []
        if self.tokenizer is not None:
            text = candidate.text.encode(errors="replace").decode()
            ids = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
            # A sampled answer includes the token that ended it.
            ids += [self.tokenizer.eos_token_id] if reason == "stop" and self.tokenizer.eos_token_id is not None else []
        return SampledAnswer(ids, candidate.text, reason == "length", None if count is None else int(count))

    def _scored(self, journal: Journal) -> Iterator[Scored]:
        scores = zip(filter(self._is_whole, self._all()), chain.from_iterable(journal), strict=True)
        return ((candidate, score) for candidate, score in scores if isinstance(score, float))

    def _kept(self, scored: Iterator[Scored]) -> Iterator[Row]:
        keep, least = self.filter.keep, -math.inf if self.filter.min_reward is None else self.filter.min_reward
        if keep == "all":
            yield from (candidate.sft_row(reward) for candidate, reward in scored if excess(reward, least) >= 0)
            return
        entries = ((one.key, reward, (one._replace(columns={}), reward)) for one, reward in scored)
        for (best, high), (worst, low) in best_and_worst(entries):
            chosen, rejected = Candidate(*best), Candidate(*worst)
            if excess(high, least) < 0:
                continue
            if keep == "best":
                yield chosen.sft_row(high)
            elif excess(high, low) and chosen.answer["completion"] != rejected.answer["completion"]:
                yield pair_row(chosen, high, rejected, low)

    def _why(self, journal: Journal) -> str:
        if not journal.size:
            return (
                "Every one was cut off by max_tokens or ended in an error. Raise max_tokens, or set "
                "filter.keep_truncated: true."
            )
        if (best := max(self._scored(journal), key=lambda scored: scored[1], default=None)) is None:
            return "No reward gave any of them a score."
        rewards = [reward for _, reward in islice(self._scored(journal), _SHOWN_REWARDS)]
        quartiles = ", ".join(f"{value:g}" for value in np.percentile(rewards, [0, 25, 50, 75, 100]))
        cause = f"The highest reward is {best[1]:g}, and min_reward is {self.filter.min_reward or 0:g}."
        if self.filter.min_reward is None or excess(best[1], self.filter.min_reward) >= 0:
            cause = "A pair needs two answers to one prompt with different rewards, and none that passes has them."
        return (
            f"{cause} The minimum, quartiles and maximum of {counted(len(rewards), 'reward')} are {quartiles}. "
            f"The best answer is {best[0].text!r:.300}, to {best[0].columns['prompt']!r:.300}."
        )


def resolve_filter(config: RunConfig | None, filter: FilterConfig, output: Path) -> FilterPlan:
    """Check the rewards and every row. `config` gives `data.columns`, and the tokenizer if it has a model."""
    if not (path := Path(filter.input)).is_file():
        raise ConfigError(f"{path} is not a file.", "filter.input")
    named = {column.strip().lower() for column in filter.columns.values()}
    filter = filter.replace(columns=filter.columns or (input_columns(config.data) if config else {}))
    rewards = resolve_rewards(filter.rewards, config, "filter.rewards")
    if rewards.judges and jax.process_count() > 1:
        raise ConfigError("has a local judge, which a filter runs on one host only. Use a base_url.", "filter.rewards")
    reads_length = any(reward.length for reward in filter.rewards)
    reads_ids = any(one.accepted is None or "completion_ids" in one.accepted for one in rewards.functions.values())
    tokenizer = None
    if config is not None and config.model is not None and (reads_length or reads_ids):
        from elm.formats.tokenizer import load_tokenizer

        tokenizer = load_tokenizer(config.model)
    elif takers := [one.name for one in rewards.functions.values() if "completion_ids" in (one.accepted or ())]:
        notice_once(f"The filter has no model, so {takers[0]} gets None for each of completion_ids.")

    def read(row: InputRow) -> list[Candidate]:
        written = folded(row.written)
        if absent := named - written.keys():
            raise DataError(f"There is no column {min(absent)}, which filter.columns names. It has {listing(written)}.")
        candidates = read_candidates(row.written, row.fields, row.number)
        columns = candidates[0].columns
        rewards.check_row(written | columns)
        if hidden := rewards.columns - columns.keys():
            raise DataError(
                f"A reward reads {min(hidden)}, which belongs to the answer that it scores. Name the column of the "
                "right answer, or in filter.columns that of the answer to score, as in {completion: response}."
            )
        for count in (candidate.answer.get("completion_tokens") for candidate in candidates):
            if count is not None and not str(count).isdecimal():
                raise DataError(f"completion_tokens must be a whole number, and is {count!r:.40}.")
            if count is None and reads_length and tokenizer is None:
                raise DataError("The length reward needs completion_tokens in each row, or a model for its tokenizer.")
        return candidates

    return FilterPlan(filter, rewards, tokenizer, read_input_file(path, filter.columns, read), output)


def _figures(journal: Journal, answers: int) -> dict[str, float]:
    kinds, total, cause = Counter[type](), 0.0, ""
    for score in chain.from_iterable(journal):
        kinds[type(score)] += 1
        total += score if isinstance(score, float) else 0
        cause = cause or (score if isinstance(score, str) else "")
    if cause:
        warn_of_failures(kinds[str], kinds.total(), cause)
    return {
        "answers": answers,
        "skipped": answers - kinds.total(),
        "unscored": kinds.total() - kinds[float],
        "reward": total / max(kinds[float], 1),
    }
