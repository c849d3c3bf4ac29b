"""Training FLOPs, and model FLOPs utilization (MFU)."""

import math

from flax import nnx

from elm.config import TrainerConfig
from elm.layers.ffn.moe import ExpertMatrices
from elm.layers.linear import Embedding, Matrix
from elm.layers.weights import Frozen, Saved, SavedBuffer, named_weights
from elm.models.base import Model
from elm.models.vision import MODULE
from elm.parallel.hardware import peak_flops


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
