"""Whether a run fits in memory, and what to change if not."""

from dataclasses import dataclass

from elm.builders.mesh import SAFE_SHARE, layout_of, training_mesh
from elm.config import RunConfig, ShardingConfig
from elm.errors import ConfigError
from elm.models.base import Model
from elm.models.footprint import shards, weight_bytes
from elm.parallel.hardware import device_memory
from elm.parallel.hosts import least_of_hosts
from elm.parallel.layout import Layout
from elm.train.memory import Memory, offloaded_bytes, training_memory


@dataclass(frozen=True)
class Fit:
    """All its models are abstract."""

    config: RunConfig
    model: Model
    on_same_mesh: tuple[Model, ...]
    """The companions that share the model's mesh."""
    on_own_mesh: tuple[Model, ...]
    rows_per_example: int

    @property
    def available(self) -> int:
        return device_memory(self.model.runtime.layout.mesh.devices.flat[0])

    @property
    def offloaded_bytes(self) -> int:
        """What one device keeps in its host's memory."""
        return offloaded_bytes(self.model, self.config.trainer, self.rows_per_example)

    def memory(self, *, remat: bool, layout: Layout | None = None) -> Memory:
        """Bytes on each device, on `layout` or else on the model's own."""
        layout = layout or self.model.runtime.layout
        memory = training_memory(self.model, self.config.trainer, layout, self.rows_per_example, remat)
        frozen = sum(weight_bytes(each, layout) for each in self.on_same_mesh)
        frozen += sum(weight_bytes(each, each.runtime.layout) for each in self.on_own_mesh)
        return memory._replace(weights=memory.weights + frozen + self._rollout_bytes(layout))

    def _rollout_bytes(self, layout: Layout) -> int:
        """GRPO's engine keeps a copy of the weights that are wider than the arithmetic."""
        runtime = self.model.runtime
        if self.config.trainer.trainer_type != "grpo" or runtime.param_dtype.itemsize <= runtime.dtype.itemsize:
            return 0
        wide = sum(count for _, count, size in shards(self.model, layout) if size == runtime.param_dtype.itemsize)
        return wide * runtime.dtype.itemsize

    def best_mesh(self, *, remat: bool) -> ShardingConfig:
        def run_memory(layout: Layout) -> Memory:
            return self.memory(remat=remat, layout=layout)

        return training_mesh(self.config.sharding, self.model, self.config.trainer, run_memory)

    def needs_recomputation(self) -> bool:
        """All hosts must decide alike, as they run one program."""
        return sum(self.memory(remat=False)) > SAFE_SHARE * least_of_hosts(self.available)

    def require(self) -> None:
        """Refuse only what clearly cannot fit: activations are the least certain part, so half of them count."""
        memory = self.memory(remat=self.config.trainer.gradient_checkpointing is not False)
        if sum(memory) - memory.activations / 2 > self.available:
            raise ConfigError(
                f"This run needs about {sum(memory) / 1e9:,.1f} GB on each device, and each has "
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
