"""A hybrid of 0.5B random weights beside transformers: Qwen3.5-0.8B's layers, with SmolLM2's vocabulary."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import generation, training
from benchmarks.harness import MODEL, Case, Figures

FOLDER = Path("runs/benchmarks/hybrid")
SIZES = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24, "vocab_size": 49152}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16, "tie_word_embeddings": True}


def prepare() -> None:
    import torch
    import transformers

    if not (FOLDER / "tokenizer.json").exists():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model("qwen3_5_text", **SIZES)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(FOLDER)
        transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)


def case(unit: str, elm: Callable[[str], Figures], peer: Callable[[str], Figures], dtype: str) -> Case:
    return Case(unit, partial(elm, dtype), {"transformers": partial(peer, dtype)}, prepare, model=str(FOLDER))


CASES = {
    "stream_fp32": case(generation.UNIT, generation.elm_stream, generation.torch_stream, "fp32"),
    "stream_bf16": case(generation.UNIT, generation.elm_stream, generation.torch_stream, "bf16"),
    "dense_fp32": case(
        training.UNIT, partial(training.elm_dense, steps=4), partial(training.torch_dense, steps=4), "fp32"
    ),
}
