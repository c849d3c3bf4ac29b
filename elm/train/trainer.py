"""A run, from its last checkpoint to the exported result."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import yaml

from elm.config import TrainerConfig
from elm.console import notice, warn
from elm.data import Datasets
from elm.errors import CheckpointError, ConfigError, TrainingError
from elm.models.base import Model
from elm.outputs import require_replaceable
from elm.parallel.hosts import held_by_primary, on_primary, wait_for_all
from elm.report import read_metrics
from elm.runs.folder import RESULT_FOLDERS, RunDirectory, RunSettings
from elm.runs.identity import check_identity, warn_of_unchecked_tokens
from elm.runs.steps import damaged_file, set_damaged_steps_aside
from elm.runs.store import open_store, restore_weights
from elm.train.auxiliary import AuxiliaryModels
from elm.train.batch_source import RepeatedSource
from elm.train.best import BestTracker
from elm.train.evaluation import Evaluation, Evaluator
from elm.train.learner import Learner
from elm.train.loop import Callback, Loop, deferred_interrupts
from elm.train.microbatches import local_rows
from elm.train.monitor import log_in_to_wandb, monitoring, rewind_metrics
from elm.train.objectives.base import Objective, StepContext
from elm.train.schedule import Schedule


@dataclass(frozen=True)
class TrainResult:
    """What `Trainer.train` returns: the last step, its loss, and the folders of the run and its model.

    Example:
        result = elm.build_trainer("sft.yaml").train()
        engine = elm.build_engine(result.model)
    """

    step: int
    loss: float
    eval_loss: float | None
    """The exported model's loss on `data.eval`, or None if it was not evaluated."""
    directory: Path
    best_step: int | None = None
    """With `keep_best`, the step that was exported."""

    @property
    def model(self) -> Path:
        """The folder of the trained model: `model/`, or with `save_merged: false`, `adapter/`."""
        return RunDirectory(self.directory).result


class Outcome(NamedTuple):
    """The weights that a run ends with."""

    model: Model
    step: int
    confusion: list[list[int]] | None


