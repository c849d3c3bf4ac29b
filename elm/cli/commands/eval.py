"""Score a model on the tasks in eval.tasks, compare it with a baseline, and gate on the result.

`perplexity` reads data.eval. So do `rewards`, which scores the model's answers by eval.rewards, and `kl`, which
compares a quantized model with its original. Other names are tasks of lm-evaluation-harness. A model of another task,
such as a classifier, is scored on data.eval by that task's metrics, and the rows of DPO or GRPO by the objective's.
A failed eval.require exits with 3. A sweep ranks its jobs by sweep.metric, by default the first task's first metric.
A training config means its run's result.

examples:
  elm eval HuggingFaceTB/SmolLM2-135M data.eval=book.txt
  elm eval sft.yaml 'eval.tasks=[arc_easy,gsm8k]' eval.limit=200 --json
  elm eval sft.yaml eval.baseline=HuggingFaceTB/SmolLM2-135M eval.require.perplexity.perplexity='< baseline'
  elm eval sft.yaml -m quantization=none,int8,nf4
"""

import math
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from elm.cli.arguments import add_model, add_multirun, is_on_command_line, meant_model, output_argument
from elm.cli.sweep import JobScore, SweptCommand, run_sweep
from elm.cli.sweep.scores import chosen_score, require_eval_metric
from elm.config import RunConfig
from elm.config.document import COMMAND_LINE, Document
from elm.config.schema.run import SweepConfig
from elm.console import notice
from elm.errors import ConfigError, DataError, GateError
from elm.evaluate import Evaluation
from elm.evaluate.tables import describe_samples, metrics_table
from elm.load import compose_run, validate_run
from elm.outputs import require_new_file
from elm.provenance import PIPELINE_FILE, RUN_FILE
from elm.runs.folder import SWEEP_FILE


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    add_multirun(parser)
    parser.add_argument("--json", action="store_true", help="print JSON that maps each task to its metrics")
    parser.add_argument(
        "--out", type=output_argument, metavar="FILE", help="save that JSON in a new file, and every sample beside it"
    )


def run(arguments: Namespace) -> int | None:
    out = arguments.out
    if arguments.multirun:
        if arguments.json or out:
            raise ConfigError("-m takes neither --json nor --out. It saves sweep.json, and eval.json for each job.")
        return run_sweep(EvalCommand(arguments.config, arguments.base), arguments.overrides)
    if out:
        require_new_file(out)
    evaluation = _evaluate(arguments.config, arguments.overrides, arguments.base)
    from elm.parallel.hosts import is_primary

    if is_primary():
        if answers := describe_samples(evaluation):
            notice(answers)
        try:
            print(evaluation.as_json(brief=True).strip() if arguments.json else metrics_table(evaluation), flush=True)
        finally:  # The reader of stdout may have gone.
            if out:
                evaluation.save(out)
    for verdict in evaluation.gate:
        if verdict.passed:
            notice(verdict.sentence)
    _require_passed(evaluation)
    return None


def _require_passed(evaluation: Evaluation) -> None:
    if evaluation.failures:
        raise GateError("\n".join(["The model fails eval.require.", *evaluation.failures]))


def _compose(config: str, overrides: Sequence[str]) -> Document:
    """A run's config writes the default `eval.tasks` out, which must not keep `eval.rewards` from choosing them."""
    document = compose_run(config, overrides)
    section, is_of_run = document.tree.get("eval"), document.folder and (document.folder / RUN_FILE).is_file()
    is_stored = is_of_run and document.origin(("eval", "tasks")) != COMMAND_LINE
    if is_stored and isinstance(section, dict) and section.get("rewards") and section.get("tasks") == ["perplexity"]:
        del section["tasks"]
    return document


def _evaluate(config: str, overrides: Sequence[str], base: bool) -> Evaluation:
    document = _compose(config, overrides)
    with document.locating_errors():
        settings = meant_model(document, validate_run(document), base=base)
        from elm.builders.evaluation import resolve_evaluation

        return resolve_evaluation(settings).run()


@dataclass(frozen=True)
class EvalCommand(SweptCommand[RunConfig]):
    """`elm eval` as the command of a sweep."""

    config: str
    base: bool
    schema = RunConfig

    def compose(self, overrides: Sequence[str]) -> Document:
        return _compose(self.config, overrides)

    def load(self, overrides: Sequence[str]) -> RunConfig:
        document = self.compose(overrides)
        with document.locating_errors():
            config = validate_run(document)
            sweep = config.sweep
            if config.pipeline is not None or (config.data.train is not None and "." not in sweep.metric):
                # The file's section is meant for elm run or elm train.
                sweep = SweepConfig(**{key: one for key, one in sweep if is_on_command_line(document, "sweep", key)})
            if sweep.pruner:
                raise ConfigError("stops training, and elm eval does not train.", "sweep.pruner")
            if sweep.metric != "auto":
                require_eval_metric(sweep.metric, config.eval)
        return config.replace(sweep=sweep)

    def root(self, config: RunConfig) -> Path:
        return Path(f"{config.trainer.save_directory}-eval")

    def inputs(self, config: RunConfig) -> list[str]:
        folder = Path(config.trainer.save_directory)
        return ["--base"] if self.base else [str(folder / name) for name in (RUN_FILE, SWEEP_FILE, PIPELINE_FILE)]

    def run(self, overrides: Sequence[str], folder: Path) -> JobScore:
        evaluation = _evaluate(self.config, overrides, self.base)
        from elm.parallel.hosts import is_primary

        if is_primary():
            evaluation.write(folder, brief=True)
        _require_passed(evaluation)
        first = next(filter(None, evaluation.results.values()))
        score = chosen_score(self.load(overrides).sweep, {**first, **evaluation.metrics}, next(iter(first)))
        if math.isnan(score.value):
            raise DataError(f"{score.metric} has no score, so this job cannot be ranked.")
        return score
