"""All that a GGUF file says of a model besides its weights. It needs only the config, and so refuses early."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from elm.checkpoint.gguf.architectures import ARCHITECTURES, Architecture, Keys, UnsupportedError, attentions, require
from elm.errors import CheckpointError
from elm.gguf_file.config import NO_ROTATION
from elm.layers.moe import MlpBesideMoESpec
from elm.layers.spec import ModelSpec
from elm.models.description import Description
from elm.ops.rope import LinearRope, Llama3Rope, LongRope, ProportionalRope, Rope, YarnRope

Tensors = dict[str, np.ndarray]


@dataclass(frozen=True)
class Header:
    architecture: Architecture
    keys: Keys
    rope_tensors: Tensors

    @classmethod
    def of(cls, description: Description) -> "Header":
        family, spec = description.family.model_type, description.spec
        try:
            require(family in ARCHITECTURES, f"it is a {family} model, and elm writes {', '.join(ARCHITECTURES)}")
            require(description.task == "causal-lm", f"its task is {description.task}")
            architecture = ARCHITECTURES[family]
            _check(architecture, spec)
            rope_keys, rope_tensors = _ropes(architecture, spec)
            keys = _sizes(architecture, spec) | rope_keys | architecture.own_keys(spec)
        except UnsupportedError as error:
            name = description.repository.name
            raise CheckpointError(f"{name} cannot be written as GGUF: {error}. Use --format hf.") from None
        return cls(architecture, {key: value for key, value in keys.items() if value is not None}, rope_tensors)


def _mlps(spec: ModelSpec) -> list[Any]:
    parts = (block.feed_forward for block in spec.blocks)
    return [part.mlp if isinstance(part, MlpBesideMoESpec) else part for part in parts]


def _check(architecture: Architecture, spec: ModelSpec) -> None:
    require(attentions(spec), "it has no attention")
    attention, mlp, peer = attentions(spec)[0], _mlps(spec)[0], f"llama.cpp's {architecture.name}"
    require(
        mlp.activation in architecture.activations,
        f"its activation is {mlp.activation}, and {peer} has {architecture.activations[0]}",
    )
    if architecture.biases is not None:
        has = attention.output_bias == mlp.bias == architecture.biases
        require(has, f"{peer} {'needs' if architecture.biases else 'has no'} biases in attention's output and the MLP")
    if architecture.tied is not None:
        require(spec.head.tied == architecture.tied, f"{peer} needs tie_word_embeddings: {architecture.tied}")
    if not architecture.free_head_size:
        require(attention.heads * attention.head_size == spec.hidden_size, f"{peer} takes no head_dim of its own")


def _sizes(architecture: Architecture, spec: ModelSpec) -> Keys:
    layers = attentions(spec)
    full = next((each for each in layers if not each.window), layers[0])
    window = next((each.window for each in layers if each.window), None)
    moe = next((block.moe for block in spec.blocks if block.moe), None)
    # Where llama.cpp has no sliding window, the context is limited to the window's size.
    length = spec.max_positions if architecture.windows else min(spec.max_positions, window or spec.max_positions)
    epsilon = "layer_norm_epsilon" if spec.norm.kind == "layer" else "layer_norm_rms_epsilon"
    return {
        "context_length": length,
        "block_count": len(spec.blocks),
        "vocab_size": spec.vocab_size,
        "embedding_length": spec.hidden_size,
        "feed_forward_length": _one_or_each([mlp.size for mlp in _mlps(spec)]),
        "attention.head_count": full.heads,
        "attention.head_count_kv": _one_or_each([each.kv_heads for each in layers]),
        "attention.key_length": full.head_size,
        "attention.value_length": full.head_size,
        "attention.sliding_window": window if architecture.windows else None,
        f"attention.{epsilon}": float(spec.norm.eps),
        "final_logit_softcapping": spec.head.soft_cap and float(spec.head.soft_cap),
        "expert_count": moe and moe.router.num_experts,
        "expert_used_count": moe and moe.router.top_k,
        "expert_feed_forward_length": moe and moe.size,
    }


def _one_or_each(values: list[int]) -> int | list[int]:
    return values[0] if len(set(values)) == 1 else values


def _ropes(architecture: Architecture, spec: ModelSpec) -> tuple[Keys, Tensors]:
    ropes = {bool(each.window): each.rope for each in attentions(spec) if each.rope}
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


def _scaling(architecture: Architecture, rope: Rope) -> tuple[Keys, Tensors]:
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
            return {
                "type": "yarn",
                "factor": float(rope.factor),
                "original_context_length": length,
                "attn_factor": further,
            }, {}
        case LongRope(attention_factor=1) if architecture.rope_tensor and rope.short_factor == rope.long_factor:
            return {}, {"rope_freqs.weight": np.array(rope.long_factor)}
        case LongRope() if architecture.name == "phi3":
            factors = {"long": rope.long_factor, "short": rope.short_factor}
            length = rope.original_max_position_embeddings
            keys = {"original_context_length": length, "attn_factor": float(rope.attention_factor)}
            return keys, {f"rope_factors_{name}.weight": np.array(each) for name, each in factors.items()}
    kind = type(rope).__name__.removesuffix("Rope").lower()
    raise UnsupportedError(f"llama.cpp's {architecture.name} lacks its rope scaling, {kind} with these settings")