@dataclass
class Trainer:
    """A checked run, as `elm.build_trainer` returns it. Weights load on first use, so a finished run never loads them.

    Example:
        trainer = elm.build_trainer("sft.yaml")
        before = trainer.evaluate()["eval_loss"]
        result = trainer.train()
        print(before, result.eval_loss, result.model)
    """

    _config: TrainerConfig
    _objective: Objective
    _datasets: Datasets
    _directory: RunDirectory
    _settings: RunSettings
    _load_model: Callable[[bool], Model]
    """Its argument says whether the run is finished."""
    _load_auxiliary: Callable[[Model], AuxiliaryModels]
    _write_start: Callable[[Model], None]
    _write_results: Callable[[Outcome], None]
    _callbacks: Sequence[Callback] = ()
    _has_trained: bool = field(default=False, init=False)

    @cached_property
    def model(self) -> Model:
        """The model that `train` changes in place. If the run had finished before, this is its result."""
        return self._load_model(self._is_finished())

    @property
    def total_steps(self) -> int:
        """The number of optimizer steps in the whole run, unless it stops early."""
        return self._schedule.total_steps

    @property
    def metric_names(self) -> list[str]:
        """The metrics of the objective that the run logs. The first is the one that ranks it."""
        config, names = self._config, ["loss", *self._objective.metrics]
        held_out = [] if self._datasets.eval is None else [f"eval_{name}" for name in names]
        first = config.keep_best or f"{'eval_' if held_out else ''}{config.objective_defaults.metric}"
        return list(dict.fromkeys([first, *held_out, *names]))

    def evaluate(self) -> dict[str, float]:
        """Return the `eval_` metrics of the current weights. It raises `ConfigError` without evaluation data."""
        if self._datasets.eval is None:
            raise ConfigError(
                "is not set, and no eval_dataset was given, so there is nothing to evaluate.", "data.eval"
            )
        return self._evaluator(self._datasets.eval).metrics

    def train(self) -> TrainResult:
        """Train or resume the run in `trainer.save_directory`, and export its result. A finished run does nothing.

        On SIGINT or SIGTERM it saves a checkpoint, and then raises KeyboardInterrupt.
        """
        directory = self._directory
        with held_by_primary(directory.claimed()):
            on_primary(partial(check_identity, directory, self._settings.identity))
            if self._is_finished():
                step, kept = directory.exported_step, directory.record.get("best_step")
                on_primary(self._check_finished)
                remedy = "early_stopping_patience" if step < self.total_steps else "step or epoch count"
                notice(f"{directory.path} is finished at step {step}. A higher {remedy} extends it.")
            else:
                on_primary(self._check_stored)
                self._check_resumable()
                step, evaluations = self._fit()
                self._check_rewarded(step)
                kept = self._restore_best(step) if self._config.keep_best else None
                outcome = Outcome(self.model, kept or step, self._confusion(evaluations.get(kept or step)))
                del self._evaluator  # This frees the auxiliary models, which leaves room for the export.
                self._write_results(outcome)
                on_primary(partial(directory.finish, step, kept))
        # A run that is ended at the step where it was stopped may have logged nothing.
        last, exported = ([{}, *read_metrics(directory.metrics, end)][-1] for end in (step, kept or step))
        eval_loss = exported.get("eval_loss") if exported.get("step") else None
        return TrainResult(step, last.get("loss", math.nan), eval_loss, directory.path, kept)

    @property
    def _schedule(self) -> Schedule:
        return Schedule.of(self._config, self._datasets.train)

    @cached_property
    def _evaluator(self) -> Evaluator:
        return Evaluator(self._objective, StepContext(self.model, self._load_auxiliary(self.model), self._config))

    def _last_step(self) -> int:
        """Return the step at which the run ends, as far as that is known."""
        if self._config.early_stopping_patience is None:
            return self.total_steps
        best = BestTracker(self._config, self._directory.history)
        return max(best.values) if best.is_out_of_patience else self.total_steps

    def _is_finished(self) -> bool:
        return self._directory.is_finished(self._config, self._last_step())

    def _check_finished(self) -> None:
        if missing := self._directory.missing_results(self._config):
            raise CheckpointError(f"{missing[0]} has gone, and the run has no checkpoint to export it from.")
        self._directory.check_results()
        if self._directory.record.get("is_extending"):  # The extension was given up before it saved anything.
            self._directory.update(is_extending=False)

    def _check_stored(self) -> None:
        directory = self._directory
        for name in RESULT_FOLDERS:
            require_replaceable(directory.path / name)
        if (missing := directory.missing_results(self._config)) and directory.exported_step >= self._last_step():
            notice(f"{missing[0]} has no weights, so it is exported from the checkpoint.")
        set_damaged_steps_aside(directory.checkpoints)

    def _check_resumable(self) -> None:
        path, saved = self._directory.path, self._directory.saved_step
        if self._directory.exported_step and not saved:
            raise TrainingError(f"{path} has a model but no checkpoint to extend. Choose another save_directory.")
        if saved > self.total_steps:
            raise TrainingError(f"{path} is at step {saved} already, beyond the {self.total_steps} steps asked for.")

    def _fit(self) -> tuple[int, dict[int, Evaluation]]:
        config, directory, datasets = self._config, self._directory, self._datasets
        if "wandb" in config.trackers:
            on_primary(partial(log_in_to_wandb, config.wandb))  # Before the weights load.
        if self._has_trained and not directory.saved_step:
            # An earlier call changed the weights, but left no checkpoint to resume from.
            for name in ("model", "_evaluator"):
                vars(self).pop(name, None)
        evaluator, self._has_trained = self._evaluator, True
        learner = Learner(self.model, self._objective, config, evaluator.constants)
        source = RepeatedSource(self._objective.source(evaluator.context, datasets.train), config.num_iterations or 1)
        step = directory.saved_step
        checkpoint = directory.checkpoints / str(step)
        warn_of_unchecked_tokens(directory)
        on_primary(partial(directory.begin, self._settings))
        if 0 < directory.exported_step < self._last_step():
            on_primary(partial(directory.update, is_extending=True))
        if not self._objective.prepares:
            datasets.train.read_only(partial(local_rows, config=config, model=self.model))
        if not step:
            self._write_start(self.model)
        with (
            deferred_interrupts() as interrupted,
            open_store(directory.checkpoints, config.save_total_limit) as store,
        ):
            store.prepare_to_save()
            if step:
                notice(f"Resuming {directory.path} from step {step}.")
                learner.restore(store, step)
                source.seek(step, checkpoint)
            else:
                learner.start()
            on_primary(partial(rewind_metrics, directory.metrics, checkpoint / directory.metrics.name, step))
            best = BestTracker(config, directory.history)
            evaluate = None if datasets.eval is None else partial(evaluator, datasets.eval)
            settings = yaml.safe_load(self._settings.yaml)
            with monitoring(directory.metrics, step, self.total_steps, config.trackers, settings) as monitor:
                loop = Loop(self._schedule, source, learner, evaluate, best, self._callbacks, directory, store, monitor)
                step, has_ended = loop.run(step, interrupted)
        if not has_ended:
            notice(f"Stopped at step {step}. Run the same command to resume.")
            raise KeyboardInterrupt
        return step, loop.evaluations

    def _check_rewarded(self, step: int) -> None:
        rewards = {line["reward"] for line in read_metrics(self._directory.metrics, step) if "reward" in line}
        if rewards == {None}:
            raise TrainingError("Every reward gave None for every answer, so nothing was learned. No model is saved.")

    def _restore_best(self, last: int) -> int:
        """Give the model the weights of the best checkpoint, and return its step."""
        wait_for_all()  # The first host has put the last checkpoint in place.
        folder, best = self._directory.checkpoints, BestTracker(self._config, self._directory.history)
        step = next((step for step in best.ranking if step == last or damaged_file(folder / str(step)) is None), last)
        if best.step not in (None, step):
            warn(f"{best.metric} was best at step {best.step}, whose checkpoint is damaged or has gone.")
        if (value := best.values.get(step)) is not None:
            notice(f"Keeping step {step}, where {best.metric} was {value:.5g}.")
            if best.is_worse_than_start(step):
                warn(f"{best.metric} was better before training: {best.values[0]:.5g}.")
        if step != last:
            with open_store(folder, None) as store:
                restore_weights(self.model, self._config, store, step)
        return step

    def _confusion(self, known: Evaluation | None) -> list[list[int]] | None:
        if known is None and self._datasets.eval is not None and self._objective.has_confusion:
            known = self._evaluator(self._datasets.eval)
        return known.confusion if known else None
