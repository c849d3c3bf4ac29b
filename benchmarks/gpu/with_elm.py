"""elm's side, through the trainer and the engine that users get."""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import jax
import numpy as np

import elm
from benchmarks.ceilings import fastest, measure_ceilings
from benchmarks.gpu.cases import LONG, LORA, SHORT, STEPS, TINY, WARM_UPS, Work
from elm.builders.mesh import start_backend
from elm.config import RunConfig
from elm.layers.ffn.moe import ExpertMatrices
from elm.parallel.hardware import compute_capability, peak_flops
from elm.plan.devices import simulating
from elm.plan.preflight import preflight
from elm.train.costs import training_flops_per_token
from tests.tokenizer import write_tokenizer

# From the makers' data sheets.
_BYTES_PER_SECOND = {"NVIDIA H100 80GB HBM3": 3.35e12, "NVIDIA H200": 4.8e12, "NVIDIA A100-SXM4-80GB": 2.039e12}


def measure(work: Work, folder: Path, overrides: Sequence[str]) -> dict[str, Any]:
    config = _config(work, folder, overrides)
    start_backend(config.sharding)
    device = jax.devices()[0]
    if device.platform == "cpu" and not TINY:
        raise SystemExit("JAX finds no accelerator. ELM_BENCH_TINY=1 runs on a CPU.")
    with _noting_kernels() as kernels:
        figures = _decode(work, config) if work.kind == "decode" else _train(work, config)
    if memory := device.memory_stats():
        figures["peak_gb"] = memory["peak_bytes_in_use"] / 1e9
    figures |= {"kernels": sorted(kernels), "has_kernels": device.platform == "tpu" or compute_capability() >= 8}
    return figures | {"device": device.device_kind, "jax": jax.__version__}


def plan(work: Work, folder: Path, overrides: Sequence[str], devices: str) -> dict[str, Any]:
    """Compile the case for a card that need not be here."""
    config = _config(work, folder, overrides)
    with simulating(devices):
        start_backend(config.sharding)
        facts, has_kernels = preflight(config), compute_capability() >= 8
    if facts["method"] != "compiled":
        raise SystemExit(f"This installation cannot compile for {devices}.")
    used, available = facts["bytes_per_device"] / 1e9, facts["device_bytes"] / 1e9
    if not facts["fits"]:
        raise SystemExit(f"It needs {used:.1f} GB, but has {available:.1f} GB.")
    return {"peak_gb": used, "device": devices, "kernels": facts["kernels"], "has_kernels": has_kernels}


