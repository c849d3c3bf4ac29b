"""All that a GGUF file says of a model besides its weights. It needs only the config, and so refuses early."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import isclose
from typing import Any

import numpy as np

from elm.errors import CheckpointError
from elm.formats.gguf.config import NO_ROTATION, gemma_query_scalar
from elm.layers.ffn.moe import MlpBesideMoESpec
from elm.layers.mixers.attention import AttentionSpec
from elm.layers.mixers.delta_net import DeltaNetSpec
from elm.layers.spec import ModelSpec
from elm.models.description import Description
from elm.ops.rope import LinearRope, Llama3Rope, LongRope, ProportionalRope, Rope, YarnRope

Keys = dict[str, Any]
"""Metadata, without the architecture's name that begins each key. None is left out."""

SILU = ("silu", "swish")
# llama.cpp has only the tanh form, which differs from the exact one by less than f16 rounds.
GELU = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")


class UnsupportedError(Exception):
    """Why llama.cpp would compute the model differently."""


@dataclass(frozen=True)
class GgufArchitecture:
    name: str
    own_keys: Callable[[ModelSpec], Keys] = lambda _: {}
    activations: tuple[str, ...] = SILU
    interleaved: bool = False
    """Whether its rope rotates adjacent pairs of features. elm's pairs the two halves of a head."""
    rope_tensor: bool = False
    """Whether it reads a divisor for each frequency from `rope_freqs.weight`."""
    windows: bool = False
    biases: bool | None = False
    """Whether attention's output and the MLP have them. None where they are optional."""
    tied: bool | None = None
    free_head_size: bool = True
    """False where the heads must add up to the hidden size."""


def require(condition: object, cause: str) -> None:
    if not condition:
        raise UnsupportedError(cause)


def attentions(spec: ModelSpec) -> list[Any]:
    return [block.mixer for block in spec.blocks if isinstance(block.mixer, AttentionSpec)]


def _period(marked: Sequence[bool], what: str) -> int:
    """The n for which each nth layer is marked, and no other."""
    period = marked.index(True) + 1 if any(marked) else len(marked) + 1
    require(all(mark == ((at + 1) % period == 0) for at, mark in enumerate(marked)), f"its {what} are unevenly spaced")
    return period


def _gemma(architecture: str, spec: ModelSpec) -> Keys:
    first = attentions(spec)[0]
    size = gemma_query_scalar(architecture, len(spec.blocks), spec.hidden_size, first.heads, first.head_size)
    require(isclose(first.scale, size**-0.5), f"its query_pre_attn_scalar is not {size}")
    if first.qk_norm is None:
        require(first.soft_cap and spec.head.soft_cap, "it lacks a soft cap")
    period = _period([each.window is None for each in attentions(spec)], "layers of full attention")
    soft_cap = None if first.soft_cap is None else float(first.soft_cap)
    return {"attention.sliding_window_pattern": period, "attn_logit_softcapping": soft_cap}


def _gemma4(spec: ModelSpec) -> Keys:
    layers, per_layer = attentions(spec), spec.blocks[0].per_layer
    sliding = next((each for each in layers if each.window), None)
    require(sliding and not all(each.window for each in layers), "it lacks sliding or full attention")
    assert sliding is not None
    own = [each for each in layers if not each.reuses_state]
    if len(own) < len(layers):
        is_usual = len(own) > 1 and own[-2].window and not own[-1].window
        require(is_usual, "the last layers with keys of their own are not a sliding and a full one")
    return {
        "attention.sliding_window_pattern": [bool(each.window) for each in layers],
        "attention.shared_kv_layers": len(layers) - len(own),
        "attention.key_length_swa": sliding.head_size,
        "attention.value_length_swa": sliding.head_size,
        "rope.dimension_count_swa": sliding.rope.size,
        "embedding_length_per_layer_input": per_layer.size if per_layer else 0,
    }


def _gpt2(spec: ModelSpec) -> Keys:
    require(attentions(spec)[0].scale is None, "it does not scale attention")
    return {}


def _gpt_neox(spec: ModelSpec) -> Keys:
    return {"use_parallel_residual": spec.blocks[0].parallel_residual}


def _granite(spec: ModelSpec) -> Keys:
    return {
        "logit_scale": 1 / spec.head.scale,
        "residual_scale": float(spec.blocks[0].residual_scale),
        "embedding_scale": float(spec.embedding.scale),
        "attention.scale": float(attentions(spec)[0].scale),
    }


def _qwen3_moe(spec: ModelSpec) -> Keys:
    require(all(block.moe for block in spec.blocks), "some of its layers have no experts")
    require(spec.router and spec.router.normalized, "norm_topk_prob is false")
    return {}


def _qwen3_5(spec: ModelSpec) -> Keys:
    delta = next((block.mixer for block in spec.blocks if isinstance(block.mixer, DeltaNetSpec)), None)
    require(delta and delta.key_size == delta.value_size, "its linear attention's keys and values differ in size")
    assert delta is not None
    period = _period([block.mixer != delta for block in spec.blocks], "layers of full attention")
    axes = attentions(spec)[0].rope.axes
    return {
        "full_attention_interval": period,
        "rope.dimension_sections": [axes.count(axis) for axis in range(4)],
        "ssm.conv_kernel": delta.taps,
        "ssm.state_size": delta.key_size,
        "ssm.group_count": delta.key_heads,
        "ssm.time_step_rank": delta.value_heads,
        "ssm.inner_size": delta.value_heads * delta.value_size,
    }


def _smollm3(spec: ModelSpec) -> Keys:
    is_usual = all((each.rope is None) == (at % 4 == 3) for at, each in enumerate(attentions(spec)))
    require(is_usual, "the layers without a rope are not each fourth")
    return {}


_LLAMA = GgufArchitecture("llama", interleaved=True, rope_tensor=True, biases=None)
ARCHITECTURES = {
    "gemma2": GgufArchitecture("gemma2", partial(_gemma, "gemma2"), GELU, windows=True, tied=True),
    "gemma3_text": GgufArchitecture("gemma3", partial(_gemma, "gemma3"), GELU, windows=True),
    "gemma4_text": GgufArchitecture("gemma4", _gemma4, GELU, rope_tensor=True, windows=True),
    "gpt2": GgufArchitecture("gpt2", _gpt2, GELU, biases=True),
    "gpt_neox": GgufArchitecture("gptneox", _gpt_neox, GELU, biases=True, tied=False),
    "granite": GgufArchitecture("granite", _granite, interleaved=True, rope_tensor=True, biases=None),
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "mixtral": _LLAMA,
    "olmo2": GgufArchitecture("olmo2", tied=False, free_head_size=False),
    "phi3": GgufArchitecture("phi3", free_head_size=False),
    "qwen2": GgufArchitecture("qwen2", free_head_size=False),
    "qwen3": GgufArchitecture("qwen3"),
    "qwen3_5_text": GgufArchitecture("qwen35", _qwen3_5),
    "qwen3_moe": GgufArchitecture("qwen3moe", _qwen3_moe),
    "smollm3": GgufArchitecture("smollm3", _smollm3, interleaved=True),
}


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
            require(family in ARCHITECTURES, f"it is a {family} model, and elm writes {', '.join(ARCHITECTURES)}")
            require(description.is_decoder and not description.vision, f"its task is {description.task.name}")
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


def _check(architecture: GgufArchitecture, spec: ModelSpec) -> None:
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


def _sizes(architecture: GgufArchitecture, spec: ModelSpec) -> Keys:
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


def _ropes(architecture: GgufArchitecture, spec: ModelSpec) -> tuple[Keys, Tensors]:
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
