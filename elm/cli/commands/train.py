"""Train a model, or resume the run in trainer.save_directory.

A finished run does nothing, and a higher step or epoch count extends it. Ctrl-C saves first.
The folder of the trained model is printed on stdout.

examples:
  elm train sft.yaml
  elm train HuggingFaceTB/SmolLM2-135M-Instruct data.train=chats.jsonl trainer=lora
  elm train sft.yaml -m trainer.learning_rate=1e-4,3e-4 quantization=none,nf4
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from elm.builders import build_trainer
from elm.cli.arguments import add_config, add_multirun, open_config
from elm.cli.sweep import JobScore, SweptCommand, run_sweep
from elm.cli.sweep.pruning import pruning_callback
from elm.cli.sweep.scores import chosen_score, require_metric
from elm.config import ModelConfig, RunConfig
from elm.config.document import Document
from elm.config.pipeline import has_stages
from elm.config.validation import validate
from elm.errors import ConfigError, TrainingError
from elm.load import compose_run
from elm.runs.folder import RunDirectory, run_of_model
from elm.train.best import run_score

_SPEED_METRICS = ("tokens_per_second", "tflops_per_device", "mfu")


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    add_multirun(parser)
    parser.add_argument("--restart", action="store_true", help="move the folder's run aside, and start anew")


def run(arguments: Namespace) -> int | None:
    if arguments.multirun:
        if arguments.restart:
            raise ConfigError("--restart is for a single run. Give the sweep another trainer.save_directory.")
        return run_sweep(TrainCommand(arguments.config), arguments.overrides)
    with open_config(arguments.config, arguments.overrides) as config:
        if arguments.restart:
            _move_run_aside(config)
        result = build_trainer(config).train()
    from elm.parallel.hosts import is_primary

    if is_primary():
        print(result.model)
    return None


def _move_run_aside(config: RunConfig) -> None:
    from elm.builders.inputs import check_files, check_training_inputs
    from elm.builders.mesh import start_backend
    from elm.parallel.hosts import on_primary

    folder = Path(config.trainer.save_directory)
    for name, section in config:
        if isinstance(section, ModelConfig) and (run := run_of_model(section)) and run.resolve() == folder.resolve():
            raise ConfigError("is in the run that --restart would move. Choose another trainer.save_directory.", name)
    check_files(config)
    check_training_inputs(config)
    start_backend(config.sharding)
    on_primary(RunDirectory(folder).move_aside)


@dataclass(frozen=True)
class TrainCommand(SweptCommand[RunConfig]):
    """`elm train` as the command of a sweep."""

    config: str
    schema = RunConfig

    def compose(self, overrides: Sequence[str]) -> Document:
        return compose_run(self.config, overrides)

    def load(self, overrides: Sequence[str]) -> RunConfig:
        if has_stages(document := self.compose(overrides)):
            raise ConfigError("This config has stages. Sweep it with `elm run -m`.")
        return validate(document, RunConfig)

    def root(self, config: RunConfig) -> Path:
        return Path(config.trainer.save_directory)

    def for_winner(self, config: RunConfig) -> tuple[str, ...]:
        merges = config.trainer.lora is not None and "save_merged" not in config.trainer.model_fields_set
        return ("trainer.save_merged=true",) if merges else ()

    def run(self, overrides: Sequence[str], folder: Path) -> JobScore:
        from elm.report import latest_metrics, read_metrics

        with open_config(self.config, overrides) as config:
            settings = {"save_directory": str(folder)} | ({"save_merged": False} if self.for_winner(config) else {})
            trainer = config.trainer.replace(**settings)
            sweep, callbacks = config.sweep, list[Any]()
            built = build_trainer(config.replace(trainer=trainer), callbacks=callbacks)
            if sweep.metric != "auto":
                require_metric(sweep.metric, [*built.metric_names, *_SPEED_METRICS])
            callbacks += [pruning_callback(sweep, built, folder)] if sweep.pruner else []
            result = built.train()
        lines = read_metrics(folder / "metrics.jsonl", result.best_step or result.step)
        score = run_score(trainer, lines)
        if score is None:
            raise TrainingError(f"{folder} has logged no metric to rank it by.")
        # Accuracies on few pairs are often equal. Divided by `beta`, margins compare.
        margin = lines[-1].get("eval_margin", lines[-1].get("margin")) or 0.0
        tiebreak = margin / (trainer.objective_settings.get("beta") or 1)
        last = latest_metrics(lines)
        return replace(chosen_score(sweep, last, score.name, result.model), tiebreak=tiebreak)
