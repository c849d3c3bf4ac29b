"""The devices: starting JAX, choosing the mesh, and whether a run fits in memory.

For `axis_dims: auto`, elm takes among the meshes that fit the one on which devices exchange the fewest bytes.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import jax

from elm.config import RunConfig, ShardingConfig, TrainerConfig
from elm.console import notice_once
from elm.errors import ConfigError
from elm.layers.stack import find_sections
from elm.models.base import Model, shards, weight_bytes
from elm.parallel.compilation import enable_compile_cache
from elm.parallel.hardware import device_memory, sizing_gpu_pool
from elm.parallel.heap import use_one_arena
from elm.parallel.hosts import join_hosts, least_of_hosts
from elm.parallel.mesh import Layout, build_mesh, slice_size
from elm.process import sizing_xla_threads
from elm.train.costs import Memory, training_memory

# Estimates are rough, and allocators lose some memory to fragments.
SAFE_SHARE = 0.85
# Without training, the rest is left for the KV cache.
_WEIGHTS_SHARE = 0.6
_GENERATING_TOKENS = 32


def start_backend(config: ShardingConfig) -> None:
    """Set JAX up, and join the cluster if there is one. Resolving uses the devices, and after that it is too late."""
    use_one_arena()
    enable_compile_cache()
    with sizing_xla_threads(), sizing_gpu_pool():
        join_hosts(config.distributed)
        jax.devices()


def layout_of(config: ShardingConfig) -> Layout:
    return Layout(build_mesh(config), config.auto_shard_model)


def initial_layout(config: ShardingConfig) -> Layout:
    """Return the configured layout. For `auto` it is a placeholder, on which to build abstract models."""
    if config.axis_dims != "auto":
        return layout_of(config)
    # Any axis but pp can take all devices, whatever the model's sizes.
    widest = min(config.axis_names, key=lambda name: name == "pp")
    dims = tuple(-1 if name == widest else 1 for name in config.axis_names)
    return layout_of(config.replace(axis_dims=dims))


def inference_mesh(config: ShardingConfig, model: Model) -> ShardingConfig:
    """Choose the mesh for an abstract model. If none fits, choose the one that comes nearest."""

    def cost(candidate: ShardingConfig) -> tuple[float, ...]:
        layout = layout_of(candidate)
        memory = Memory(weight_bytes(model, layout))
        excess = max(0, memory.weights - _WEIGHTS_SHARE * _memory_of(layout))
        return excess, _bytes_sent(model, layout, memory, _GENERATING_TOKENS)

    return min(_candidates(config, model, None), key=cost)


def announce_mesh(chosen: ShardingConfig) -> None:
    notice_once(f"Chose sharding.axis_dims={list(chosen.axis_dims)} for [{', '.join(chosen.axis_names)}].")


def _memory_of(layout: Layout) -> int:
    """Return the least device memory of any host, as all hosts must choose the same mesh."""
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
        yield config.replace(axis_dims=dims)


def _factorizations(count: int, divisible: list[int]) -> Iterator[tuple[int, ...]]:
    if not divisible:
        yield from [()] * (count == 1)
        return
    for size in range(1, count + 1):
        if math.gcd(count, divisible[0]) % size == 0:
            yield from ((size, *rest) for rest in _factorizations(count // size, divisible[1:]))


def _bytes_sent(model: Model, layout: Layout, memory: Memory, tokens: float) -> float:
    """Estimate what one device sends for a microbatch of `tokens` per device, with ring collectives."""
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


@dataclass(frozen=True)
class Fit:
    """The memory estimate of a run, from its abstract models."""

    config: RunConfig
    model: Model
    on_same_mesh: tuple[Model, ...]
    """The auxiliary models that share the model's mesh."""
    on_own_mesh: tuple[Model, ...]
    rows_per_example: int

    @property
    def available(self) -> int:
        return device_memory(self.model.runtime.layout.mesh.devices.flat[0])

    def memory(self, *, remat: bool, layout: Layout | None = None) -> Memory:
        """Estimate the bytes on each device, on `layout` or else on the model's layout."""
        layout = layout or self.model.runtime.layout
        memory = training_memory(self.model, self.config.trainer, layout, self.rows_per_example, remat)
        frozen = sum(weight_bytes(model, layout) for model in self.on_same_mesh)
        frozen += sum(weight_bytes(model, model.runtime.layout) for model in self.on_own_mesh)
        return memory._replace(weights=memory.weights + frozen + self._rollout_bytes(layout))

    def _rollout_bytes(self, layout: Layout) -> int:
        """GRPO's engine keeps a copy, in the compute dtype, of the weights that are stored in a wider one."""
        runtime = self.model.runtime
        if self.config.trainer.trainer_type != "grpo" or runtime.param_dtype.itemsize <= runtime.dtype.itemsize:
            return 0
        wide = sum(count for _, count, size in shards(self.model, layout) if size == runtime.param_dtype.itemsize)
        return wide * runtime.dtype.itemsize

    def best_mesh(self, *, remat: bool) -> ShardingConfig:
        """Choose the mesh that fits, pads the batch least and sends the fewest bytes, in that order."""
        trainer = self.config.trainer

        def cost(candidate: ShardingConfig) -> tuple[float, ...]:
            layout = layout_of(candidate)
            memory = self.memory(remat=remat, layout=layout)
            excess = max(0, sum(memory) - SAFE_SHARE * _memory_of(layout))
            rows = math.ceil(trainer.total_batch_size / layout.ways("batch"))
            padding = rows * layout.ways("batch") - trainer.total_batch_size
            tokens = rows * trainer.sequence_length / layout.ways("seq")
            return excess, padding, _bytes_sent(self.model, layout, memory, tokens)

        return min(_candidates(self.config.sharding, self.model, trainer), key=cost)

    def needs_recomputation(self) -> bool:
        """Return whether the run needs gradient checkpointing. All hosts decide alike, as they run one program."""
        return sum(self.memory(remat=False)) > SAFE_SHARE * least_of_hosts(self.available)

    def require(self) -> None:
        """Refuse only what clearly cannot fit: activations are the least certain part, so half of them count."""
        memory = self.memory(remat=self.config.trainer.gradient_checkpointing is not False)
        if sum(memory) - memory.activations / 2 > self.available:
            raise ConfigError(
                f"This run needs about {sum(memory) / 1e9:,.1f} GB on each device, but each has "
                f"{self.available / 1e9:,.1f} GB. {' '.join(self.advice(memory))} `elm plan` shows the parts."
            )

    def advice(self, memory: Memory) -> list[str]:
        trainer, room = self.config.trainer, SAFE_SHARE * self.available
        steps = []
        best = self.best_mesh(remat=True)
        best_layout = layout_of(best)
        if sum(self.memory(remat=True, layout=best_layout)) <= room:
            if best_layout.mesh != self.model.runtime.layout.mesh:
                steps.append(f"Set sharding.axis_dims to {list(best.axis_dims)}.")
            if trainer.gradient_checkpointing is False:
                steps.append("Set trainer.gradient_checkpointing=true.")
            return steps
        if memory.activations > 0.2 * room:
            steps.append("Lower trainer.total_batch_size and raise gradient_accumulation_steps, or lower max_length.")
        large = {"activations": memory.activations, "optimizer": memory.optimizer}
        movable = [part for part, size in large.items() if size > 0.2 * room and part not in trainer.offload]
        if movable and self.model.runtime.layout.platform != "cpu":
            steps.append(f"trainer.offload=[{','.join((*trainer.offload, *movable))}] moves some to host memory.")
        if trainer.lora is None:
            steps.append(f"trainer=lora saves about {(memory.gradients + memory.optimizer) / 1e9:,.1f} GB.")
        if self.config.quantization is None and memory.weights > 0.2 * room:
            steps.append("With LoRA, quantization=nf4 shrinks the weights to about a quarter of bf16.")
        return [*steps, "More devices would share the load."]
