"""Score a model on the tasks in eval.tasks.

`perplexity` reads data.eval, and so does `kl`, which compares a quantized model with its original. Other names are
tasks of lm-evaluation-harness. A model of another task, such as a classifier, is scored on data.eval by that task's
metrics, and the rows of DPO or GRPO by the objective's. A sweep ranks its jobs by the first metric of the first task.
A training config means its run's result.

examples:
  elm eval HuggingFaceTB/SmolLM2-135M data.eval=book.txt
  elm eval sft.yaml 'eval.tasks=[arc_easy,gsm8k]' eval.limit=200 --json
  elm eval sft.yaml -m quantization=none,int8,nf4
"""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from elm.cli.arguments import add_model, add_multirun, open_model, output_argument
from elm.cli.sweep import JobScore, SweptCommand, run_sweep
from elm.config import RunConfig
from elm.config.document import Document
from elm.errors import ConfigError
from elm.evaluate import Results, save_results
from elm.files import write_text
from elm.load import compose_run
from elm.outputs import require_new_file
from elm.provenance import RUN_FILE
from elm.runs.folder import SWEEP_FILE
from elm.train.best import is_higher_better


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    add_multirun(parser)
    parser.add_argument("--json", action="store_true", help="print JSON that maps each task to its metrics")
    parser.add_argument("--out", type=output_argument, metavar="FILE", help="save that JSON in a new file")


def run(arguments: Namespace) -> int | None:
    out = arguments.out
    if arguments.multirun:
        if arguments.json or out:
            raise ConfigError("-m takes neither --json nor --out. It saves sweep.json, and eval.json for each job.")
        return run_sweep(EvalCommand(arguments.config, arguments.base), arguments.overrides)
    if out:
        require_new_file(out)
    print_results(_evaluate(arguments.config, arguments.overrides, arguments.base), out, as_json=arguments.json)
    return None


def print_results(results: Results, out: Path | None, *, as_json: bool = False) -> None:
    """Print the results on the first host, and save them as JSON in `out`."""
    from elm.parallel.hosts import is_primary

    if is_primary():
        print(json.dumps(results, indent=2) if as_json else _as_table(results))
        if out:
            save_results(results, out)


def _evaluate(config: str, overrides: Sequence[str], base: bool) -> Results:
    with open_model(config, overrides, base=base) as settings:
        from elm.builders.evaluation import evaluate

        return evaluate(settings)


def _as_table(results: Results) -> str:
    rows = [("task", "metric", "value")] + [
        (task, metric, str(value) if isinstance(value, int) else f"{value:.4f}")
        for task, metrics in results.items()
        for metric, value in metrics.items()
    ]
    tasks, metrics, values = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(f"{task:<{tasks}}  {metric:<{metrics}}  {value:>{values}}" for task, metric, value in rows)


@dataclass(frozen=True)
class EvalCommand(SweptCommand[RunConfig]):
    """`elm eval` as the command of a sweep."""

    config: str
    base: bool
    schema = RunConfig

    def compose(self, overrides: Sequence[str]) -> Document:
        return compose_run(self.config, overrides)

    def root(self, config: RunConfig) -> Path:
        return Path(f"{config.trainer.save_directory}-eval")

    def inputs(self, config: RunConfig) -> list[str]:
        folder = Path(config.trainer.save_directory)
        return ["--base"] if self.base else [str(folder / RUN_FILE), str(folder / SWEEP_FILE)]

    def run(self, overrides: Sequence[str], folder: Path) -> JobScore:
        results = _evaluate(self.config, overrides, self.base)
        from elm.parallel.hosts import is_primary

        if is_primary():
            write_text(folder / "eval.json", json.dumps(results, indent=2) + "\n")
        metric, value = next(item for metrics in results.values() for item in metrics.items())
        return JobScore(metric, value, is_higher_better(metric))
