"""Cutting an optimizer step's rows into the microbatches that the devices run one after another."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from elm.config import TrainerConfig
from elm.data import Batch
from elm.data.batches import bucket, pack
from elm.models.base import Model
from elm.models.image_models import with_image_arrays
from elm.parallel.mesh import Layout

# A CPU is at full speed with this many tokens. More at once only costs memory, or recomputation to save it.
_CPU_MICROBATCH_TOKENS = 1024


EXAMPLES_PER_ROW = 16
# On a CPU, shorter rows make the matmuls too small, and longer ones waste more on the last row's padding.
_CPU_ROW_TOKENS = 512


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
    """Return a multiple of the devices that share the batch. Unless `balanced`, any cut gives the same gradient.

    Few of the rows that `pack_step` has `packed` are filled, so a CPU takes them one at a time and skips the rest.
    """
    ways = layout.ways("batch")
    per_device = -(-config.total_batch_size // ways)
    if layout.platform == "cpu" and layout.ways("layers") == 1 and not _needs_whole_batch(config, balanced):
        most = 1 if packed else max(1, _CPU_MICROBATCH_TOKENS // example_tokens)
        per_device = max(count for count in range(1, most + 1) if per_device % count == 0)
    return per_device * ways


def to_devices(batch: Batch, packed: bool, config: TrainerConfig, model: Model) -> dict[str, jax.Array]:
    """Put arrays of shape [microbatches, rows, ...] on the devices, padded with rows of zero weight."""
    batch = with_image_arrays(model, batch, trains=True)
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
    """Return a mask of the rows of a step that `to_devices` puts on this host's devices."""
    layout, balanced = model.runtime.layout, has_balance_loss(model, config)
    local = np.zeros(examples_per_microbatch(config, layout, length, balanced=balanced), bool)
    for index in layout.sharding(("batch",), local.shape).addressable_devices_indices_map(local.shape).values():
        local[index] = True
    return np.resize(local[: config.total_batch_size] if balanced else local, rows)


def pack_step(batch: Batch, width: int, config: TrainerConfig, model: Model) -> Batch:
    """Join each example's `width` rows, and fill rows with examples. A row's scalar is spread over its tokens.

    Sequence `k` of a row's example `e` becomes segment `e * width + k + 1`, so sums over sequences have a fixed shape.
    """
    lengths = np.count_nonzero(batch["segment_ids"], axis=1).reshape(-1, width)
    totals = lengths.sum(1)
    filled = np.flatnonzero(totals)
    layout, length = model.runtime.layout, totals.max()
    if config.packing and layout.platform == "cpu" and not has_balance_loss(model, config):
        length = max(length, min(_CPU_ROW_TOKENS, totals.sum() // layout.ways("batch")))
    length = min(bucket(length), width * config.sequence_length)
    rows = np.split(filled, len(filled))
    if config.packing:
        members, bounds = pack(np.maximum(totals[filled], length // EXAMPLES_PER_ROW + 1), length)
        rows = np.split(filled[members], bounds[1:-1])
    packed = {name: np.zeros((len(totals), length, *array.shape[2:]), array.dtype) for name, array in batch.items()}
    for row, examples in enumerate(rows):
        end = 0
        for segment, source in enumerate((examples[:, None] * width + np.arange(width)).ravel(), 1):
            start, end = end, end + lengths.flat[source]
            for name, array in batch.items():
                packed[name][row, start:end] = array[source] if array.ndim == 1 else array[source, : end - start]
            packed["segment_ids"][row, start:end] = segment
    return packed


def per_sequence(
    values: Float[Array, "rows seq"], segment_ids: Int[Array, "rows seq"], width: int
) -> Float[Array, "examples width"]:
    """Sum over each sequence of packed rows. Slots that hold no example get 0."""
    members = segment_ids[:, None] == jnp.arange(1, EXAMPLES_PER_ROW * width + 1)[:, None]
    return jnp.where(members, values[:, None], 0.0).sum(-1).reshape(-1, width)
