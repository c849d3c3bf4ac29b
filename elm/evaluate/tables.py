"""An evaluation as text for a terminal."""

import math

from elm.console import columns
from elm.evaluate.results import Evaluation
from elm.report.samples import as_text

_SHOWN = 3
_WIDTH = 160


def figure(value: float | None, sign: str = "") -> str:
    if value is None or math.isnan(value):
        return "-"
    return f"{value:{sign}}" if isinstance(value, int) else f"{value:{sign}.4f}"


def metrics_table(evaluation: Evaluation) -> str:
    rows = [["task", "metric", "value", "baseline", "difference", "95% interval"]]
    for task, metrics in evaluation.results.items():
        for metric, value in metrics.items():
            other = evaluation.baseline.get(task, {}).get(metric, math.nan)
            interval = evaluation.intervals.get(f"{task}.{metric}")
            ends = f"{figure(interval.low, '+')} to {figure(interval.high, '+')}" if interval else ""
            rows.append([task, metric, figure(value), figure(other), figure(value - other, "+"), ends])
    return columns(rows if evaluation.baseline else [row[:3] for row in rows], 2)


def describe_samples(evaluation: Evaluation) -> str:
    """Return a few answers of the first task that has any, with one of each kind of change before a second."""
    for task, highlights in evaluation.highlights.items():
        if not (samples := [sample for sample in highlights["samples"] if "answer" in sample]):
            continue
        firsts = {sample.get("change"): sample for sample in reversed(samples)}.values()
        lines = []
        for sample in sorted(samples, key=lambda sample: sample not in firsts)[:_SHOWN]:
            change = f" ({sample['change']})" if "change" in sample else ""
            lines.append(f"{task}, sample {sample['index']}{change}")
            texts = {key: sample.get(key) for key in ("prompt", "reference", "answer")}
            texts["baseline"] = sample.get("baseline", {}).get("answer")
            lines += [f"  {key:<10} {one_line(as_text(text))}" for key, text in texts.items() if text is not None]
        return "\n".join(lines)
    return ""


def one_line(text: str) -> str:
    """Shorten a text, and escape what a terminal would act on."""
    text = text if len(text) <= _WIDTH else f"{text[: _WIDTH // 2]} […] {text[-_WIDTH // 2 :]}"
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
