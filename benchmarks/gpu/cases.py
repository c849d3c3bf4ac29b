"""The models and the work. ELM_BENCH_TINY=1 shrinks both, so that a CPU can show that everything starts."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

TINY = bool(os.environ.get("ELM_BENCH_TINY"))
WARM_UPS, STEPS = (1, 1) if TINY else (3, 8)
# The rate of decoding comes from the difference of two answers' times, which leaves the prompts out. All sequences
# are decoding before the shorter answers end.
SHORT, LONG = (2, 32) if TINY else (48, 176)
LORA = {"rank": 16, "alpha": 32}

_SIZES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim"
_TINY_SIZES = 320, 64, 64, 2, 4, 2, 16


def _model(model_type: str, *sizes: int, tiny: Mapping[str, Any] | None = None, **more: Any) -> dict[str, Any]:
    config = dict(zip(_SIZES.split(), _TINY_SIZES if TINY else sizes, strict=True)) | more
    return {"model_type": model_type, "max_position_embeddings": 131072, **config, **(tiny if TINY and tiny else {})}


LLAMA_1B = _model("llama", 128256, 2048, 8192, 16, 32, 8, 64, tie_word_embeddings=True)
LLAMA_8B = _model("llama", 128256, 4096, 14336, 32, 32, 8, 128)
# Four of Qwen3-30B-A3B's layers, which can train in full on one card. Its whole vocabulary would outweigh them.
MIXTURE = _model(
    "qwen3_moe", 32768, 2048, 6144, 4, 32, 4, 128, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768,
    tiny={"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
)  # fmt: skip
GPT_OSS_20B = _model(
    "gpt_oss", 201088, 2880, 2880, 24, 64, 8, 64, num_local_experts=32, swiglu_alpha=1.702, swiglu_limit=7.0,
    tiny={"num_local_experts": 4},
)  # fmt: skip
QWEN3_5_2B = _model(
    "qwen3_5_text", 248320, 2048, 6144, 24, 8, 2, 256, tie_word_embeddings=True, linear_num_value_heads=16,
    tiny={"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 16},
)  # fmt: skip


@dataclass(frozen=True)
class Work:
    model: dict[str, Any]
    rows: int
    """The rows of a batch, or the sequences that decode at once."""
    length: int
    """The tokens in a row, or in a prompt."""
    kind: str = "decode"
    """`sft`, `grpo` or `decode`."""
    lora: bool = False
    quantization: Mapping[str, str] | None = None
    kernels: tuple[str, ...] = ("attention",)
    """Patterns for the names of the kernels that it must use."""

    def __post_init__(self) -> None:
        if TINY:
            object.__setattr__(self, "rows", min(self.rows, 8 if self.kind == "grpo" else 2))
            object.__setattr__(self, "length", 32)

    @property
    def context(self) -> int:
        """The mean length of a sequence in the decode steps that count."""
        return self.length + (SHORT + LONG) // 2


@dataclass(frozen=True)
class Part:
    cases: Mapping[str, Work]
    """What elm runs. The peer runs the first, and the others are compared with the first."""
    peer_needs: tuple[str, ...] | None = ("torch",)
    """The modules without which PyTorch would not be at its best. With None, the part has no peer."""


def _decoding(rows: int, length: int, *dtypes: str) -> dict[str, Work]:
    plain, kernels = Work(LLAMA_8B, rows, length), ("attention", "product")
    return {"bf16": plain} | {dtype: replace(plain, quantization={"dtype": dtype}, kernels=kernels) for dtype in dtypes}


_LORA_8B, _EXPERTS = Work(LLAMA_8B, 4, 2048, "sft", lora=True), ("attention", "experts")
_MXFP4_EXPERTS = {"dtype": "mxfp4", "pattern": "experts"}
PARTS = {
    "dense": Part({"bf16": Work(LLAMA_1B, 8, 2048, "sft")}),
    "decode_1": Part(_decoding(1, 256, "int4")),
    "lora": Part({"bf16": _LORA_8B, "nf4": replace(_LORA_8B, quantization={"dtype": "nf4"})}, ("torch", "peft")),
    "decode_32": Part(_decoding(32, 256, "int4")),
    "decode_256": Part(_decoding(256, 256, "int4")),
    "decode_32k": Part(_decoding(1, 32768, "int4")),
    "decode_formats": Part(_decoding(32, 256, "nf4", "fp8"), None),
    "decode_experts": Part({"mxfp4": Work(GPT_OSS_20B, 32, 256, quantization=_MXFP4_EXPERTS, kernels=_EXPERTS)}, None),
    "decode_hybrid": Part({"bf16": Work(QWEN3_5_2B, 32, 256, kernels=("attention", "recurrence"))}, None),
    "mixture": Part({"bf16": Work(MIXTURE, 8, 2048, "sft", kernels=_EXPERTS)}),
    "hybrid": Part({"bf16": Work(QWEN3_5_2B, 4, 2048, "sft")}, ("torch", "fla")),
    "grpo": Part({"bf16": Work(LLAMA_1B, 64, 128, "grpo")}, None),
}
