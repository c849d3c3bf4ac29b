"""Compile the real step for weights that do not exist, and ask XLA what it takes."""

from typing import Any, NamedTuple

from elm.builders.trainer import TrainPlan
from elm.data import Batch
from elm.infer.capacity import Capacity
from elm.infer.runner import Runner
from elm.layers.weights import place_abstract
from elm.models.base import Model
from elm.parallel.layout import Layout
from elm.plan.hlo import Work, count_work
from elm.train.companions import Companions
from elm.train.learner import Learner
from elm.train.objectives.base import Stage

_BATCHES_SEARCHED = 64


class Compiled(NamedTuple):
    scratch_bytes: int
    """On one device, beside the weights, the optimizer and the pools."""
    work: Work
    batch: Batch | None = None


def can_compile(layout: Layout) -> bool:
    """Not where CPU devices stand in for accelerators."""
    return layout.platform == layout.mesh.devices.flat[0].platform


def compile_training(plan: TrainPlan) -> Compiled | None:
    """None on a CPU for a batch that is not known, where the estimate is as good and much quicker."""
    objective, trainer, layout = plan.objective, plan.config.trainer, plan.model.layout
    model = place_abstract(plan.model.abstract(trainer.lora), layout)
    teacher = plan.companions.models.get("teacher_model")
    stage = Stage(model, Companions(teacher=teacher and teacher.abstract()), trainer)
    if layout.platform != "cpu":
        batch = objective.largest_batch(stage)
    elif plan.inputs is None or objective.prepares:
        return None
    else:
        batches = plan.inputs.datasets.train
        first = (batches[step] for step in range(min(_BATCHES_SEARCHED, batches.steps_per_epoch)))
        batch = max(first, key=lambda batch: batch["input_ids"].size)
    with layout.compiling():
        program = Learner(model, objective, trainer, objective.constants(stage)).compile(batch)
    return _analyse(program, layout)._replace(batch=batch)


def compile_inference(models: list[Model], capacity: Capacity, int8: bool) -> Compiled:
    """The model's largest step. The memory and kernels of a decode step, and of a draft model, count too."""
    layout, programs = models[0].runtime.layout, []
    with layout.compiling():
        for at, model in enumerate(models):
            runner = Runner(place_abstract(model, layout), capacity, int8, drafts=at > 0)  # type: ignore[arg-type]
            buckets = dict.fromkeys((capacity.buckets[-1], capacity.bucket(min(capacity.seqs, capacity.buckets[-1]))))
            programs += [_analyse(runner.lower(bucket).compile(), layout) for bucket in buckets]
    largest = programs[0]
    largest.work.kernels.update(*(program.work.kernels for program in programs))
    return largest._replace(scratch_bytes=max(program.scratch_bytes for program in programs))


def _analyse(program: Any, layout: Layout) -> Compiled:
    work = count_work(program.as_text(), layout.mesh.size)
    return Compiled(program.memory_analysis().temp_size_in_bytes, work)
