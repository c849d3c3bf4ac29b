"""`axis_dims: auto`: among the meshes that fit, the one on which devices exchange the fewest bytes."""

import math
from collections.abc import Callable, Iterator

from elm.config import ShardingConfig, TrainerConfig
from elm.console import notice_once
from elm.layers.stack import find_sections
from elm.models.base import Model
from elm.models.footprint import weight_bytes
from elm.parallel.hardware import device_memory
from elm.parallel.hosts import least_of_hosts
from elm.parallel.layout import Layout
from elm.parallel.mesh import build_mesh, slice_size
from elm.train.memory import Memory

# Estimates are rough, and allocators lose some memory to fragments.
SAFE_SHARE = 0.85
# Without training, the rest is left for keys and values.
_WEIGHTS_SHARE = 0.6
_GENERATING_TOKENS = 32


def layout_of(config: ShardingConfig) -> Layout:
    return Layout(build_mesh(config), config.auto_shard_model)


def initial_layout(config: ShardingConfig) -> Layout:
    """The configured layout. For `auto` it is a placeholder, on which to build the abstract models that decide."""
    if config.axis_dims != "auto":
        return layout_of(config)
    # Any axis but pp can take all devices, whatever the model's sizes.
    widest = min(config.axis_names, key=lambda name: name == "pp")
    dims = tuple(-1 if name == widest else 1 for name in config.axis_names)
    return layout_of(config.model_copy(update={"axis_dims": dims}))


def inference_mesh(config: ShardingConfig, model: Model) -> ShardingConfig:
    """`model` is abstract, on any mesh. Where nothing fits, the mesh that comes nearest is chosen."""

    def cost(candidate: ShardingConfig) -> tuple[float, ...]:
        layout = layout_of(candidate)
        memory = Memory(weight_bytes(model, layout))
        excess = max(0, memory.weights - _WEIGHTS_SHARE * _memory_of(layout))
        return excess, _bytes_sent(model, layout, memory, _GENERATING_TOKENS)

    return min(_candidates(config, model, None), key=cost)


def training_mesh(
    config: ShardingConfig, model: Model, trainer: TrainerConfig, run_memory: Callable[[Layout], Memory]
) -> ShardingConfig:
    """As `inference_mesh`. `run_memory` counts all that the run holds on a device, its companions included."""

    def cost(candidate: ShardingConfig) -> tuple[float, ...]:
        layout = layout_of(candidate)
        memory = run_memory(layout)
        excess = max(0, sum(memory) - SAFE_SHARE * _memory_of(layout))
        rows = math.ceil(trainer.total_batch_size / layout.ways("batch"))
        padding = rows * layout.ways("batch") - trainer.total_batch_size
        tokens = rows * trainer.sequence_length / layout.ways("seq")
        return excess, padding, _bytes_sent(model, layout, memory, tokens)

    return min(_candidates(config, model, trainer), key=cost)


def announce_mesh(chosen: ShardingConfig) -> None:
    notice_once(f"Chose sharding.axis_dims={list(chosen.axis_dims)} for [{', '.join(chosen.axis_names)}].")


def _memory_of(layout: Layout) -> int:
    """All hosts must choose the same mesh."""
    return least_of_hosts(device_memory(layout.mesh.devices.flat[0]))


def _candidates(config: ShardingConfig, model: Model, trainer: TrainerConfig | None) -> Iterator[ShardingConfig]:
    spec, count = model.description.spec, slice_size(config)
    # What each axis must divide, if it is to split any work.
    divisible = {
        "tp": spec.parallel_units,
        "ep": spec.router.num_experts if spec.router else 1,
        "sp": trainer.sequence_length if trainer else 1,
        "pp": max(section.repeats for section in find_sections(spec.blocks)) if trainer else 1,
    }
    names = config.axis_names
    found = list(_factorizations(count, [divisible.get(name, count) for name in names]))
    for dims in found or [(count, *[1] * (len(names) - 1))]:
        yield config.model_copy(update={"axis_dims": dims})


def _factorizations(count: int, divisible: list[int]) -> Iterator[tuple[int, ...]]:
    if not divisible:
        yield from [()] * (count == 1)
        return
    for size in range(1, count + 1):
        if math.gcd(count, divisible[0]) % size == 0:
            yield from ((size, *rest) for rest in _factorizations(count // size, divisible[1:]))


def _bytes_sent(model: Model, layout: Layout, memory: Memory, tokens: float) -> float:
    """What one device sends for a microbatch of `tokens` per device, assuming ring collectives."""
    spec, sizes = model.description.spec, layout.mesh.shape
    directions, copies = 2 if memory.gradients else 1, sizes["dp"] * sizes["sp"]
    # On CPUs a token goes to every device of its ep group, and elsewhere to each expert that it chose.
    destinations = spec.router.top_k if spec.router and layout.platform != "cpu" else sizes["ep"]
    stream = spec.hidden_size * (4 * (1 - 1 / sizes["tp"]) + 2 * destinations * (1 - 1 / sizes["ep"]))
    along_sequence = sum(block.cost(1).gathered for block in spec.blocks) / sizes["tp"] * (sizes["sp"] - 1)
    values = (len(spec.blocks) * stream + along_sequence) / sizes["pp"] + spec.hidden_size * (sizes["pp"] > 1)
    return (
        2 * (1 - 1 / copies) * memory.gradients
        + (sizes["fsdp"] - 1) * (directions * memory.weights + memory.gradients)
        + directions * tokens * values * model.runtime.dtype.itemsize
    )
