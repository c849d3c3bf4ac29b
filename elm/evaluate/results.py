"""An evaluation's metrics and samples, and the files that hold them."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from elm.config.document import map_leaves
from elm.config.schema.eval import RECORD_KEYS, ROW_COUNTS, read_conditions, split_metric
from elm.errors import DataError
from elm.evaluate.gate import Interval, Verdict, judge
from elm.files import atomic_file, write_text
from elm.outputs import file_output, move_aside

EVAL_FILE, SAMPLES_FILE = "eval.json", "samples.jsonl"

Metrics = dict[str, float]
Results = dict[str, Metrics]
"""Each task's metrics. The first of them is the one that sweeps rank by."""
Sample = dict[str, Any]
"""One scored row: its `scores`, of which the first tells better from worse, and any `prompt`, `answer`, `reference`."""


class Scores(NamedTuple):
    """What one task gives for one model."""

    metrics: Metrics
    samples: Sequence[Sample] = ()

    def adding(self, **metrics: float) -> "Scores":
        return Scores(self.metrics | metrics, self.samples)

    def with_prompts(self, prompts: Iterable[str]) -> "Scores":
        """Give each sample its prompt, and add the count of `examples` to the metrics."""
        samples = [{"prompt": prompt} | sample for prompt, sample in zip(prompts, self.samples, strict=True)]
        return Scores(self.metrics | {"examples": len(samples)}, samples)


@dataclass(frozen=True)
class StoredSamples:
    """The samples of a file, which is read only when they are used."""

    path: Path

    def __iter__(self) -> Iterator[Sample]:
        if not self.path.is_file():
            return
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                sample = None
                with suppress(ValueError):
                    sample = json.loads(line)
                if not (isinstance(sample, dict) and "task" in sample and isinstance(sample.get("scores"), dict)):
                    raise DataError(f"{self.path}, line {number} is not a sample of an evaluation.")
                yield sample


@dataclass(frozen=True)
class Evaluation:
    results: Results
    baseline: Results = field(default_factory=dict)
    intervals: dict[str, Interval] = field(default_factory=dict)
    """The interval of each TASK.METRIC minus the baseline's, where the samples give one."""
    gate: tuple[Verdict, ...] = ()
    highlights: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each task, a few `samples` to show, and how many of all are `better`, `worse` or the `same`."""
    settings: dict[str, Any] = field(default_factory=dict)
    samples: Iterable[Sample] = ()

    @property
    def metrics(self) -> dict[str, float | None]:
        """Each TASK.METRIC, with None for no score. The first is the one to rank by."""
        return _for_json(flattened(self.results))

    @property
    def failures(self) -> list[str]:
        return [verdict.sentence for verdict in self.gate if not verdict.passed]

    def judged(self, require: Mapping[str, str]) -> Self:
        """Return the evaluation with the verdicts of `require`, in place of any that it had."""

        def value(results: Results, key: str) -> float:
            task, metric = split_metric(key)
            return results.get(task, {}).get(metric, 0 if task in results and metric in ROW_COUNTS else math.nan)

        gate = [
            judge(key, condition, value(self.results, key), value(self.baseline, key), self.intervals.get(key))
            for key, text in require.items()
            for condition in read_conditions(text)
        ]
        settings = self.settings | {"eval": self.settings.get("eval", {}) | {"require": dict(require)}}
        return replace(self, gate=tuple(gate), settings=settings)

    def as_json(self, *, brief: bool = False) -> str:
        """Map each task to its metrics, beside `RECORD_KEYS`. If `brief`, those are only there with a baseline."""
        record = {
            "baseline": self.baseline,
            "intervals": {key: interval._asdict() for key, interval in self.intervals.items()},
            "gate": [verdict._asdict() for verdict in self.gate],
            "highlights": {} if brief else self.highlights,
            "settings": self.settings,
        }
        kept = {key: value for key, value in record.items() if value and (self.baseline or not brief)}
        return json.dumps(_for_json(self.results | kept), indent=2, default=str) + "\n"

    def write(self, folder: Path, *, brief: bool = False) -> None:
        """Write `samples.jsonl` and then `eval.json`, each whole or not at all."""
        if self.samples != StoredSamples((folder / SAMPLES_FILE).absolute()):
            with atomic_file(folder / SAMPLES_FILE) as draft:
                self._write_samples(draft)
        write_text(folder / EVAL_FILE, self.as_json(brief=brief))

    def save(self, path: Path) -> None:
        """Write the brief JSON in a new file, and the samples in another beside it."""
        with file_output(path) as scores:
            move_aside(samples_beside(path))
            with file_output(samples_beside(path)) as samples:
                self._write_samples(samples)
            scores.write_text(self.as_json(brief=True), encoding="utf-8")

    def _write_samples(self, path: Path) -> None:
        # Text may hold half a surrogate pair, which JSON can escape and UTF-8 cannot hold.
        with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
            for sample in self.samples:
                print(json.dumps(_for_json(sample), ensure_ascii=False, default=str), file=file)

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read the folder that `write` wrote, or the file that `save` did."""
        file = path / EVAL_FILE if path.is_dir() else path
        samples = samples_beside(file)
        if file.name == EVAL_FILE and not samples.exists():
            samples = file.with_name(SAMPLES_FILE)
        try:
            record = json.loads(file.read_bytes())
            return cls(
                _from_json({task: metrics for task, metrics in record.items() if task not in RECORD_KEYS}),
                _from_json(record.get("baseline", {})),
                {key: Interval(**interval) for key, interval in record.get("intervals", {}).items()},
                tuple(Verdict(**verdict) for verdict in record.get("gate", ())),
                record.get("highlights", {}),
                record.get("settings", {}),
                StoredSamples(samples.absolute()),
            )
        except OSError as error:
            raise DataError(f"{file} cannot be read: {error.strerror}.") from error
        except (ValueError, TypeError, AttributeError) as error:
            raise DataError(f"{file} does not hold the scores of an evaluation.") from error


def flattened(results: Results) -> Metrics:
    return {f"{task}.{name}": value for task, metrics in results.items() for name, value in metrics.items()}


def samples_beside(path: Path) -> Path:
    return path.with_name(f"{path.stem}.{SAMPLES_FILE}")


def save_results(results: Results, path: Path) -> None:
    with file_output(path) as draft:
        draft.write_text(Evaluation(results).as_json(), encoding="utf-8")


def _for_json(tree: object) -> Any:
    """JSON has no NaN and no infinity."""
    return map_leaves(lambda _, leaf: None if isinstance(leaf, float) and not math.isfinite(leaf) else leaf, tree)


def _from_json(results: Mapping[str, Any]) -> Results:
    def number(value: Any) -> float:
        return math.nan if value is None else value if isinstance(value, int) else float(value)

    return {task: {name: number(value) for name, value in metrics.items()} for task, metrics in results.items()}
