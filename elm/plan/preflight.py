"""The facts that `elm plan` prints."""

import resource
import sys
from dataclasses import asdict
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import jax

from elm.builders.auxiliary import beside_training
from elm.builders.inference import kv_format_of, resolve_draft, with_abstract_adapters
from elm.builders.model import ModelPlan, count_parameters, resolve_model
from elm.builders.trainer import TrainInputs, TrainPlan
from elm.builders.training import resolve_training
from elm.config import RunConfig, TrainerConfig
from elm.data import Batch
from elm.infer.capacity import Capacity
from elm.infer.requests.detokenizer import Detokenizer
from elm.infer.runner import Runner
from elm.layers.state import RECURRENT
from elm.layers.weights import place_abstract
from elm.models.base import Model, weight_bytes
from elm.parallel.hardware import device_memory
from elm.parallel.mesh import Layout
from elm.plan.hlo import Work, count_work
from elm.train.auxiliary import AuxiliaryModels
from elm.train.costs import Memory, offloaded_bytes, training_flops_per_token
from elm.train.learner import Learner
from elm.train.objectives.base import StepContext
from elm.train.schedule import Schedule

_BATCHES_SEARCHED = 64
Facts = dict[str, Any]


class Compiled(NamedTuple):
    scratch_bytes: int
    """The bytes on one device, besides the weights, the optimizer state and the KV cache."""
    work: Work
    batch: Batch | None = None


def preflight(config: RunConfig, *, compiled: bool = True) -> Facts:
    """Plan for training if the config has training data or trainer settings, and otherwise for inference."""
    plain = TrainerConfig(save_directory=config.trainer.save_directory, seed=config.trainer.seed)
    trains = config.data.train is not None or config.trainer.model_dump() != plain.model_dump()
    return _training(config, compiled) if trains else inference_facts(config, compiled)


def _training(config: RunConfig, compiled: bool) -> Facts:
    plan = resolve_training(config, dry_run=True)
    trainer, fit = plan.config.trainer, plan.fit
    memory = fit.memory(remat=trainer.gradient_checkpointing is True)
    facts: Facts = {}
    if plan.inputs is not None:
        batches, held_out = plan.inputs.datasets.train, plan.inputs.datasets.eval
        facts = {
            "steps": Schedule.of(trainer, batches).total_steps,
            "data": asdict(batches.summary),
            "left_out": list(dict.fromkeys(batches.notes + (held_out.notes if held_out else []))),
            "sample": _sample(plan.inputs),
        }
    program = compile_training(plan) if compiled and can_compile(plan.model.layout) else None
    if program is not None:
        assert program.batch is not None
        gradients = min(program.scratch_bytes, memory.gradients)
        memory = memory._replace(gradients=gradients, activations=program.scratch_bytes - gradients)
        if "optimizer" in trainer.offload and plan.model.layout.platform != "cpu":
            memory = memory._replace(optimizer=0)  # Offloaded moments count as scratch space.
        tokens = program.batch["input_ids"].size / plan.model.layout.mesh.size
        length = min(trainer.sequence_length, program.batch["input_ids"].shape[1])
        facts |= _work(program, tokens * training_flops_per_token(fit.model, trainer, length))
    if trainer.offload:
        facts["offloaded_bytes"] = offloaded_bytes(fit.model, trainer, fit.rows_per_example)
    capacity = None
    if "rollout" in plan.objective.needs:
        capacity = _capacity(beside_training(plan.config, trainer.sequence_length, fit), [fit.model])
    summary = _summary(config, plan.model, memory, capacity, "compiled" if program else "estimated")
    flops = fit.model.description.spec.flops_per_token(trainer.sequence_length, with_head=fit.model.has_vocabulary_head)
    summary["flops_per_token"] = round(flops)
    return summary | {"purpose": trainer.trainer_type, "advice": [] if summary["fits"] else fit.advice(memory), **facts}


def inference_facts(config: RunConfig, compiled: bool) -> Facts:
    plan = resolve_model(config, extended=partial(with_abstract_adapters, config))
    model = with_abstract_adapters(config, plan.abstract())
    draft = resolve_draft(config, model)
    models = [model] if draft is None else [model, draft.abstract()]
    memory = Memory(sum(weight_bytes(member, plan.layout) for member in models))
    capacity, facts = _capacity(config, models), {}
    memory = memory._replace(activations=capacity.activation_bytes if capacity else 0)
    # A CPU's steps take little scratch space, and long to compile.
    if capacity is not None and compiled and can_compile(plan.layout) and plan.layout.platform != "cpu":
        program = compile_inference(models, capacity)
        memory = memory._replace(activations=program.scratch_bytes)
        facts = _work(program, _step_flops(model, capacity) / plan.layout.mesh.size)
    summary = _summary(config, plan, memory, capacity, "compiled" if facts else "estimated") | facts
    return summary | {"purpose": "inference", "advice": [] if summary["fits"] else _inference_advice(config, summary)}


def _inference_advice(config: RunConfig, summary: Facts) -> list[str]:
    steps = []
    if summary["bytes_per_device"] - summary["memory"]["kv_pool"] < summary["device_bytes"]:
        key = "num_pages" if config.inference.num_pages else "hbm_utilization"
        steps.append(f"Lower inference.{key}, for a smaller KV pool.")
    return [*steps, "Quantize with quantization=int8 or nf4, or split the weights over more devices with sharding=tp."]


