"""Where a run's metrics go: the progress bar, `metrics.jsonl`, wandb and TensorBoard."""

import json
import math
import os
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import jax
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from elm.config.schema.trainer import WandbConfig
from elm.console import console, notice, warn
from elm.errors import ConfigError, TrainingError
from elm.files import write_text
from elm.parallel.hosts import is_primary
from elm.report import read_metrics

Tracker = Callable[[dict[str, float], int], None]


class Profiler(ExitStack):
    """Profiles `trainer.profile_steps`. Consecutive steps share a trace, which ends when the context does."""

    def __init__(self, steps: tuple[int, ...], folder: Path) -> None:
        super().__init__()
        self._steps, self._folder, self._tracing = steps, folder, False

    @contextmanager
    def step(self, step: int) -> Iterator[None]:
        if step in self._steps and not self._tracing:
            self.callback(notice, f"Wrote a profile. View it with `xprof {self._folder}`.")
            self.enter_context(jax.profiler.trace(self._folder))
            self._tracing = True
        with jax.profiler.StepTraceAnnotation("train", step_num=step):
            yield
        if step + 1 not in self._steps:
            self.close()
            self._tracing = False


def rewind_metrics(path: Path, saved: Path, step: int) -> None:
    """Drop the metrics after `step`. `saved` is the checkpoint's copy of the file, which version 1 lacks."""
    if not step:
        return write_text(path, "")
    if not saved.exists():
        return write_text(path, "".join(json.dumps(line) + "\n" for line in read_metrics(path, step)))
    if not path.exists() or not path.read_bytes().startswith(saved.read_bytes()):
        warn(f"{path} is damaged or has gone, and is restored from the checkpoint.")
    write_text(path, saved.read_text())


class Monitor:
    def __init__(self, path: Path, progress: Progress, trackers: Sequence[Tracker]) -> None:
        self._path, self._progress, self._trackers = path, progress, trackers

    def show(self, step: int, loss: float, tokens_per_second: float) -> None:
        text = f"loss {loss:.4f}  {tokens_per_second:,.0f} tokens/s"
        self._progress.update(self._progress.task_ids[0], completed=step, description=text)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        if not is_primary():
            return
        # JSON has no infinity, and that is the gradient norm of a step that fp16 skipped.
        line = {"step": step} | {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        try:
            with self._path.open("a") as file:
                file.write(json.dumps(line) + "\n")
        except OSError as error:
            raise TrainingError(
                f"Could not write {self._path}: {error.strerror}. The last checkpoint stays."
            ) from error
        for tracker in self._trackers:
            tracker(dict(metrics), step)
        if not console.is_terminal or "eval_loss" in metrics:
            task = self._progress.tasks[0]
            values = "  ".join(f"{name} {value:.5g}" for name, value in metrics.items() if name != "tflops_per_device")
            left = f"  {task.time_remaining:.0f} s left" if task.time_remaining else ""
            notice(f"step {step}/{task.total}  {values}{left}")


@contextmanager
def monitoring(
    path: Path, step: int, total_steps: int, names: Collection[str], config: dict[str, Any]
) -> Iterator[Monitor]:
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
    progress = Progress(*columns, console=console, disable=not console.is_terminal, speed_estimate_period=600)
    progress.add_task("compiling", total=total_steps, completed=step)
    with ExitStack() as stack:
        trackers: list[Tracker] = []
        if "wandb" in names and is_primary():
            trackers.append(stack.enter_context(_start_wandb(path.parent, step, config)).log)
        if "tensorboard" in names and is_primary():
            trackers.append(stack.enter_context(_tensorboard(path.parent / "tensorboard", step)))
        yield Monitor(path, stack.enter_context(progress), trackers)


@contextmanager
def _tensorboard(folder: Path, step: int) -> Iterator[Tracker]:
    from tensorboardX import SummaryWriter

    def log(metrics: dict[str, float], step: int) -> None:
        for name, value in metrics.items():
            writer.add_scalar(f"eval/{name[5:]}" if name.startswith("eval_") else f"train/{name}", value, step)
        writer.flush()

    # What a killed run logged after its last checkpoint is hidden.
    with SummaryWriter(str(folder.resolve()), purge_step=step + 1 if step else 0) as writer:
        yield log


def log_in_to_wandb(config: WandbConfig) -> None:
    if config.mode == "offline":
        return
    with _wandb() as wandb:
        if wandb.setup().settings.mode in ("online", "shared"):
            wandb.login(verify=False)


def _start_wandb(folder: Path, step: int, config: dict[str, Any]) -> Any:
    id_file = folder / ".wandb-id"
    if not step or not id_file.exists():
        write_text(id_file, uuid.uuid4().hex[:12])
    settings = WandbConfig(**config.get("trainer", {}).get("wandb", {}))
    with _wandb() as wandb:
        return wandb.init(
            project=settings.project or os.environ.get("WANDB_PROJECT", "elm"),
            entity=settings.entity,
            name=settings.name or os.environ.get("WANDB_NAME", folder.name),
            mode="offline" if settings.mode == "offline" else None,
            id=id_file.read_text(),
            resume="allow" if step else None,
            dir=folder,
            config=config,
            # The metadata would hold the command line, and so any key given there.
            settings=wandb.Settings(x_disable_meta=True, console="off", quiet=True),
        )


@contextmanager
def _wandb() -> Iterator[Any]:
    import wandb

    try:
        yield wandb
    except wandb.Error as error:
        raise ConfigError(
            f"The run reports to wandb, which did not start: {error} "
            "Run `wandb login`, or set trainer.wandb.mode=offline or WANDB_MODE=offline."
        ) from error
