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
from dataclasses import dataclass
from pathlib import Path

from elm.builders import build_trainer
from elm.cli.arguments import add_config, add_multirun, open_config
from elm.cli.sweep import JobScore, SweptCommand, run_sweep
from elm.config import RunConfig
from elm.config.document import Document
from elm.errors import TrainingError
from elm.load import compose_run
from elm.train.best import run_score


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    add_multirun(parser)


def run(arguments: Namespace) -> int | None:
    if arguments.multirun:
        return run_sweep(TrainCommand(arguments.config), arguments.overrides)
    with open_config(arguments.config, arguments.overrides) as config:
        train_model(config)
    return None


def train_model(config: RunConfig) -> Path:
    """Train, print the model's folder on the first host, and return the run's folder."""
    result = build_trainer(config).train()
    from elm.parallel.hosts import is_primary

    if is_primary():
        print(result.model)
    return result.directory


@dataclass(frozen=True)
class TrainCommand(SweptCommand[RunConfig]):
    """`elm train` as the command of a sweep."""

    config: str
    schema = RunConfig

    def compose(self, overrides: Sequence[str]) -> Document:
        return compose_run(self.config, overrides)

    def root(self, config: RunConfig) -> Path:
        return Path(config.trainer.save_directory)

    def for_winner(self, config: RunConfig) -> tuple[str, ...]:
        merges = config.trainer.lora is not None and "save_merged" not in config.trainer.model_fields_set
        return ("trainer.save_merged=true",) if merges else ()

    def run(self, overrides: Sequence[str], folder: Path) -> JobScore:
        from elm.report import read_metrics

        with open_config(self.config, overrides) as config:
            settings = {"save_directory": str(folder)} | ({"save_merged": False} if self.for_winner(config) else {})
            trainer = config.trainer.replace(**settings)
            result = build_trainer(config.replace(trainer=trainer)).train()
        lines = read_metrics(folder / "metrics.jsonl", result.best_step or result.step)
        score = run_score(trainer, lines)
        if score is None:
            raise TrainingError(f"{folder} has logged no metric to rank it by.")
        # Accuracies on few pairs are often equal. Divided by `beta`, margins compare.
        margin = lines[-1].get("eval_margin", lines[-1].get("margin")) or 0.0
        tiebreak = margin / (trainer.objective_settings.get("beta") or 1)
        return JobScore(*score, model=str(result.model), tiebreak=tiebreak)
