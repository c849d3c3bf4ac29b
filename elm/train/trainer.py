"""The training loop, from the last checkpoint to the exported result."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from threading import Event

import jax
import numpy as np
import yaml

from elm.checkpoint.run_store import RunStore, open_store
from elm.checkpoint.steps import set_damaged_steps_aside
from elm.config import TrainerConfig
from elm.console import notice
from elm.data import Batch, Batches, Datasets
from elm.errors import CheckpointError, TrainingError
from elm.models.base import Model
from elm.parallel.hardware import device_memory
from elm.parallel.heap import keeping_freed_memory
from elm.parallel.hosts import held_by_primary, on_any_host, on_primary
from elm.report.metrics import read_metrics
from elm.train.companions import Companions
from elm.train.flops import utilization
from elm.train.interrupts import deferred_interrupts
from elm.train.learner import Learner
from elm.train.microbatches import local_rows
from elm.train.monitor import Monitor, log_in_to_wandb, monitoring, rewind_metrics
from elm.train.objectives.base import Objective, Stage
from elm.train.optimizer import learning_rate
from elm.train.profiler import Profiler
from elm.train.results import check_results, require_unchanged_folders, result_checksums
from elm.train.run_directory import RunDirectory, RunSettings


@dataclass(frozen=True)
class TrainResult:
    step: int
    loss: float
    eval_loss: float | None
    directory: Path


def total_steps(config: TrainerConfig, batches: Batches) -> int:
    return config.max_training_steps or math.ceil(config.num_train_epochs * batches.steps_per_epoch)


@dataclass
class Trainer:
    """Made by `elm.build_trainer`. Weights load on first use, so a finished run never loads them."""

    _config: TrainerConfig
    _objective: Objective
    _datasets: Datasets
    _directory: RunDirectory
    _settings: RunSettings
    _load_model: Callable[[], Model]
    _load_companions: Callable[[Model], Companions]
    _write_results: Callable[[Model], None]

    @cached_property
    def model(self) -> Model:
        """The model that `train` changes in place. Of a run that was finished before, its result."""
        return self._load_model()

    @property
    def total_steps(self) -> int:
        return total_steps(self._config, self._datasets.train)

    def train(self) -> TrainResult:
        """Train or resume. On SIGINT or SIGTERM it saves, and then raises KeyboardInterrupt."""
        directory = self._directory
        with held_by_primary(directory.claimed(self._settings.identity)):
            if directory.is_finished(self.total_steps):
                step = directory.exported_step
                on_primary(self._check_finished)
                notice(f"{directory.path} is finished at step {step}. A higher step or epoch count extends it.")
            else:
                on_primary(self._check_stored)
                self._check_resumable()
                step = self._fit()
                self._write_results(self.model)
                on_primary(lambda: directory.update(exported_step=step, results=result_checksums(directory.path)))
        # A run that is ended at the step where it was stopped may have logged nothing.
        last = [{}, *read_metrics(directory.metrics, step)][-1]
        return TrainResult(step, last.get("loss", math.nan), last.get("eval_loss"), directory.path)

    def _check_finished(self) -> None:
        if missing := self._directory.missing_results:
            raise CheckpointError(f"{missing[0]} has gone, and the run has no checkpoint to export it from.")
        check_results(self._directory.path, self._directory.result_checksums)

    def _check_stored(self) -> None:
        directory = self._directory
        if directory.missing_results and directory.exported_step >= self.total_steps:
            require_unchanged_folders(directory.path, directory.result_checksums)
            notice(f"{directory.missing_results[0]} has gone, so it is exported again.")
        set_damaged_steps_aside(directory.checkpoints)

    def _check_resumable(self) -> None:
        path, saved = self._directory.path, self._directory.saved_step
        if self._directory.exported_step and not saved:
            raise TrainingError(f"{path} has a model and no checkpoint to extend. Choose another save_directory.")
        if saved > self.total_steps:
            raise TrainingError(f"{path} is at step {saved} already, beyond the {self.total_steps} steps asked for.")

    def _fit(self) -> int:
        if self._config.use_wandb:
            on_primary(log_in_to_wandb)  # Before the weights load.
        stage = Stage(self.model, self._load_companions(self.model), self._config)
        learner = Learner(self.model, self._objective, self._config, self._objective.constants(stage))
        step = self._directory.saved_step
        wandb_config = yaml.safe_load(self._settings.yaml) if self._config.use_wandb else None
        on_primary(partial(self._directory.begin, self._settings))
        if not self._objective.prepares:
            self._datasets.train.read_only(partial(local_rows, config=self._config, model=self.model))
        with (
            deferred_interrupts() as interrupted,
            open_store(self._directory.checkpoints, self._config.save_total_limit) as store,
        ):
            store.prepare_to_save()
            if step:
                notice(f"Resuming {self._directory.path} from step {step}.")
                learner.restore(store, step)
            else:
                learner.start()
            metrics = self._directory.metrics
            on_primary(partial(rewind_metrics, metrics, self._directory.checkpoints / str(step) / metrics.name, step))
            with monitoring(metrics, step, self.total_steps, wandb_config) as monitor:
                step = self._loop(learner, stage, store, monitor, step, interrupted)
        if step < self.total_steps:
            notice(f"Stopped at step {step}. Run the same command to resume.")
            raise KeyboardInterrupt
        return step

    def _loop(
        self, learner: Learner, stage: Stage, store: RunStore, monitor: Monitor, step: int, interrupted: Event
    ) -> int:
        config, batches = self._config, self._datasets.train
        first, device = step + 1, jax.local_devices()[0]
        tokens, positions, seconds = 0, 0.0, 0.0
        with (
            keeping_freed_memory(device.platform, device_memory(device)) as heap,
            Profiler(config.profile_steps, self._directory.path / "profile") as profiler,
        ):
            while step < self.total_steps:
                began = time.perf_counter()
                rate = learning_rate(config, step, self.total_steps)
                with profiler.step(step + 1):
                    batch, known = self._objective.prepare(stage, batches, step)
                    pending = learner.train(batch, step, rate)
                    step += 1
                    batches.prefetch(step)  # While the devices work.
                    metrics = {**self._objective.report(jax.device_get(pending)), **known}
                positions += metrics.pop("positions")
                tokens += int(metrics.pop("tokens"))
                heap.await_scratch()
                seconds += time.perf_counter() - began
                self._check_finite(step, metrics)
                if step == first:
                    # Compiling leaves blocks all over the heap, so later steps may find their scratch space elsewhere.
                    heap.release()

                monitor.show(step, metrics["loss"], tokens / seconds)
                metrics |= {"learning_rate": rate, "tokens_per_second": tokens / seconds}
                if self._datasets.eval is not None and self._is_due(step, config.evaluation_steps):
                    metrics |= self._evaluate(learner, stage, self._datasets.eval)
                if "eval_loss" in metrics or self._is_due(step, config.log_steps):
                    monitor.log(step, metrics | utilization(self.model, config, tokens, positions, seconds))
                    tokens, positions, seconds = 0, 0.0, 0.0
                stopping = on_any_host(interrupted.is_set())
                if stopping or self._is_due(step, config.save_steps):
                    self._check_weights(step, learner)
                    heap.release()
                    learner.save(store, step, {self._directory.metrics.name: self._directory.metrics.read_bytes()})
                if stopping:
                    break
        return step

    def _evaluate(self, learner: Learner, stage: Stage, batches: Batches) -> dict[str, float]:
        known: dict[str, float] = {}

        def prepared() -> Iterator[Batch]:
            for step in range(batches.steps_per_epoch):
                batch, means = self._objective.prepare(stage, batches, step)
                for name, mean in means.items():
                    known[name] = known.get(name, 0) + mean * len(batches.values(step)) / batches.summary.examples
                yield batch

        figures = learner.evaluate(prepared()) | known | self._objective.score_outputs(stage, batches)
        return {f"eval_{name}": value for name, value in figures.items()}

    def _is_due(self, step: int, period: int | None) -> bool:
        return step == self.total_steps or (period is not None and step % period == 0)

    def _check_finite(self, step: int, metrics: Mapping[str, float]) -> None:
        # An overflow in fp16 only skips the step, until no smaller scale can help.
        for name in ("loss",) if metrics.get("loss_scale", 0) > 1 else ("loss", "grad_norm"):
            if not math.isfinite(metrics[name]):
                raise self._divergence(f"The {name} became {metrics[name]} at step {step}")

    def _check_weights(self, step: int, learner: Learner) -> None:
        """A loss shows a ruinous update only one step later, and by then it would have replaced a good checkpoint."""
        if not learner.is_finite():
            raise self._divergence(f"Weights became NaN or infinite at step {step}")

    def _divergence(self, cause: str) -> TrainingError:
        fp16 = ", or use bf16 in place of fp16" if self.model.runtime.dtype == np.float16 else ""
        return TrainingError(f"{cause}. Earlier checkpoints stay. Lower trainer.learning_rate{fp16}.")
