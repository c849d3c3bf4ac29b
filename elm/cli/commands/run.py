"""Run the stages of a pipeline that are not up to date, in order.

A stage runs again when its settings, its inputs' content, the user's code or its result have changed, and its earlier
result is kept. The same command resumes a pipeline that was stopped. A failed `eval.require` exits with 3.

examples:
  elm run support.yaml
  elm run support.yaml --until sft stages.sft.trainer.seed=1
  elm run support.yaml -m stages.dpo.trainer.beta=0.1,0.3
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from elm.cli.arguments import add_config, add_multirun
from elm.cli.sweep import JobScore, SweptCommand, run_sweep
from elm.cli.sweep.scores import chosen_score, require_eval_metric
from elm.config.document import Document
from elm.config.pipeline import Pipeline, has_stages, read_pipeline
from elm.config.schema.stages import PipelineConfig
from elm.config.validation import suggestion
from elm.console import columns, console
from elm.errors import ConfigError, GateError
from elm.files import checksum
from elm.load import compose_run
from elm.runs.folder import last_model

if TYPE_CHECKING:
    from elm.pipeline.runner import Entry

_SHOWN = ("answers", "kept")


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    add_multirun(parser)
    parser.add_argument("--until", metavar="NAME", help="stop after this stage")


def run(arguments: Namespace) -> int | None:
    from elm.pipeline import runner

    if arguments.multirun:
        return run_sweep(RunCommand(arguments.config, arguments.until), arguments.overrides)
    try:
        _print(runner.run(arguments.config, *arguments.overrides, until=arguments.until))
    except GateError as error:
        _print(error.stages)
        raise
    return None


def _print(entries: list["Entry"]) -> None:
    def figures(metrics: dict[str, Any]) -> str:
        names = [name for name in _SHOWN if name in metrics] or list(metrics)[:1]
        return ", ".join(
            f"{name} {metrics[name]:,{'.6g' if metrics[name] % 1 else '.0f'}}"
            for name in names
            if metrics[name] is not None
        )

    rows = [
        [entry["name"], entry["status"], f"{entry['seconds']:,.1f}", figures(entry["metrics"]), entry["output"] or ""]
        for entry in entries
    ]
    if rows and not console.quiet:  # Only the first host prints.
        print(columns([["stage", "status", "seconds", "figures", "output"], *rows]))


@dataclass(frozen=True)
class RunCommand(SweptCommand[Pipeline]):
    """`elm run` as the command of a sweep. The jobs share each stage that has the same settings and inputs."""

    config: str
    until: str | None
    schema = PipelineConfig
    checks_results = True

    def compose(self, overrides: Sequence[str]) -> Document:
        return compose_run(self.config, overrides)

    def load(self, overrides: Sequence[str]) -> Pipeline:
        from elm.pipeline.check import check_quickly
        from elm.pipeline.runner import Runner

        if not has_stages(document := self.compose(overrides)):
            raise ConfigError(
                "elm run -m sweeps a file with `stages`. Write the actions as stages, or use elm train -m."
            )
        pipeline = read_pipeline(document)
        stages = Runner(pipeline, self.until, pipeline.folder).stages
        check_quickly(stages)
        with document.locating_errors():
            _check_metric(pipeline.defaults.sweep.metric, {stage.name: stage.config() for stage in stages})
        return pipeline

    def root(self, config: Pipeline) -> Path:
        return config.folder

    def fingerprint(self, config: Pipeline) -> str:
        from elm.pipeline.settings import settings_of

        settings = [settings_of(stage, stage.config()) for stage in config.stages]
        return checksum([config.defaults.sweep.model_dump(), settings])

    def run(self, overrides: Sequence[str], folder: Path) -> JobScore:
        from elm.cli.sweep.pruning import pruning_callback
        from elm.pipeline.runner import Runner

        document = self.compose(overrides)
        with document.locating_errors():
            pipeline = read_pipeline(document).in_folder(folder)
            sweep = pipeline.defaults.sweep
            watchers = [lambda stage, trainer: pruning_callback(sweep, trainer, folder, stage.name)]
            entries = Runner(pipeline, self.until, folder.parent, watchers if sweep.pruner else ()).run()
        model = last_model(entries, folder)
        # A later stage's metric wins over an earlier one's of the same name.
        metrics = {name: value for entry in entries for name, value in entry["metrics"].items()}
        metrics |= {f"{entry['name']}.{name}": value for entry in entries for name, value in entry["metrics"].items()}
        return chosen_score(sweep, metrics, _default_metric(entries), model)


def _default_metric(entries: list["Entry"]) -> str:
    """The first metric of the last evaluation, or else of the last training. Without either, jobs are not ranked."""
    for kind in ("eval", "train"):
        if scored := [entry for entry in entries if entry["run"] == kind and entry["metrics"]]:
            return f"{scored[-1]['name']}.{next(iter(scored[-1]['metrics']))}"
    return ""


def _check_metric(metric: str, stages: dict[str, Any]) -> None:
    """Refuse a metric of a stage or a task that the pipeline lacks. The rest is known only when a job has run."""
    first, dot, rest = metric.partition(".")
    if first in stages and stages[first].run == "eval" and dot:
        require_eval_metric(rest, stages[first].eval)
    evaluations = [config for config in stages.values() if config.run == "eval"]
    known = {*stages, *(task for config in evaluations for task in config.eval.tasks)}
    if dot and first not in known and (hint := suggestion(first, known)):
        raise ConfigError(f"begins with {first}, which is neither a stage nor a task.{hint}", "sweep.metric")
