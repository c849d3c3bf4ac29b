"""A model's GGUF metadata. It needs only the config, so an unsupported model is refused before any weights load."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from elm.errors import CheckpointError
from elm.formats.gguf.architectures import (
    ARCHITECTURES,
    NO_ROTATION,
    GgufArchitecture,
    ModelParts,
    UnsupportedError,
    require,
)
from elm.layers.ffn.moe import MlpBesideMoESpec
from elm.layers.mixers.attention import AttentionSpec
from elm.layers.mixers.delta_net import DeltaNetSpec
from elm.layers.spec import ModelSpec
from elm.models.description import Description
from elm.ops.rope import LinearRope, Llama3Rope, LongRope, ProportionalRope, Rope, YarnRope

Keys = dict[str, Any]
"""Metadata, without the architecture's name that begins each key."""


Tensors = dict[str, np.ndarray]


@dataclass(frozen=True)
class GgufHeader:
    architecture: GgufArchitecture
    keys: Keys
    rope_tensors: Tensors

    @classmethod
    def of(cls, description: Description) -> "GgufHeader":
        family, spec = description.family.model_type, description.spec
        try:
            require(family in ARCHITECTURES, f"it is a {family} model, but elm writes {', '.join(ARCHITECTURES)}")
            require(description.is_decoder and not description.vision, f"its task is {description.task.name}")
            architecture = ARCHITECTURES[family]
            parts = _parts(architecture, spec)
            _check(architecture, parts)
            rope_keys, rope_tensors = _ropes(architecture, parts)
            architecture.check(parts)
            keys = {key.name: key.write(parts) for key in architecture.keys} | rope_keys
        except UnsupportedError as error:
            name = description.checkpoint.name
            raise CheckpointError(f"{name} cannot be written as GGUF: {error}. Use --format hf.") from None
        return cls(architecture, {key: value for key, value in keys.items() if value is not None}, rope_tensors)


def _parts(architecture: GgufArchitecture, spec: ModelSpec) -> ModelParts:
    attentions = [block.mixer for block in spec.blocks if isinstance(block.mixer, AttentionSpec)]
    require(attentions, "it has no attention")
    feed_forwards = (block.feed_forward for block in spec.blocks)
    # Where llama.cpp has no sliding window, the context is limited to the window's size.
    windows = [] if architecture.windows else [layer.window for layer in attentions if layer.window]
    return ModelParts(
        spec,
        attentions,
        mlps=[part.mlp if isinstance(part, MlpBesideMoESpec) else part for part in feed_forwards],
        full=next((layer for layer in attentions if not layer.window), attentions[0]),
        sliding=next((layer for layer in attentions if layer.window), None),
        moe=next((block.moe for block in spec.blocks if block.moe), None),
        delta_net=next((block.mixer for block in spec.blocks if isinstance(block.mixer, DeltaNetSpec)), None),
        context_length=min([spec.max_positions, *windows[:1]]),
    )


def _check(architecture: GgufArchitecture, parts: ModelParts) -> None:
    spec, attention, mlp, peer = parts.spec, parts.attentions[0], parts.mlps[0], f"llama.cpp's {architecture.name}"
    activations = architecture.activations
    require(mlp.activation in activations, f"its activation is {mlp.activation}, but {peer} has {activations[0]}")
    if architecture.biases is not None:
        has = attention.output_bias == mlp.bias == architecture.biases
        require(has, f"{peer} {'needs' if architecture.biases else 'has no'} biases in attention's output and the MLP")
    if architecture.tied is not None:
        require(spec.head.tied == architecture.tied, f"{peer} needs tie_word_embeddings: {architecture.tied}")
    if not architecture.free_head_size:
        require(attention.heads * attention.head_size == spec.hidden_size, f"{peer} takes no head_dim of its own")


def _ropes(architecture: GgufArchitecture, parts: ModelParts) -> tuple[Keys, Tensors]:
    ropes = {bool(layer.window): layer.rope for layer in parts.attentions if layer.rope}
    if not ropes:
        return {}, {}
    rope, sliding = ropes.get(False) or ropes[True], ropes.get(True)
    keys: Keys = {"rope.dimension_count": rope.size, "rope.freq_base": float(rope.theta)}
    if architecture.windows and sliding:
        require(type(sliding) is Rope, "its sliding layers' rope is scaled")
        # Gemma 2's sliding layers would be scaled with the others.
        require(architecture.name != "gemma2" or type(rope) is Rope, "its rope is scaled")
        keys["rope.freq_base_swa"] = float(sliding.theta)
    else:
        require(sliding in (None, rope), "its layers have different ropes")
    scaling, tensors = _scaling(architecture, rope)
    return keys | {f"rope.scaling.{key}": value for key, value in scaling.items()}, tensors


def _scaling(architecture: GgufArchitecture, rope: Rope) -> tuple[Keys, Tensors]:
    # Gemma 4 needs the tensor even where it changes nothing.
    is_needed = architecture.name == "gemma4"
    match rope:
        case _ if type(rope) is Rope and not is_needed:
            return {}, {}
        case _ if type(rope) in (Rope, LinearRope, Llama3Rope, ProportionalRope) and architecture.rope_tensor:
            speeds = rope.frequencies() / Rope(rope.size, rope.theta).frequencies()
            return {}, {"rope_freqs.weight": 1 / speeds.clip(1 / NO_ROTATION)}
        case LinearRope():
            return {"type": "linear", "factor": float(rope.factor)}, {}
        case YarnRope(beta_fast=32, beta_slow=1, truncate=True) if not is_needed:
            # llama.cpp multiplies by YaRN's usual factor itself.
            further = rope.attention_factor / (1 + 0.1 * math.log(rope.factor))
            length = rope.original_max_position_embeddings
            keys: Keys = {"original_context_length": length, "attn_factor": further}
            return {"type": "yarn", "factor": float(rope.factor)} | keys, {}
        case LongRope(attention_factor=1) if architecture.rope_tensor and rope.short_factor == rope.long_factor:
            return {}, {"rope_freqs.weight": np.array(rope.long_factor)}
        case LongRope() if architecture.name == "phi3":
            factors = {"long": rope.long_factor, "short": rope.short_factor}
            length = rope.original_max_position_embeddings
            keys = {"original_context_length": length, "attn_factor": float(rope.attention_factor)}
            return keys, {f"rope_factors_{name}.weight": np.array(values) for name, values in factors.items()}
    kind = type(rope).__name__.removesuffix("Rope").lower()
    raise UnsupportedError(f"llama.cpp's {architecture.name} lacks its rope scaling, {kind} with these settings")
