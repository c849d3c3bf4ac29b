"""`axis_dims: auto`: among the meshes that fit, the one on which devices exchange the fewest bytes."""

import math
from collections.abc import Callable, Iterator

from elm.config import ShardingConfig, TrainerConfig
from elm.models.base import Model
from elm.models.footprint import weight_bytes
from elm.parallel.hardware import device_memory
from elm.parallel.layout import Layout
from elm.parallel.mesh import build_mesh, slice_size
from elm.train.memory import Memory, training_memory

# Estimates are rough, and allocators lose some memory to fragments.
SAFE_SHARE = 0.85
# Without training, the rest is left for keys and values.
_WEIGHTS_SHARE = 0.6
_GENERATING_TOKENS = 32


def choose_mesh(
    config: ShardingConfig,
    model: Model,
    trainer: TrainerConfig | None,
    whole_run: Callable[[Layout], Memory] | None = None,
) -> ShardingConfig:
    """`model` is abstract, on any mesh. Where nothing fits, the mesh that comes nearest is chosen.

    `whole_run` counts the memory of an objective that takes more than supervised training of `model` does.
    """

    def rank(candidate: ShardingConfig) -> tuple[float, ...]:
        layout = Layout(build_mesh(candidate), config.auto_shard_model)
        memory = device_memory(layout.mesh.devices.flat[0])
        if trainer is None:
            weights = Memory(weight_bytes(model, layout))
            excess = max(0, weights.weights - _WEIGHTS_SHARE * memory)
            return excess, _exchanged(model, layout, weights, _GENERATING_TOKENS)
        remat = trainer.gradient_checkpointing is not False
        needs = whole_run(layout) if whole_run else training_memory(model, trainer, layout, 1, remat)
        rows = -(-trainer.total_batch_size // layout.ways("batch"))
        padding = rows * layout.ways("batch") - trainer.total_batch_size
        tokens = rows * trainer.max_length / layout.ways("seq")
        return max(0, sum(needs) - SAFE_SHARE * memory), padding, _exchanged(model, layout, needs, tokens)

    return min(_candidates(config, model, trainer), key=rank)


def _candidates(config: ShardingConfig, model: Model, trainer: TrainerConfig | None) -> Iterator[ShardingConfig]:
    architecture, count = model.description.architecture, slice_size(config)
    # What each axis must divide, if it is to split any work.
    wholes = {
        "tp": architecture.heads,
        "ep": architecture.experts.count if architecture.experts else 1,
        "sp": trainer.max_length if trainer else 1,
        "pp": len(architecture.layers) if trainer else 1,
    }
    names = config.axis_names
    found = list(_factorings(count, [wholes.get(name, count) for name in names]))
    for dims in found or [(count, *[1] * (len(names) - 1))]:
        yield config.model_copy(update={"axis_dims": dims})


def _factorings(count: int, wholes: list[int]) -> Iterator[tuple[int, ...]]:
    if not wholes:
        yield from [()] * (count == 1)
        return
    for size in range(1, count + 1):
        if math.gcd(count, wholes[0]) % size == 0:
            yield from ((size, *rest) for rest in _factorings(count // size, wholes[1:]))


def _exchanged(model: Model, layout: Layout, memory: Memory, tokens: float) -> float:
    """Bytes that one device sends in a pass of `tokens` of its own, with collectives that run in rings."""
    architecture, sizes = model.description.architecture, layout.mesh.shape
    directions = 2 if memory.gradients else 1
    stream = tokens * architecture.hidden_size * model.runtime.dtype.itemsize * directions
    layers, copies = len(architecture.layers) / sizes["pp"], sizes["dp"] * sizes["sp"]
    key_share = 2 * architecture.kv_heads * architecture.head_size / architecture.hidden_size / sizes["tp"]
    return (
        2 * (1 - 1 / copies) * memory.gradients
        + (sizes["fsdp"] - 1) * (directions * memory.weights + memory.gradients)
        + layers * stream * (4 * (1 - 1 / sizes["tp"]) + 2 * (sizes["ep"] - 1) + key_share * (sizes["sp"] - 1))
        + stream * (sizes["pp"] > 1)
    )