def variety(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [len(set(ids)) / len(ids) for ids in completion_ids]


def _config(work: Work, folder: Path, overrides: Sequence[str]) -> RunConfig:
    file = write_tokenizer(folder / "model") / "tokenizer.json"
    file.with_name("config.json").write_text(json.dumps(work.model))
    # Every id gets a word, so that the engine has text to decode as with a real model.
    tokenizer = json.loads(file.read_text())
    words = tokenizer["model"]["vocab"]
    words |= {f"Ġw{number}": number for number in range(len(words), work.model["vocab_size"])}
    file.write_text(json.dumps(tokenizer))

    config: dict[str, Any] = {"model": {"name_or_path": str(file.parent), "from_scratch": True}}
    config |= {"loader": {"dtype": "bf16"}, "quantization": work.quantization}
    # Random weights answer in loops, which prompt lookup would guess.
    inference = {"speculation": None}
    if work.kind == "decode":
        inference |= {"max_num_seqs": work.rows, "max_model_len": work.length + LONG, "enable_prefix_caching": False}
    else:
        trainer = {"trainer_type": work.kind, "total_batch_size": work.rows, "max_length": work.length}
        trainer |= {"lora": LORA if work.lora else None, "save_directory": str(folder / "run"), "learning_rate": 1e-6}
        if work.kind == "grpo":
            answer = 8 if TINY else 256
            trainer |= {"max_completion_length": answer, "max_length": 2 * work.length + answer}
            trainer["rewards"] = [{"function": f"{__name__}:variety"}]
        config["trainer"] = trainer
    if work.kind != "sft":
        config["inference"] = inference
    return elm.load_config(config, *overrides)


@contextmanager
def _noting_kernels() -> Iterator[set[str]]:
    """Collect the back ends that are chosen, by the scopes that name them in a program."""
    kernels, named_scope = set(), jax.named_scope

    def noting(name: str) -> Any:
        if name.startswith("kernel="):
            kernels.add(name.removeprefix("kernel="))
        return named_scope(name)

    with patch("jax.named_scope", noting):
        yield kernels


def _random_ids(work: Work, rows: int) -> list[list[int]]:
    return np.random.default_rng(0).integers(3, work.model["vocab_size"], (rows, work.length)).tolist()


def _ceiling(name: str) -> float:
    return measure_ceilings(128 if TINY else 8192)[name]


class _Measured(Exception):
    """Ends a run before it saves and exports its weights."""


def _train(work: Work, config: RunConfig) -> dict[str, float]:
    """A step lasts from one callback to the next, so the host's work counts."""
    marks, tokens = [], []

    def clock(step: int, metrics: dict[str, float]) -> None:
        marks.append(time.perf_counter())
        tokens.append(work.rows * metrics.get("completion_length", work.length))
        if step == WARM_UPS + STEPS:
            raise _Measured

    ids = _random_ids(work, work.rows * (WARM_UPS + STEPS))
    if work.kind == "grpo":
        # Each letter is a token, since the tokenizer merges no capitals.
        rows: list[Any] = [{"prompt": "".join(chr(ord("A") + token % 26) for token in row)} for row in ids]
    else:
        rows = [{"input_ids": row} for row in ids]
    trainer = elm.build_trainer(config, rows, callbacks=[clock])
    with suppress(_Measured):
        trainer.train()
    rate = float(np.median((tokens[1:] / np.diff(marks))[-STEPS:]))
    if work.kind == "grpo":
        return {"rate": rate}
    flops = training_flops_per_token(trainer.model, config.trainer, work.length)
    peak = peak_flops(jax.devices()[0]) or _ceiling("bf16")
    return {"rate": rate, "mfu": rate * flops / peak, "peak_tflops": peak / 1e12}


def _decode(work: Work, config: RunConfig) -> dict[str, float]:
    model = elm.build_model(config)
    engine, prompts = elm.build_engine(config, model), _random_ids(work, work.rows)

    def seconds(count: int) -> float:
        greedy = elm.SamplingParams(max_tokens=count, temperature=0, ignore_eos=True)
        return fastest(lambda: engine.generate(prompts, greedy), 3)  # The first of them compiles.

    short, long = seconds(SHORT), seconds(LONG)
    step = (long - short) / (LONG - SHORT)
    peak = _BYTES_PER_SECOND.get(jax.devices()[0].device_kind) or _ceiling("memory")
    return {
        "rate": work.rows / step,
        "step_ms": 1000 * step,
        "bandwidth_share": (_weight_bytes(work, model) + _state_bytes(work, config)) / step / peak,
        "peak_gb_per_second": peak / 1e9,
        "prefill_rate": work.rows * work.length / (short - (SHORT - 1) * step),
    }


def _weight_bytes(work: Work, model: Any) -> float:
    """Count what a decode step must read: no embeddings but tied ones, and the experts that uniform routing chooses."""
    router, total = model.description.spec.router, 0.0
    for parameter in model.parameters():
        share = parameter.name != "embedding.weight" or parameter.module is model.tied_table
        if isinstance(parameter.module, ExpertMatrices):
            share = 1 - (1 - router.top_k / router.num_experts) ** work.rows
        total += share * parameter.variable.get_value().nbytes
    return total


def _state_bytes(work: Work, config: RunConfig) -> float:
    """Count the keys and values that a decode step reads, and a recurrent state, which it also writes."""
    return work.rows * sum(
        pool.get("bytes_per_token", 0) * min(work.context, pool.get("window", work.context))
        + 2 * pool.get("bytes_per_sequence", 0)
        for pool in preflight(config, compiled=False)["state"]
    )
