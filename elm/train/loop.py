"""The steps of a run, with its evaluations, logs and checkpoints."""

import json
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from threading import Event

import jax
import numpy as np

from elm.console import notice
from elm.errors import TrainingError
from elm.parallel.hardware import device_memory
from elm.parallel.heap import keeping_freed_memory
from elm.parallel.hosts import on_any_host
from elm.runs.folder import RunDirectory
from elm.runs.store import RunStore
from elm.train.batch_source import BatchSource
from elm.train.best import BestTracker
from elm.train.costs import utilization
from elm.train.evaluation import Evaluation, Means
from elm.train.learner import Learner
from elm.train.monitor import Monitor, Profiler
from elm.train.schedule import Schedule

Callback = Callable[[int, dict[str, float]], bool | None]
"""It is called with each finished step and its metrics, and returns True to end the run."""
_UNLOGGED = "unlogged.json"
"""The file in a checkpoint that holds the sums of the metrics since the last line of the log."""


@contextmanager
def deferred_interrupts() -> Iterator[threading.Event]:
    """Turn SIGINT and SIGTERM into an event. A second SIGINT stops at once."""
    asked = threading.Event()

    def defer(number: int, _: object) -> None:
        if asked.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        asked.set()
        # The console is not safe to use from a handler.
        os.write(2, b"\nSaving after this step. Press Ctrl-C again to stop at once.\n")

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, defer) for number in numbers}
    try:
        yield asked
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@dataclass
class Loop:
    schedule: Schedule
    source: BatchSource
    learner: Learner
    evaluate: Callable[[], Evaluation] | None
    best: BestTracker
    callbacks: Sequence[Callback]
    directory: RunDirectory
    store: RunStore
    monitor: Monitor
    evaluations: dict[int, Evaluation] = field(default_factory=dict)

    def run(self, step: int, interrupted: Event) -> tuple[int, bool]:
        """Continue after `step`. Return the last step, and whether the run finished."""
        schedule, config = self.schedule, self.schedule.config
        first, device = step + 1, jax.local_devices()[0]
        tokens, positions, seconds = 0, 0.0, 0.0
        stored = self.directory.checkpoints / str(step) / _UNLOGGED
        interval = Means(json.loads(stored.read_bytes()) if step and stored.exists() else {})
        if step == 0 and (start := self._evaluate(0)):
            self.monitor.log(0, start)
        ends, stopping = step >= schedule.total_steps or self.best.is_out_of_patience, False
        with (
            keeping_freed_memory(device.platform, device_memory(device)) as heap,
            Profiler(config.profile_steps, self.directory.path / "profile") as profiler,
        ):
            while not (ends or stopping):
                began = time.perf_counter()
                rate = schedule.learning_rate(step)
                with profiler.step(step + 1):
                    metrics = self._train(step, rate)
                step += 1
                positions += metrics.pop("positions")
                tokens += int(metrics.pop("tokens"))
                heap.await_scratch()
                seconds += time.perf_counter() - began
                self._check_finite(step, metrics)
                interval.add({name: value for name, value in metrics.items() if name != "loss_scale"})
                if step == first:
                    # Compiling leaves blocks all over the heap, so later steps may find their scratch space elsewhere.
                    heap.release()

                self.monitor.show(step, metrics["loss"], tokens / seconds)
                metrics |= {"learning_rate": rate, "tokens_per_second": tokens / seconds}
                ends = self._end_step(step, metrics)
                if ends or step in self.evaluations or schedule.logs(step):
                    speed = utilization(self.learner.model, config, tokens, positions, seconds)
                    self.monitor.log(step, metrics | interval.values() | speed)
                    tokens, positions, seconds, interval = 0, 0.0, 0.0, Means()
                stopping = on_any_host(interrupted.is_set())
                best = self.best.step if config.keep_best else None
                if ends or stopping or step == best or schedule.saves(step):
                    # The loss shows a NaN update only a step later, when a good checkpoint may have been replaced.
                    if not self.learner.is_finite():
                        raise self._divergence(f"Weights became NaN or infinite at step {step}")
                    heap.release()
                    self._save(step, best, interval)
        return step, ends

    def _train(self, step: int, rate: float) -> dict[str, float]:
        batch, known = self.source.next()
        pending = self.learner.train(batch, step, rate)
        self.source.prefetch()  # While the devices work.
        return {**self.learner.objective.report(jax.device_get(pending)), **known}

    def _end_step(self, step: int, metrics: dict[str, float]) -> bool:
        """Evaluate if that is due, call the callbacks, and return whether this step is the last."""
        if self.schedule.evaluates(step):
            metrics |= self._evaluate(step)
        answers = [callback(step, dict(metrics)) for callback in self.callbacks]
        if step == self.schedule.total_steps:
            return True
        if self.best.is_out_of_patience:
            notice(f"Stopping early at step {step}: {self.best.metric} has not improved since step {self.best.step}.")
            return True
        if answers and on_any_host(any(isinstance(answer, bool | np.bool_) and answer for answer in answers)):
            notice(f"A callback ended the run at step {step}.")
            metrics |= {} if step in self.evaluations else self._evaluate(step)
            return True
        return False

    def _evaluate(self, step: int) -> dict[str, float]:
        if self.evaluate is None:
            return {}
        self.evaluations[step] = self.evaluate()
        metrics = self.evaluations[step].metrics
        if self.best.metric not in metrics:
            raise TrainingError(f"trainer.keep_best is {self.best.metric}, but this run logs {', '.join(metrics)}.")
        self.best.add(step, metrics)
        return metrics

    def _save(self, step: int, best: int | None, interval: Means) -> None:
        files = {self.directory.metrics.name: self.directory.metrics.read_bytes(), **self.source.position()}
        if interval.totals:
            files[_UNLOGGED] = json.dumps(interval.totals).encode()
        self.learner.save(self.store, step, files, best)

    def _check_finite(self, step: int, metrics: Mapping[str, float]) -> None:
        # An overflow in fp16 only skips the step, until no smaller scale can help.
        for name in ("loss",) if metrics.get("loss_scale", 0) > 1 else ("loss", "grad_norm"):
            if not math.isfinite(metrics[name]):
                raise self._divergence(f"The {name} became {metrics[name]} at step {step}")

    def _divergence(self, cause: str) -> TrainingError:
        fp16 = ", or use bf16 in place of fp16" if self.learner.model.runtime.dtype == np.float16 else ""
        return TrainingError(f"{cause}. Earlier checkpoints stay. Lower trainer.learning_rate{fp16}.")
