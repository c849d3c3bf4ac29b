"""The type in which each tensor is stored, and its bytes."""

from functools import partial

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from elm.checkpoint.gguf.k_quants import encode_q4_k, encode_q6_k
from elm.console import notice_once
from elm.layers.spec import ModelSpec

_VALUES_AT_ONCE = 2**22
# Small, and either sensitive or read by llama.cpp only as f32.
_EXACT = ("ffn_gate_inp", "ssm_conv1d", "position_embd")
_WITH_SMALLER_BLOCKS = {Type.Q4_K: Type.Q5_0, Type.Q6_K: Type.Q8_0}
_OWN_ENCODERS = {Type.Q4_K: encode_q4_k, Type.Q6_K: encode_q6_k}


def stored_type(name: str, shape: tuple[int, ...], kind: str, spec: ModelSpec) -> Type:
    """`kind` is the file's type, as `--gguf-type` spells it."""
    parts = name.split(".")
    layer, role = (int(parts[1]), parts[2]) if parts[0] == "blk" else (None, parts[0])
    if len(shape) == 1 or role in _EXACT:
        return Type.F32
    # Four bits do far more harm in the head than anywhere else.
    is_head = role == ("token_embd" if spec.head.tied else "output")
    if kind == "q4_k_m":
        stored = Type.Q6_K if is_head else _in_medium_mix(role, layer, spec)
    else:
        stored = Type.Q8_0 if kind == "q4_0" and is_head else Type[kind.upper()]
    while shape[-1] % (block := gguf.GGML_QUANT_SIZES[stored][0]):
        notice_once(f"Rows of {shape[-1]} values do not divide into blocks of {block}, so they take more bits.")
        stored = _WITH_SMALLER_BLOCKS.get(stored, Type.F16)
    return stored


def _in_medium_mix(role: str, layer: int | None, spec: ModelSpec) -> Type:
    """Q4_K_M: v_proj and down_proj are Q6_K in the first and last eighth of the layers, and every third between."""
    if spec.router and spec.router.num_experts == 8 and role in ("attn_k", "attn_v", "attn_output"):
        return Type.Q6_K if role == "attn_output" else Type.Q8_0
    if layer is None or role not in ("attn_v", "attn_qkv", "ffn_down", "ffn_down_exps"):
        return Type.Q4_K
    start, stop = len(spec.blocks) // 8, 7 * len(spec.blocks) // 8
    return Type.Q4_K if start <= layer < stop and (layer - start) % 3 != 2 else Type.Q6_K


def encoded(value: np.ndarray, stored: Type) -> np.ndarray:
    if stored == Type.F32:
        return np.ascontiguousarray(value, np.float32)
    encode = _OWN_ENCODERS.get(stored, partial(gguf.quantize, qtype=stored))
    rows, step = value.reshape(-1, value.shape[-1]), max(1, _VALUES_AT_ONCE // value.shape[-1])
    pieces = [encode(np.ascontiguousarray(rows[at : at + step], np.float32)) for at in range(0, len(rows), step)]
    return np.concatenate(pieces).reshape(*value.shape[:-1], -1)
