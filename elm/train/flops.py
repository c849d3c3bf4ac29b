"""The arithmetic that a model needs to train, and the share of the devices' peak that a run reaches (MFU)."""

import math

from flax import nnx

from elm.config import TrainerConfig
from elm.layers.weights import named_weights
from elm.models.base import Model
from elm.parallel.hardware import peak_flops


def training_flops_per_token(model: Model, config: TrainerConfig, length: float) -> float:
    """Forward and backward over sequences of `length`, without recomputation. Frozen weights need no gradient."""
    spec = model.description.spec
    forward = spec.flops_per_token(length, with_head=model.has_vocabulary_head)
    without_attention = spec.flops_per_token(length, with_head=model.has_vocabulary_head, attention=False)
    if config.lora is None:
        return 3 * forward
    adapters = (weight.get_value() for _, weight in named_weights(model) if isinstance(weight, nnx.LoRAParam))
    return 3 * forward - without_attention + 6 * sum(math.prod(adapter.shape) for adapter in adapters)


def utilization(
    model: Model, config: TrainerConfig, tokens: float, positions: float, seconds: float
) -> dict[str, float]:
    """`positions` is the sum of the tokens' positions, which tells how long packed sequences were."""
    mesh = model.runtime.layout.mesh
    length = 2 * positions / max(tokens, 1) + 1
    rate = tokens * training_flops_per_token(model, config, length) / seconds / mesh.size
    peak = config.peak_tflops * 1e12 if config.peak_tflops else peak_flops(mesh.devices.flat[0])
    return {"tflops_per_device": rate / 1e12} | ({"mfu": rate / peak} if peak else {})
