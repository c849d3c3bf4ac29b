"""Training and decoding beside PyTorch, on random weights in the shape of Llama-3.2-1B. It needs no network.

ELM_BENCH_TINY=1 shrinks everything, so that a CPU can show that it starts.
"""

import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.ceilings import measure_ceilings
from benchmarks.harness import Case, Figures
from tests.tokenizer import write_tokenizer

TINY = bool(os.environ.get("ELM_BENCH_TINY"))
SHAPE = (320, 64, 128, 2, 4, 2) if TINY else (128256, 2048, 8192, 16, 32, 8)
_NAMES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
CONFIG = dict(zip(_NAMES.split(), SHAPE, strict=True)) | {"model_type": "llama", "tie_word_embeddings": True}
ROWS, LENGTH, STEPS, STREAMS, PROMPT, OUTPUT = (2, 128, 2, 4, 8, 4) if TINY else (8, 2048, 10, 64, 128, 256)
BATCH = np.random.default_rng(0).integers(3, CONFIG["vocab_size"], (ROWS, LENGTH), dtype=np.int32)
PROMPTS = np.random.default_rng(1).integers(3, CONFIG["vocab_size"], (STREAMS, PROMPT))


def seconds(run: Callable[[], Any], warm_ups: int, repeats: int) -> float:
    times = []
    for _ in range(warm_ups + repeats):
        began = time.perf_counter()
        run()
        times.append(time.perf_counter() - began)
    return float(np.median(times[warm_ups:]))


def elm_config(folder: str, *overrides: str) -> Any:
    import elm

    Path(folder, "config.json").write_text(json.dumps(CONFIG))
    write_tokenizer(Path(folder))
    return elm.load_config(folder, "model.from_scratch=true", "loader.dtype=bf16", *overrides)


def elm_train() -> Figures:
    import jax

    from elm.builders.mesh import start_backend
    from elm.builders.training import resolve_training
    from elm.train.learner import Learner

    ceiling = measure_ceilings(128 if TINY else 8192)["bf16"]
    with tempfile.TemporaryDirectory() as folder:
        config = elm_config(folder, f"trainer={{total_batch_size: {ROWS}, max_length: {LENGTH}}}")
        start_backend(config.sharding)
        plan = resolve_training(config, dry_run=True)
        learner = Learner(plan.model.build(), plan.objective, plan.config.trainer)
    learner.start()
    positions = np.indices(BATCH.shape, np.int32)[1]
    batch = {"input_ids": BATCH, "positions": positions, "segment_ids": np.ones_like(BATCH), "trained": positions > 0}
    rate = BATCH.size / seconds(lambda: jax.block_until_ready(learner.train(batch, 0, 1e-5)), 2, STEPS)
    attention = LENGTH * CONFIG["hidden_size"] * CONFIG["num_hidden_layers"]
    flops = 6 * (sum(weight.size for weight in jax.tree.leaves(learner.model)) + attention)
    return {"rate": rate, "share_of_ceiling": rate * flops / ceiling}


def elm_decode() -> Figures:
    import elm

    with tempfile.TemporaryDirectory() as folder:
        settings = f"{{max_num_seqs: {STREAMS}, max_model_len: {PROMPT + OUTPUT}, enable_prefix_caching: false}}"
        engine = elm.build_engine(elm_config(folder, f"inference={settings}"))
    greedy = elm.SamplingParams(max_tokens=OUTPUT, temperature=0, ignore_eos=True)
    return {"rate": STREAMS * OUTPUT / seconds(lambda: engine.generate(PROMPTS.tolist(), greedy), 1, 2)}


def torch_model() -> Any:
    import torch
    import transformers

    with torch.device("cpu" if TINY else "cuda"):
        config = transformers.AutoConfig.for_model(**CONFIG)
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa", dtype=torch.float32)


def torch_train() -> Figures:
    import torch

    model = torch_model().train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, weight_decay=0, fused=True)
    forward = torch.compile(model, backend="eager" if TINY else "inductor")
    batch = torch.tensor(BATCH, dtype=torch.long, device=model.device)

    def step() -> float:
        with torch.autocast(model.device.type, torch.bfloat16):
            loss = forward(batch, labels=batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return {"rate": BATCH.size / seconds(step, 2, STEPS)}


def torch_decode() -> Figures:
    import torch

    model = torch_model().to(torch.bfloat16).eval()
    ids = torch.tensor(PROMPTS, device=model.device)
    options = {"attention_mask": ids > 0, "do_sample": False, "max_new_tokens": OUTPUT, "min_new_tokens": OUTPUT}
    return {"rate": STREAMS * OUTPUT / seconds(lambda: model.generate(ids, **options).cpu(), 1, 2)}


CASES = {
    "training": Case("tokens/s", elm_train, {"PyTorch, compiled": torch_train}),
    "decoding": Case("output tokens/s", elm_decode, {"transformers": torch_decode}),
}
