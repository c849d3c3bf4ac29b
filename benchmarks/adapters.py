"""Eight adapters and their base in one batch, beside the same batch on an engine that has no adapters."""

import json
import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.generation import UNIT, elm_engine, greedy, mixed_work
from benchmarks.harness import MODEL, Case, Figures

FOLDER = Path("runs/benchmarks/adapters")
QV, ATTENTION, MLP = ("q_proj", "v_proj"), ("self_attn",), ("mlp",)
ALL = ATTENTION + MLP
SHAPES = [(8, ALL), (8, QV), (16, ALL), (16, ATTENTION), (32, ALL), (32, MLP), (64, ATTENTION), (128, QV)]
ADAPTERS = {f"adapter{number}": str(FOLDER / str(number)) for number in range(len(SHAPES))}


def prepare() -> None:
    from safetensors.numpy import save_file

    from elm.formats.source import open_safetensors
    from elm.hub import Repository

    random, weights = np.random.default_rng(0), open_safetensors(Repository(MODEL)).tensors
    linears = {name.removesuffix(".weight"): info.shape for name, info in weights.items() if "_proj.weight" in name}
    for folder, (rank, targets) in zip(map(Path, ADAPTERS.values()), SHAPES, strict=True):
        tensors = {
            f"base_model.model.{path}.lora_{half}.weight": 0.02 * random.standard_normal(shape, np.float32)
            for path, (outputs, inputs) in linears.items()
            if any(target in path for target in targets)
            for half, shape in (("A", (rank, inputs)), ("B", (outputs, rank)))
        }
        folder.mkdir(parents=True, exist_ok=True)
        save_file(tensors, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))


def elm_batch(dtype: str, adapters: dict[str, str]) -> Figures:
    """The requests take the adapters and the base in turn."""
    engine = elm_engine(dtype, *(f"inference.adapters.{name}={folder}" for name, folder in adapters.items()))
    prompts, counts = zip(*mixed_work(), strict=True)
    choices = [*adapters, None]
    names = [choices[row % len(choices)] for row in range(len(prompts))]
    start, cpu_start = time.perf_counter(), time.process_time()
    engine.generate(prompts, list(map(greedy, counts)), adapter=names)
    return {"rate": sum(counts) / (time.perf_counter() - start), "cpu_s": time.process_time() - cpu_start}


def case(dtype: str) -> Case:
    return Case(UNIT, partial(elm_batch, dtype, ADAPTERS), {"elm, base alone": partial(elm_batch, dtype, {})}, prepare)


CASES = {"batch_fp32": case("fp32"), "batch_bf16": case("bf16")}
