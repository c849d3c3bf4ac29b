"""What training costs, counted from shapes alone: FLOPs, MFU, and the bytes on one device."""

import math
from typing import NamedTuple

from flax import nnx

from elm.config import TrainerConfig
from elm.layers.block import BlockSpec, chunk_count
from elm.layers.ffn.moe import ExpertMatrices
from elm.layers.linear import Embedding, Matrix
from elm.layers.stack import stacked_runs
from elm.layers.state import KVState
from elm.layers.weights import Frozen, Saved, SavedBuffer, named_weights
from elm.models.base import Model, shards, trained_axes, weight_bytes
from elm.models.vision import MODULE
from elm.ops.attention.cudnn import packed_workspace_bytes
from elm.ops.token_chunks import CHUNK_TOKENS
from elm.parallel.hardware import peak_flops
from elm.parallel.mesh import Layout
from elm.parallel.pipeline import pipeline_microbatches
from elm.train.microbatches import examples_per_microbatch, has_balance_loss


def training_flops_per_token(model: Model, config: TrainerConfig, length: float) -> float:
    """Count the forward and backward passes at this `length`, without recomputation or frozen weights' gradients."""
    spec = model.description.spec
    forward = spec.flops_per_token(length, with_head=model.has_vocabulary_head)
    without_attention = spec.flops_per_token(length, with_head=model.has_vocabulary_head, attention=False)
    if config.lora is None:
        return 3 * forward - 2 * _active_parameters(model, Frozen)
    whole = _active_parameters(model, Saved) - _active_parameters(model, SavedBuffer)
    return 3 * forward - without_attention + 2 * whole + 6 * _active_parameters(model, nnx.LoRAParam)


def _active_parameters(model: Model, kind: type) -> float:
    """Count the parameters of this kind that a token is multiplied by. Only its top-k experts count."""
    router, total = model.description.spec.router, 0.0
    for path, module in nnx.iter_modules(model):
        if not isinstance(module, Matrix) or (isinstance(module, Embedding) and module is not model.tied_table):
            continue
        # `forward` has no towers.
        if path[0] == MODULE and model.description.wrapper and kind is not nnx.LoRAParam:
            continue
        share = router.top_k / router.num_experts if router and isinstance(module, ExpertMatrices) else 1
        weights = (weight for name, weight in named_weights(module) if isinstance(weight, kind) and name != "bias")
        total += share * sum(math.prod(weight.get_value().shape) for weight in weights)
    return total


def utilization(
    model: Model, config: TrainerConfig, tokens: float, positions: float, seconds: float
) -> dict[str, float]:
    """Return TFLOP/s and MFU. `positions` is the sum of the tokens' positions, which gives the sequences' length."""
    mesh = model.runtime.layout.mesh
    length = 2 * positions / max(tokens, 1) + 1
    rate = tokens * training_flops_per_token(model, config, length) / seconds / mesh.size
    peak = config.peak_tflops * 1e12 if config.peak_tflops else peak_flops(mesh.devices.flat[0])
    return {"tflops_per_device": rate / 1e12} | ({"mfu": rate / peak} if peak else {})


# The size of the optimizer state, in fp32 values for each weight.
_MOMENTS = {"adamw": 2, "adamw_8bit": 0.5, "lion": 1, "muon": 1, "adafactor": 0}


class Memory(NamedTuple):
    weights: int
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0


def training_memory(model: Model, config: TrainerConfig, layout: Layout, rows_per_example: int, remat: bool) -> Memory:
    """Estimate the bytes on each device. `layout` may differ from the model's."""
    trained = _trained_bytes(model, config, layout)
    examples = _examples(model, config, layout, rows_per_example)
    several_microbatches = examples < config.total_batch_size * config.gradient_accumulation_steps
    # Offloaded moments come to the device one weight at a time.
    with_moments = max(trained) if _offloads("optimizer", config, layout) else sum(trained)
    return Memory(
        weight_bytes(model, layout),
        # With several microbatches, one's gradient stands beside the sum of those before.
        sum(trained) * (1 + several_microbatches),
        int(with_moments * _MOMENTS[config.optimizer]),
        _activation_bytes(model, config, layout, examples * rows_per_example, remat),
    )


def offloaded_bytes(model: Model, config: TrainerConfig, rows_per_example: int) -> int:
    layout = model.runtime.layout
    moments = sum(_trained_bytes(model, config, layout)) * _MOMENTS[config.optimizer]
    rows = _examples(model, config, layout, rows_per_example) * rows_per_example
    inputs = _kept_tokens(rows, config, layout) * _input_bytes(model)
    return int(moments * _offloads("optimizer", config, layout) + inputs * _offloads("activations", config, layout))


def _offloads(part: str, config: TrainerConfig, layout: Layout) -> bool:
    return part in config.offload and layout.platform != "cpu"


def _trained_bytes(model: Model, config: TrainerConfig, layout: Layout) -> list[int]:
    """Return the fp32 size of each weight that trains."""
    names = trained_axes(model, config)
    return [4 * count for name, count, _ in shards(model, layout) if name in names]


def _examples(model: Model, config: TrainerConfig, layout: Layout, rows_per_example: int) -> int:
    tokens = rows_per_example * config.sequence_length
    return examples_per_microbatch(config, layout, tokens, balanced=has_balance_loss(model, config))


def _input_bytes(model: Model) -> int:
    """Return the size of all layers' inputs for one token."""
    spec = model.description.spec
    return len(spec.all_blocks) * spec.hidden_size * model.runtime.exchange_dtype.itemsize


def _device_tokens(rows: int, config: TrainerConfig, layout: Layout) -> float:
    return rows * config.sequence_length / (layout.ways("batch") * layout.ways("seq"))