def _step_flops(model: Model, capacity: Capacity) -> float:
    """Count the largest step's FLOPs without attention, whose cost depends on the sequences' lengths."""
    spec, tokens = model.description.spec, capacity.buckets[-1]
    layers = sum(block.cost(1).flops for block in spec.blocks)
    return tokens * layers + min(tokens, capacity.samples) * 2 * spec.hidden_size * spec.vocab_size


def _work(program: Compiled, model_flops: float) -> Facts:
    """Return the arithmetic and communication of one device in one step."""
    work = program.work
    return {
        "flops": round(work.flops),
        "recomputed_flops": round(work.recomputed_flops),
        "model_flops": round(model_flops),
        "collective_bytes": sum(work.bytes_by_collective.values()),
        "collectives": work.bytes_by_collective,
        "kernels": sorted(work.kernels),
        "stand_ins": sorted(work.stand_ins),
    }


def _summary(config: RunConfig, model: ModelPlan, memory: Memory, capacity: Capacity | None, method: str) -> Facts:
    layout = model.layout
    parts = memory._asdict() | {"kv_pool": 0 if capacity is None else capacity.pool_bytes}
    parts["activations"] += 0 if capacity is None else capacity.table_bytes
    if layout.platform == "cpu":
        # A CPU's memory also holds Python, its libraries and the compiler, which this process has by now as well.
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        parts["process"] = peak // jax.local_device_count()
    available = device_memory(layout.mesh.devices.flat[0])
    return {
        "task": model.description.task.name,
        "parameters": count_parameters(model.abstract()),
        "mesh": {name: layout.mesh.shape[name] for name in config.sharding.axis_names},
        "bytes_per_device": sum(parts.values()),
        "fits": sum(parts.values()) <= available,
        "device_bytes": available,
        "memory": parts,
        "method": method,
        "state": [] if capacity is None else _state(capacity),
    }


def _capacity(config: RunConfig, models: list[Model]) -> Capacity | None:
    layout = models[0].runtime.layout
    has_room = sum(weight_bytes(model, layout) for model in models) < device_memory(layout.mesh.devices.flat[0])
    generates = models[0].has_vocabulary_head
    return Capacity.plan(config.inference, models, kv_format_of(config)) if has_room and generates else None


def _state(capacity: Capacity) -> list[Facts]:
    """Describe the engine's cache for each kind of state, on one device."""
    state = []
    for kind, pages in capacity.pages.items():
        size, facts = capacity.page_bytes[kind], {"kind": kind.name} | ({"window": kind.window} if kind.window else {})
        if kind == RECURRENT:
            state.append(facts | {"bytes_per_sequence": size, "slots": pages})
        else:
            state.append(facts | {"bytes_per_token": size // capacity.page_size, "tokens": pages * capacity.page_size})
    return state


def _sample(inputs: TrainInputs) -> list[Facts]:
    """Decode the first sequence of the first batch, in runs of tokens that are trained or not."""
    if inputs.chat.tokenizer is None:
        return [{"text": inputs.datasets.train.media(0)[0][0].name, "trained": False}]
    batch = inputs.datasets.train[0]
    first = batch["segment_ids"][0] == 1
    tokens = zip(batch["trained"][0, first].tolist(), batch["input_ids"][0, first].tolist(), strict=True)
    runs = ((trained, [token for _, token in run]) for trained, run in groupby(tokens, lambda token: token[0]))
    decode = Detokenizer(inputs.chat.tokenizer)
    return [{"text": decode(ids), "trained": trained} for trained, ids in runs]


def can_compile(layout: Layout) -> bool:
    """Return False if CPU devices stand in for accelerators."""
    return layout.platform == layout.mesh.devices.flat[0].platform


def compile_training(plan: TrainPlan) -> Compiled | None:
    """Compile the step. Return None on a CPU if the batch is unknown, as an estimate is as good and much faster."""
    objective, trainer, layout = plan.objective, plan.config.trainer, plan.model.layout
    model = place_abstract(plan.model.abstract(trainer.lora), layout)
    teacher = plan.auxiliary.models.get("teacher_model")
    context = StepContext(model, AuxiliaryModels(teacher=teacher and teacher.abstract()), trainer)
    if layout.platform != "cpu":
        batch = objective.largest_batch(context)
    elif plan.inputs is None or objective.prepares:
        return None
    else:
        batches = plan.inputs.datasets.train
        first = (batches[step] for step in range(min(_BATCHES_SEARCHED, batches.steps_per_epoch)))
        batch = max(first, key=lambda batch: batch["input_ids"].size)
    with layout.compiling():
        program = Learner(model, objective, trainer, objective.constants(context)).compile(batch)
    return _analyse(program, layout)._replace(batch=batch)


def compile_inference(models: list[Model], capacity: Capacity) -> Compiled:
    """Compile the largest step. The memory and kernels of a decode step and of a draft model count too."""
    layout, programs = models[0].runtime.layout, []
    with layout.compiling():
        for index, model in enumerate(models):
            runner = Runner(place_abstract(model, layout), capacity, drafts=index > 0)  # type: ignore[arg-type]
            buckets = dict.fromkeys((capacity.buckets[-1], capacity.bucket(min(capacity.seqs, capacity.buckets[-1]))))
            programs += [_analyse(runner.lower(bucket).compile(), layout) for bucket in buckets]
    largest = programs[0]
    largest.work.kernels.update(*(program.work.kernels for program in programs))
    return largest._replace(scratch_bytes=max(program.scratch_bytes for program in programs))


def _analyse(program: jax.stages.Compiled, layout: Layout) -> Compiled:
    text, memory = program.as_text(), program.memory_analysis()
    assert text is not None and memory is not None
    return Compiled(memory.temp_size_in_bytes, count_work(text, layout.mesh.size))
