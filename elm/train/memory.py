"""The bytes that training takes on one device, counted from shapes alone."""

from typing import NamedTuple

from elm.config import TrainerConfig
from elm.models.base import Model
from elm.models.footprint import shards, weight_bytes
from elm.ops.token_chunks import CHUNK_TOKENS
from elm.parallel.layout import Layout
from elm.parallel.pipeline import micro_batches
from elm.train.passes import examples_per_pass
from elm.train.state import trained_axes

_MOMENTS = {"adamw": 2, "lion": 1, "muon": 1, "adafactor": 0}


class Memory(NamedTuple):
    weights: int
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0


def training_memory(model: Model, config: TrainerConfig, layout: Layout, rows_per_example: int, remat: bool) -> Memory:
    """`layout` may be another than the model's own."""
    names = trained_axes(model, adapters_only=config.lora is not None)
    trained = 4 * sum(count for name, count, _ in shards(model, layout) if name in names)
    examples = examples_per_pass(config, layout, rows_per_example * config.max_length)
    several_passes = examples < config.total_batch_size * config.gradient_accumulation_steps
    activations = _activation_bytes(model, config, layout, examples * rows_per_example, remat)
    # With several passes, one's gradient stands beside the sum of those before.
    return Memory(
        weight_bytes(model, layout), trained * (1 + several_passes), trained * _MOMENTS[config.optimizer], activations
    )


def _activation_bytes(model: Model, config: TrainerConfig, layout: Layout, rows: int, remat: bool) -> int:
    architecture, runtime = model.description.architecture, model.runtime
    hidden, size, tp, stages = (
        architecture.hidden_size,
        runtime.dtype.itemsize,
        layout.ways("heads"),
        layout.ways("layers"),
    )
    experts = architecture.experts
    inner = (architecture.mlp_size if experts is None else experts.mlp_size * experts.chosen) / tp
    heads = 2 * (architecture.heads + architecture.kv_heads) * architecture.head_size / tp
    layers = len(architecture.layers) + (architecture.encoder.layers if architecture.encoder else 0)
    count = micro_batches(rows, layout) if stages > 1 else 1
    tokens = rows * config.max_length / (layout.ways("batch") * layout.ways("seq") * count)

    # Each layer keeps its input and, unless it is recomputed, its products. A stage keeps those of its idle turns too.
    products = (hidden + heads + 2 * inner) * size
    kept = layers / stages * (count + stages - 1) * tokens * (4 * hidden + (0 if remat else products))
    scores = 3 * architecture.heads / tp * config.max_length if runtime.attention == "vanilla" else 0
    one_layer = tokens * 4 * (8 * hidden + 2 * heads + 5 * inner + scores)
    vocab = architecture.vocab_size / tp if model.task in ("causal-lm", "seq2seq") else 0
    head = 4 * vocab * (2 * min(CHUNK_TOKENS[layout.platform], tokens * count) + (0 if config.lora else hidden))
    # What fsdp has split is gathered one layer at a time, the next while this one runs.
    gathered = (
        3 * layout.ways("embed") * weight_bytes(model, layout) * stages / layers if layout.ways("embed") > 1 else 0
    )
    return int(kept + max(one_layer, head) + gathered)