def _kept_tokens(rows: int, config: TrainerConfig, layout: Layout) -> float:
    """Count the tokens whose activations a device keeps, as if it had all layers. Pipeline bubbles count too."""
    stages, count = layout.ways("layers"), _pipeline_count(rows, layout)
    return _device_tokens(rows, config, layout) * (count + stages - 1) / (count * stages)


def _pipeline_count(rows: int, layout: Layout) -> int:
    return pipeline_microbatches(rows, layout) if layout.ways("layers") > 1 else 1


def _activation_bytes(model: Model, config: TrainerConfig, layout: Layout, rows: int, remat: bool) -> int:
    spec, tp = model.description.spec, layout.ways("heads")
    # Each layer keeps its input and, unless it is recomputed, its matmuls' outputs.
    inputs = 0 if _offloads("activations", config, layout) else _input_bytes(model)
    repeats_experts = layout.platform != "cpu" and layout.ways("experts") > 1
    costs = (block.cost(config.sequence_length) for block in spec.all_blocks)
    products = sum(spec.hidden_size + (cost.kept - repeats_experts * cost.kept_by_experts) / tp for cost in costs)
    kept = _kept_tokens(rows, config, layout) * (inputs + (0 if remat else products * model.runtime.dtype.itemsize))
    working = _cpu_working_bytes if layout.platform == "cpu" else _accelerator_working_bytes
    return int(kept + working(model, config, layout, rows, remat) + _restaged_bytes(model, config, layout))


def _cpu_working_bytes(model: Model, config: TrainerConfig, layout: Layout, rows: int, _: bool) -> float:
    """Return the peak scratch memory of `lm_head` or one layer."""
    spec, tokens = model.description.spec, _device_tokens(rows, config, layout)
    widest = max(_working_values(model, block, config) for block in spec.all_blocks) / layout.ways("heads")
    one_layer = tokens / _pipeline_count(rows, layout) * 4 * (8 * spec.hidden_size + widest)
    head = 4 * _vocab(model, layout) * (2 * min(CHUNK_TOKENS["cpu"], tokens) + (0 if config.lora else spec.hidden_size))
    return max(one_layer, head) + _gathered_bytes(model, layout)


def _accelerator_working_bytes(model: Model, config: TrainerConfig, layout: Layout, rows: int, remat: bool) -> float:
    """Estimate as for a CPU, with factors fitted to compiled programs, which fuse and keep most values in 16 bits."""
    spec, tokens, count = model.description.spec, _device_tokens(rows, config, layout), _pipeline_count(rows, layout)
    hidden, value_bytes = spec.hidden_size, 1 + model.runtime.dtype.itemsize
    chunks = chunk_count(rows // count, config.sequence_length, layout) if remat else 1

    def widest(block: BlockSpec) -> float:
        feed_forward, transposed = block.feed_forward.cost().working if block.feed_forward else 0, 0.0
        if block.moe and spec.router and layout.platform == "gpu" and config.lora is None:
            # The kernels for the experts' gradients take a transposed copy of each product's cotangent.
            transposed = block.moe.cost().kept_by_experts + spec.router.top_k * hidden
        return _working_values(model, block, config) - feed_forward * (1 - 1 / chunks) + transposed / chunks

    tp, scratch = layout.ways("heads"), value_bytes * max(map(widest, spec.all_blocks))
    states = (mixer.state for block in spec.blocks for mixer in block.mixers)
    width = max((state.heads * state.head_size for state in states if isinstance(state, KVState)), default=0)
    workspace = packed_workspace_bytes(tokens / count * width / tp) * (config.packing and layout.platform == "gpu")
    one_layer = tokens / count * 20 * hidden + max(tokens / count * scratch / tp, workspace)
    vocab = _vocab(model, layout)
    head = 10 * vocab * min(CHUNK_TOKENS[layout.platform], tokens) + 8 * hidden * tokens
    if config.lora is None:
        # The head's gradient is the only one that exists by then.
        head += 4 * vocab * hidden - sum(_trained_bytes(model, config, layout))
    narrowing = min(1, model.runtime.dtype.itemsize / model.runtime.param_dtype.itemsize)
    return max(one_layer + narrowing * _gathered_bytes(model, layout), head)


def _working_values(model: Model, block: BlockSpec, config: TrainerConfig) -> float:
    cost = block.cost(config.sequence_length)
    return cost.working + (3 * cost.scores if model.runtime.attention == "vanilla" else 0)


def _vocab(model: Model, layout: Layout) -> float:
    return model.description.spec.vocab_size / layout.ways("heads") if model.has_vocabulary_head else 0


def _gathered_bytes(model: Model, layout: Layout) -> float:
    """FSDP gathers the weights one layer at a time, and prefetches the next layer's."""
    if layout.ways("embed") == 1:
        return 0
    layers = len(model.description.spec.all_blocks) / layout.ways("layers")
    return 3 * layout.ways("embed") * weight_bytes(model, layout) / layers


def _restaged_bytes(model: Model, config: TrainerConfig, layout: Layout) -> float:
    """Where the stages do not divide a section, each step copies its weights to them, and their gradients back."""
    stages, total = layout.ways("layers"), 0.0
    arrays, trained = shards(model, layout), trained_axes(model, config)
    for path, (stack, layers) in stacked_runs(model).items():
        repeats = next(section.repeats for section in stack.sections if layers[0] in section.span)
        if repeats % stages:
            inside = (array for array in arrays if array[0].startswith(f"{path}."))
            sizes = (count * (size + 4 * (name in trained)) for name, count, size in inside)
            total += sum(sizes) * stages * math.ceil(repeats / stages) / repeats
    return total
