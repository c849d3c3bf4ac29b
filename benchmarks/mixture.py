"""A mixture of 1B random weights beside llama.cpp: Qwen3's layers, in which a token uses 4 of 32 experts."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import decoding
from benchmarks.engines import prepare_random

FOLDER = Path("runs/benchmarks/mixture")
SIZES = {"hidden_size": 1024, "moe_intermediate_size": 768, "num_experts": 32, "num_experts_per_tok": 4}
SIZES |= {"num_hidden_layers": 12, "num_attention_heads": 16, "num_key_value_heads": 4, "norm_topk_prob": True}


def prepare(name: str, kind: str) -> None:
    prepare_random(FOLDER, "qwen3_moe", SIZES)
    decoding.prepare(str(FOLDER), name, kind)


CASES = {
    "int4": replace(decoding.case("int4", "Q4_0", str(FOLDER)), prepare=partial(prepare, "int4", "Q4_0"), ceiling=None)
}
