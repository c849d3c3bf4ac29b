"""A hybrid of 0.5B random weights beside transformers: Qwen3.5-0.8B's layers, with SmolLM2's vocabulary."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import generation, training
from benchmarks.engines import prepare_random
from benchmarks.harness import Case, Figures

FOLDER = Path("runs/benchmarks/hybrid")
SIZES = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16, "tie_word_embeddings": True}


def case(unit: str, elm: Callable[[str], Figures], peer: Callable[[str], Figures], dtype: str) -> Case:
    prepare = partial(prepare_random, FOLDER, "qwen3_5_text", SIZES)
    return Case(unit, partial(elm, dtype), {"transformers": partial(peer, dtype)}, prepare, model=str(FOLDER))


CASES = {
    "stream_fp32": case(generation.UNIT, generation.elm_stream, generation.torch_stream, "fp32"),
    "stream_bf16": case(generation.UNIT, generation.elm_stream, generation.torch_stream, "bf16"),
    "dense_fp32": case(
        training.UNIT, partial(training.elm_dense, steps=4), partial(training.torch_dense, steps=4), "fp32"
    ),
}
