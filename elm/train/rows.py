"""A step's examples, packed so that few of the tokens that are computed are padding.

Sequence `k` of a row's example `e` becomes segment `e * width + k + 1`, so sums over sequences have a fixed shape.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from elm.config import TrainerConfig
from elm.data import Batch
from elm.data.batches import bucket, pack
from elm.models.base import Model
from elm.train.microbatches import has_balance_loss

EXAMPLES_PER_ROW = 16
# On a CPU, shorter rows make the matmuls too small, and longer ones waste more on the last row's padding.
_CPU_ROW_TOKENS = 512


def pack_step(batch: Batch, width: int, config: TrainerConfig, model: Model) -> Batch:
    """Join each example's `width` rows, and fill rows with examples. A row's scalar is spread over its tokens."""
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
    """Sums over each sequence of packed rows. Places that hold no example have 0."""
    members = segment_ids[:, None] == jnp.arange(1, EXAMPLES_PER_ROW * width + 1)[:, None]
    return jnp.where(members, values[:, None], 0.0).sum(-1).reshape(-1, width)
