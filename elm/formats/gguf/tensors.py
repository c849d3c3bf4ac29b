"""A model's weights under llama.cpp's names, and arranged as it computes with them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from elm.formats.gguf.architectures import GgufArchitecture
from elm.formats.tensors import layer_tensors
from elm.layers.block import BlockSpec
from elm.layers.mixers.delta_net import DeltaNetSpec
from elm.layers.norm import Norm
from elm.models.base import Model
from elm.models.parameters import Parameter

# By the path of a module, or of one parameter, in elm.
_OUTSIDE = {
    "embedding": "token_embd",
    "position_embedding": "position_embd",
    "norm": "output_norm",
    "head": "output",
    "per_layer.table": "per_layer_token_embd",
    "per_layer.projection": "per_layer_model_proj",
    "per_layer.norm": "per_layer_proj_norm",
}
_IN_BLOCK = {
    "attention_norm": "attn_norm",
    **{f"attention.{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "qkv")},
    "attention.o_proj": "attn_output",
    "attention.q_norm": "attn_q_norm",
    "attention.k_norm": "attn_k_norm",
    "attention_output_norm": "post_attention_norm",
    "linear_attention.in_proj_qkv": "attn_qkv",
    "linear_attention.in_proj_z": "attn_gate",
    "linear_attention.in_proj_a": "ssm_alpha",
    "linear_attention.in_proj_b": "ssm_beta",
    "linear_attention.conv1d": "ssm_conv1d",
    "linear_attention.A_log": "ssm_a",
    "linear_attention.dt_bias": "ssm_dt.bias",
    "linear_attention.norm": "ssm_norm",
    "linear_attention.out_proj": "ssm_out",
    "mlp_norm": "ffn_norm",
    **{f"{mlp}.{part}_proj": f"ffn_{part}" for mlp in ("mlp", "mlp.dense") for part in ("gate", "up", "down")},
    "mlp.in_proj": "ffn_up",
    "mlp.gate_up_proj": "ffn_up",
    **{f"{moe}.{part}_experts": f"ffn_{part}_exps" for moe in ("mlp", "mlp.moe") for part in ("gate", "up", "down")},
    "mlp.router": "ffn_gate_inp",
    "mlp.moe.router": "ffn_gate_inp",
    "mlp.moe.router.expert_scales": "ffn_down_exps.scale",
    "mlp.router_norm.weight": "ffn_gate_inp.scale",
    "mlp.dense_norm": "ffn_norm",
    "mlp.dense_output_norm": "post_ffw_norm_1",
    "mlp.moe_norm": "pre_ffw_norm_2",
    "mlp.moe_output_norm": "post_ffw_norm_2",
    "mlp_output_norm": "post_ffw_norm",
    "per_layer.gate": "inp_gate",
    "per_layer.projection": "proj",
    "per_layer.norm": "post_norm",
    "output_scale": "layer_output_scale.weight",
}


def gguf_tensors(model: Model, architecture: GgufArchitecture) -> Iterator[tuple[str, np.ndarray]]:
    for parameter, layer, value in layer_tensors(model):
        name = gguf_name(parameter.name, layer, architecture)
        assert name is not None, parameter.name
        if has_one_added(parameter):
            value = value.astype(np.float32) + 1
        if name.endswith(".ssm_a"):
            value = -np.exp(value)
        block = None if layer is None else model.description.spec.blocks[layer]
        yield name, reordered(name, value, block, architecture)


def gguf_name(path: str, layer: int | None, architecture: GgufArchitecture) -> str | None:
    """Return llama.cpp's name for a parameter's path, or None if it has none, as for a classifier's head."""
    names, start = (_OUTSIDE, "") if layer is None else (_IN_BLOCK, f"blk.{layer}.")
    if architecture.name == "qwen35":
        names = names | {"mlp_norm": "post_attention_norm"}
    path = path.removeprefix("layers.{layer}.")
    module, _, attribute = path.rpartition(".")
    if path in names:
        return start + names[path]
    return f"{start}{names[module]}.{attribute}" if module in names else None


def has_one_added(parameter: Parameter) -> bool:
    return isinstance(parameter.module, Norm) and parameter.module.spec.kind == "rms_plus_one"


def moves_columns(tensor: str) -> bool:
    return ".ssm_out." in tensor


def reordered(tensor: str, value: np.ndarray, block: BlockSpec | None, architecture: GgufArchitecture) -> np.ndarray:
    """Put a tensor's rows in llama.cpp's order, or its columns if it `moves_columns`."""
    if block is None:
        return value
    name = tensor.split(".")[2]
    mixer: Any = block.mixer
    if isinstance(mixer, DeltaNetSpec):
        return _delta_net(name, value, mixer)
    if name in ("attn_q", "attn_k") and architecture.interleaved:
        return value.reshape(-1, 2, mixer.head_size // 2, *value.shape[1:]).swapaxes(1, 2).reshape(value.shape)
    if name == "attn_qkv" and mixer.qkv == "fused_by_head":
        return _transposed_rows(value, mixer.heads, 3)
    return value


def _delta_net(name: str, value: np.ndarray, spec: DeltaNetSpec) -> np.ndarray:
    """elm has a key head's value heads side by side. llama.cpp has the first of each, then the second of each."""

    def tiled(rows: np.ndarray) -> np.ndarray:
        return _transposed_rows(rows, spec.key_heads, spec.value_heads // spec.key_heads)

    match name:
        case "attn_qkv" | "ssm_conv1d":
            others, values = np.split(value, [2 * spec.key_heads * spec.key_size])
            return np.concatenate([others, tiled(values)])
        case "attn_gate" | "ssm_alpha" | "ssm_beta" | "ssm_dt" | "ssm_a":
            return tiled(value)
        case "ssm_out":
            return tiled(value.T).T
    return value


def _transposed_rows(value: np.ndarray, outer: int, inner: int) -> np.ndarray:
    """Regroup `outer` groups of `inner` parts as `inner` groups of `outer` parts."""
    return value.reshape(outer, inner, -1).swapaxes(0, 1).reshape(value.shape)
