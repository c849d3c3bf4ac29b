"""Cut an optimizer step's rows into the microbatches that the devices run one after another."""

import jax
import numpy as np

from elm.config import TrainerConfig
from elm.data import Batch
from elm.models.base import Model
from elm.models.vision_language import with_image_arrays
from elm.parallel.layout import Layout

# A CPU is at full speed with this many tokens. More at once only costs memory, or recomputation to save it.
_CPU_MICROBATCH_TOKENS = 1024


def has_balance_loss(model: Model, config: TrainerConfig) -> bool:
    """The load-balancing loss is not a sum over rows, so each microbatch is then a whole `total_batch_size`."""
    router = model.description.spec.router
    return router is not None and router.balance_weight is not None and config.router_aux_loss_coef != 0


def _needs_whole_batch(config: TrainerConfig, balanced: bool) -> bool:
    """In-batch negatives, like the balance loss, tie each row's loss to the rest of its batch."""
    return balanced or config.trainer_type == "contrastive"


def examples_per_microbatch(
    config: TrainerConfig, layout: Layout, example_tokens: int, *, packed: bool = False, balanced: bool = False
) -> int:
    """A multiple of the devices that share the batch. Unless `balanced`, the gradient is the same for any cut.

    Few of the rows that `pack_step` has `packed` are filled, so a CPU takes them one at a time and skips the rest.
    """
    ways = layout.ways("batch")
    per_device = -(-config.total_batch_size // ways)
    if layout.platform == "cpu" and layout.ways("layers") == 1 and not _needs_whole_batch(config, balanced):
        most = 1 if packed else max(1, _CPU_MICROBATCH_TOKENS // example_tokens)
        per_device = max(count for count in range(1, most + 1) if per_device % count == 0)
    return per_device * ways


def to_devices(batch: Batch, packed: bool, config: TrainerConfig, model: Model) -> dict[str, jax.Array]:
    return into_microbatches(with_image_arrays(model, batch, trains=True), packed, config, model)


def into_microbatches(batch: Batch, packed: bool, config: TrainerConfig, model: Model) -> dict[str, jax.Array]:
    """Arrays of shape [microbatches, rows, ...] on the devices, padded with rows of zero weight."""
    layout, balanced = model.runtime.layout, has_balance_loss(model, config)
    rows, length = batch["input_ids"].shape
    length += model.description.spec.audio_positions
    examples = min(map(len, batch.values()))
    size = examples_per_microbatch(config, layout, rows // examples * length, packed=packed, balanced=balanced)
    filled = config.total_batch_size if _needs_whole_batch(config, balanced) else size
    count = -(-examples // filled)

    def cut(array: np.ndarray) -> jax.Array:
        width, shape = len(array) // examples, array.shape[1:]
        result = np.zeros((count, size * width, *shape), array.dtype)
        result[np.divmod(np.arange(len(array)), filled * width)] = array
        return layout.put(result, None, "batch")

    return {name: cut(array) for name, array in batch.items()}


def local_rows(rows: int, length: int, config: TrainerConfig, model: Model) -> np.ndarray:
    """Which rows of a step `into_microbatches` puts on this host's devices."""
    layout, balanced = model.runtime.layout, has_balance_loss(model, config)
    local = np.zeros(examples_per_microbatch(config, layout, length, balanced=balanced), bool)
    for index in layout.sharding(("batch",), local.shape).addressable_devices_indices_map(local.shape).values():
        local[index] = True
    return np.resize(local[: config.total_batch_size] if balanced else local, rows)
