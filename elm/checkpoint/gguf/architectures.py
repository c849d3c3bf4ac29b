"""llama.cpp's architectures: what each can compute, and the keys that are its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import isclose
from typing import Any

from elm.gguf_file.config import gemma_query_scalar
from elm.layers.attention import AttentionSpec
from elm.layers.delta_net import DeltaNetSpec
from elm.layers.spec import ModelSpec

Keys = dict[str, Any]
"""Metadata, without the architecture's name that begins each key. None is left out."""

SILU = ("silu", "swish")
# llama.cpp has only the tanh form, which differs from the exact one by less than f16 rounds.
GELU = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")


class UnsupportedError(Exception):
    """Why llama.cpp would compute the model differently."""


@dataclass(frozen=True)
class Architecture:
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


_LLAMA = Architecture("llama", interleaved=True, rope_tensor=True, biases=None)
ARCHITECTURES = {
    "gemma2": Architecture("gemma2", partial(_gemma, "gemma2"), GELU, windows=True, tied=True),
    "gemma3_text": Architecture("gemma3", partial(_gemma, "gemma3"), GELU, windows=True),
    "gemma4_text": Architecture("gemma4", _gemma4, GELU, rope_tensor=True, windows=True),
    "gpt2": Architecture("gpt2", _gpt2, GELU, biases=True),
    "gpt_neox": Architecture("gptneox", _gpt_neox, GELU, biases=True, tied=False),
    "granite": Architecture("granite", _granite, interleaved=True, rope_tensor=True, biases=None),
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "mixtral": _LLAMA,
    "olmo2": Architecture("olmo2", tied=False, free_head_size=False),
    "phi3": Architecture("phi3", free_head_size=False),
    "qwen2": Architecture("qwen2", free_head_size=False),
    "qwen3": Architecture("qwen3"),
    "qwen3_5_text": Architecture("qwen35", _qwen3_5),
    "qwen3_moe": Architecture("qwen3moe", _qwen3_moe),
    "smollm3": Architecture("smollm3", _smollm3, interleaved=True),
}
