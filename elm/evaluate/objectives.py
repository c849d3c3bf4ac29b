"""An objective's metrics, as training logs them, with a sample for each example."""

from collections.abc import Iterator

import numpy as np

from elm.data import Batches, Chat
from elm.evaluate.likelihood import as_sample
from elm.evaluate.results import Sample, Scores
from elm.parallel.hosts import to_host
from elm.train.batch_source import BatchSource
from elm.train.evaluation import Evaluator
from elm.train.objectives.base import Objective, StepContext, Terms
from elm.train.objectives.grpo import Rollouts, RolloutSource


def objective_scores(objective: Objective, context: StepContext, batches: Batches, chat: Chat) -> Scores:
    samples: list[Sample] = []
    first = context.config.objective_defaults.metric

    def observe(step: int, source: BatchSource, terms: Terms) -> None:
        if isinstance(source, RolloutSource):
            samples.extend(_sampled(source.latest, batches.values(step)))
        elif terms.examples:
            columns = {name: to_host(terms.examples[name]).tolist() for name in (first, *terms.examples)}
            for index, sample in enumerate(_texts(batches, step, chat)):
                samples.append(sample | {"scores": {name: values[index] for name, values in columns.items()}})

    logged = Evaluator(objective, context)(batches, observe).metrics
    metrics = {name.removeprefix("eval_"): float(value) for name, value in logged.items()}
    return Scores({first: metrics[first]} | metrics, samples)


def _texts(batches: Batches, step: int, chat: Chat) -> Iterator[Sample]:
    """The reference is the chosen reply, or for KTO the one that has the `label`."""
    batch = batches[step]
    for index, values in enumerate(batches.values(step)):
        rows = range(index * batches.width, (index + 1) * batches.width)
        real = ((row, inside) for row in rows if (inside := batch["segment_ids"][row] > 0).any())
        chosen, *others = (as_sample(chat, batch["input_ids"][row, at], batch["trained"][row, at]) for row, at in real)
        rejected = {"rejected": [other["reference"] for other in others]} if others else {}
        yield chosen | rejected | ({"label": bool(values["label"])} if "label" in values else {})


def _sampled(rollouts: Rollouts, rows: list[Sample]) -> Iterator[Sample]:
    """A prompt's answers are one sample, since they are not independent of each other."""
    size = len(rollouts.answers) // len(rows)
    for index, (row, rewards) in enumerate(zip(rows, rollouts.rewards.reshape(-1, size), strict=True)):
        answers, scored = rollouts.answers[index * size : (index + 1) * size], np.ma.masked_invalid(rewards)
        scores = {"reward": scored.mean(), "reward_std": scored.std(ddof=1)}
        scores["completion_length"] = np.mean([len(answer.token_ids) for answer in answers])
        texts = {"prompt": row["prompt"], "answer": [answer.text for answer in answers]}
        yield texts | {"scores": {name: float(np.ma.filled(value, np.nan)) for name, value in scores.items()}}
