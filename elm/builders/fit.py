"""Whether a run fits in memory, and what to change if not."""

from collections.abc import Collection
from dataclasses import dataclass

from elm.builders.mesh import SAFE_SHARE, choose_mesh
from elm.config import RunConfig, ShardingConfig
from elm.errors import ConfigError
from elm.models.base import Model
from elm.models.footprint import shards, weight_bytes
from elm.parallel.hardware import device_memory
from elm.parallel.layout import Layout
from elm.parallel.mesh import build_mesh
from elm.train.memory import Memory, training_memory


@dataclass(frozen=True)
class Fit:
    """`model` and `companions` are abstract."""

    config: RunConfig
    model: Model
    companions: Collection[Model]
    rows_per_example: int

    @property
    def available(self) -> int:
        return device_memory(self.model.runtime.layout.mesh.devices.flat[0])

    def memory(self, *, remat: bool, layout: Layout | None = None) -> Memory:
        """Companions that share the model's layout move to `layout` with it."""
        present = self.model.runtime.layout
        layout = layout or present
        own = training_memory(self.model, self.config.trainer, layout, self.rows_per_example, remat)
        beside = (
            weight_bytes(each, layout if each.runtime.layout == present else each.runtime.layout)
            for each in self.companions
        )
        return own._replace(weights=own.weights + sum(beside) + self._rollout_bytes(layout))

    def _rollout_bytes(self, layout: Layout) -> int:
        """GRPO's engine keeps a copy of the weights that are wider than the arithmetic."""
        runtime = self.model.runtime
        if self.config.trainer.trainer_type != "grpo" or runtime.param_dtype.itemsize <= runtime.dtype.itemsize:
            return 0
        wide = sum(count for _, count, size in shards(self.model, layout) if size == runtime.param_dtype.itemsize)
        return wide * runtime.dtype.itemsize

    def best_mesh(self, *, remat: bool) -> ShardingConfig:
        config = self.config
        return choose_mesh(config.sharding, self.model, config.trainer, lambda on: self.memory(remat=remat, layout=on))

    def needs_recomputation(self) -> bool:
        return sum(self.memory(remat=False)) > SAFE_SHARE * self.available

    def require(self) -> None:
        """Refuse only what clearly cannot fit: activations are the least certain part, so half of them count."""
        memory = self.memory(remat=self.config.trainer.gradient_checkpointing is not False)
        if sum(memory) - memory.activations / 2 > self.available:
            raise ConfigError(
                f"This run needs about {sum(memory) / 1e9:,.1f} GB on each device, and each has "
                f"{self.available / 1e9:,.1f} GB. {' '.join(self.advice(memory))} `elm plan` shows the parts."
            )

    def advice(self, memory: Memory) -> list[str]:
        trainer, sharding, room = self.config.trainer, self.config.sharding, SAFE_SHARE * self.available
        steps = []
        best = self.best_mesh(remat=True)
        if sum(self.memory(remat=True, layout=Layout(build_mesh(best), sharding.auto_shard_model))) <= room:
            if build_mesh(best) != self.model.runtime.layout.mesh:
                steps.append(f"Set sharding.axis_dims to {list(best.axis_dims)}.")
            if trainer.gradient_checkpointing is False:
                steps.append("Set trainer.gradient_checkpointing=true.")
            return steps
        if memory.activations > 0.2 * room:
            steps.append("Lower trainer.total_batch_size and raise gradient_accumulation_steps, or lower max_length.")
        if trainer.lora is None:
            steps.append(f"trainer=lora saves about {(memory.gradients + memory.optimizer) / 1e9:,.1f} GB.")
        if self.config.quantization is None and memory.weights > 0.2 * room:
            steps.append("With LoRA, quantization=nf4 shrinks the weights to about a quarter of bf16.")
        return [*steps, "More devices would share the load."]
