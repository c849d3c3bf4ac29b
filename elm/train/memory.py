"""The bytes that training takes on one device, counted from shapes alone."""

import math
from typing import NamedTuple

from elm.config import TrainerConfig
from elm.layers.stack import stacked_runs
from elm.models.base import Model
from elm.models.footprint import shards, weight_bytes
from elm.ops.token_chunks import CHUNK_TOKENS
from elm.parallel.layout import Layout
from elm.parallel.pipeline import pipeline_microbatches
from elm.train.microbatches import examples_per_microbatch, has_balance_loss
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
    examples = examples_per_microbatch(
        config, layout, rows_per_example * config.max_length, balanced=has_balance_loss(model)
    )
    several_microbatches = examples < config.total_batch_size * config.gradient_accumulation_steps
    activations = _activation_bytes(model, config, layout, examples * rows_per_example, remat)
    # With several microbatches, one's gradient stands beside the sum of those before.
    return Memory(
        weight_bytes(model, layout),
        trained * (1 + several_microbatches),
        trained * _MOMENTS[config.optimizer],
        activations,
    )


def _activation_bytes(model: Model, config: TrainerConfig, layout: Layout, rows: int, remat: bool) -> int:
    spec, runtime = model.description.spec, model.runtime
    hidden, tp, stages = spec.hidden_size, layout.ways("heads"), layout.ways("layers")
    costs = [block.cost(config.max_length) for block in spec.all_blocks]
    count = pipeline_microbatches(rows, layout) if stages > 1 else 1
    tokens = rows * config.max_length / (layout.ways("batch") * layout.ways("seq") * count)

    # Each layer keeps its input and, unless it is recomputed, its products. A stage keeps those of its idle turns too.
    products = 0 if remat else sum(hidden + cost.kept / tp for cost in costs) * runtime.dtype.itemsize
    kept = (count + stages - 1) / stages * tokens * (4 * hidden * len(costs) + products)
    score_copies = 3 if runtime.attention == "vanilla" else 0
    one_layer = tokens * 4 * (8 * hidden + max(cost.working + score_copies * cost.scores for cost in costs) / tp)
    vocab = spec.vocab_size / tp if model.task in ("causal-lm", "seq2seq") else 0
    head = 4 * vocab * (2 * min(CHUNK_TOKENS[layout.platform], tokens * count) + (0 if config.lora else hidden))
    # What fsdp has split is gathered one layer at a time, the next while this one runs.
    layer_bytes = layout.ways("embed") * weight_bytes(model, layout) * stages / len(costs)
    gathered = 3 * layer_bytes if layout.ways("embed") > 1 else 0
    return int(kept + max(one_layer, head) + gathered + _restaged_bytes(model, config, layout))


def _restaged_bytes(model: Model, config: TrainerConfig, layout: Layout) -> float:
    """Where the stages do not divide a section, each step copies its weights to them, and their gradients back."""
    stages, total = layout.ways("layers"), 0.0
    arrays, trained = shards(model, layout), trained_axes(model, adapters_only=config.lora is not None)
    for path, (stack, layers) in stacked_runs(model).items():
        repeats = next(section.repeats for section in stack.sections if layers[0] in section.span)
        if repeats % stages:
            own = (
                count * (size + 4 * (name in trained)) for name, count, size in arrays if name.startswith(f"{path}.")
            )
            total += sum(own) * stages * math.ceil(repeats / stages) / repeats
    return total
