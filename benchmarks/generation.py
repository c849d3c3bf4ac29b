"""Generation beside `transformers.generate`. Every answer runs to its full length, after a warm-up."""

import json
import re
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from benchmarks.engines import model_file, prepare_elm, prepare_gguf
from benchmarks.harness import LARGE, MODEL, Case, Figures

Work = list[tuple[list[int], int]]
PEER_BATCH = 16
GGUF_TYPES = ("Q4_0", "Q4_K_M")
# Answers to random tokens are loops, which prompt lookup would guess. benchmarks/speculation.py has real tasks.
NO_SPECULATION = "inference.speculation=null"


def prompt_of(length: int, seed: int) -> list[int]:
    return np.random.default_rng(seed).integers(100, 30_000, length).tolist()


def mixed_work() -> Work:
    """64 prompts of 16 to 128 tokens that share no prefix, with answers of 16 to 128."""
    lengths = np.random.default_rng(0).integers(16, 129, (64, 2)).tolist()
    return [(prompt_of(prompt, seed), answer) for seed, (prompt, answer) in enumerate(lengths)]


def elm_engine(dtype: str, *overrides: str) -> Any:
    import elm

    engine = elm.build_engine(elm.load_config(MODEL, f"loader.dtype={dtype}", NO_SPECULATION, *overrides))
    engine.warm_up()
    elm_marks(engine, prompt_of(32, 99), 4)
    return engine


def greedy(count: int) -> Any:
    import elm

    return elm.SamplingParams(max_tokens=count, temperature=0, ignore_eos=True)


def elm_marks(engine: Any, prompt: list[int], count: int) -> list[float]:
    start = time.perf_counter()
    return [time.perf_counter() - start for _ in engine.stream(prompt, greedy(count))]


def stream_figures(marks: list[float]) -> Figures:
    return {"rate": (len(marks) - 1) / (marks[-1] - marks[0]), "first_token_ms": 1000 * marks[0]}


def elm_stream(dtype: str, *overrides: str) -> Figures:
    return stream_figures(elm_marks(elm_engine(dtype, *overrides), prompt_of(32, 0), 128))


def elm_batch(dtype: str) -> Figures:
    engine, (prompts, counts) = elm_engine(dtype), zip(*mixed_work(), strict=True)
    start = time.perf_counter()
    engine.generate(prompts, list(map(greedy, counts)))
    return {"rate": sum(counts) / (time.perf_counter() - start)}


def elm_prefix(dtype: str, cached: bool) -> Figures:
    engine = elm_engine(dtype, f"inference.enable_prefix_caching={cached}")
    _, seconds = (elm_marks(engine, prompt_of(1000, 0) + prompt_of(8, seed), 1)[0] for seed in (1, 2))
    return {"rate": 1 / seconds, "first_token_ms": 1000 * seconds}


@contextmanager
def elm_server(*overrides: str) -> Iterator[str]:
    command = [sys.executable, "-m", "elm", "serve", MODEL, *overrides, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield next(found[0] for line in process.stderr or () if (found := re.search(r"http://\S+/v1", line)))
        finally:
            process.terminate()


def post_json(url: str, body: dict[str, Any]) -> Any:
    with urllib.request.urlopen(url, json.dumps(body).encode()) as response:
        return json.load(response)


def post(address: str, work: tuple[list[int], int]) -> int:
    body = {"prompt": work[0], "max_tokens": work[1], "temperature": 0, "ignore_eos": True}
    return post_json(f"{address}/completions", body)["usage"]["completion_tokens"]


def elm_http(dtype: str) -> Figures:
    start = time.perf_counter()
    with elm_server(f"loader.dtype={dtype}", NO_SPECULATION) as address, ThreadPoolExecutor(64) as clients:
        post(address, (prompt_of(32, 99), 1))
        ready = time.perf_counter()
        tokens = sum(clients.map(partial(post, address), mixed_work()))
        return {"rate": tokens / (time.perf_counter() - ready), "start_up_s": ready - start}


def torch_generator(dtype: str) -> Any:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, dtype={"fp32": torch.float32, "bf16": torch.bfloat16}[dtype]
    )

    def generate(work: Work, **options: Any) -> None:
        width, count = max(len(prompt) for prompt, _ in work), max(count for _, count in work)
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt, _ in work])
        model.generate(
            ids, attention_mask=ids > 0, do_sample=False, max_new_tokens=count, min_new_tokens=count, **options
        )

    generate([(prompt_of(32, 99), 4)])
    return generate


def torch_stream(dtype: str) -> Figures:
    generate, marks = torch_generator(dtype), []

    class Clock:
        def put(self, _: Any) -> None:
            marks.append(time.perf_counter())

        def end(self) -> None:
            pass

    # The first mark is the prompt.
    generate([(prompt_of(32, 0), 128)], streamer=Clock())
    return stream_figures([mark - marks[0] for mark in marks[1:]])


def torch_batch(dtype: str) -> Figures:
    generate, work = torch_generator(dtype), mixed_work()
    start = time.perf_counter()
    for first in range(0, len(work), PEER_BATCH):
        generate(work[first : first + PEER_BATCH])
    return {"rate": sum(count for _, count in work) / (time.perf_counter() - start)}


_SCRIPT = f"""
import transformers
tokenizer = transformers.AutoTokenizer.from_pretrained({MODEL!r})
model = transformers.AutoModelForCausalLM.from_pretrained({MODEL!r})
print(tokenizer.decode(model.generate(**tokenizer("Once upon a time", return_tensors="pt"), max_new_tokens=1)[0, -1]))
"""
_LLAMA_SCRIPT = f"""
from benchmarks.engines import load_llama
print(load_llama({LARGE!r}, "{{}}")("Once upon a time", max_tokens=1)["choices"][0]["text"])
"""


def elm_first_token(model: str) -> Figures:
    return whole_command("-m", "elm", "generate", model, "--raw", "--prompt", "Once upon a time", "--max-tokens=1")


def prepare_int4() -> None:
    prepare_elm(LARGE)
    for kind in GGUF_TYPES:
        prepare_gguf(LARGE, kind)


def whole_command(*arguments: str) -> Figures:
    """The second of two runs, so that all caches are warm."""
    for _ in range(2):
        start = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True)
    return {"rate": 1 / (took := time.perf_counter() - start), "seconds": took}


UNIT = "output tokens/s"
CASES = {
    "stream_fp32": Case(UNIT, partial(elm_stream, "fp32"), {"transformers": partial(torch_stream, "fp32")}),
    "batch_fp32": Case(UNIT, partial(elm_batch, "fp32"), {"transformers": partial(torch_batch, "fp32")}),
    "http_bf16": Case(UNIT, partial(elm_http, "bf16"), {"transformers": partial(torch_batch, "bf16")}),
    "first_token": Case(
        "commands/s", partial(elm_first_token, MODEL), {"transformers": partial(whole_command, "-c", _SCRIPT)}
    ),
    "first_token_int4": Case(
        "commands/s",
        partial(elm_first_token, str(model_file(LARGE, "elm-int4"))),
        {f"llama.cpp {kind}": partial(whole_command, "-c", _LLAMA_SCRIPT.format(kind)) for kind in GGUF_TYPES},
        prepare_int4,
        model=LARGE,
    ),
    "prefix_fp32": Case(
        "first tokens/s",
        partial(elm_prefix, "fp32", True),
        {"elm, no prefix cache": partial(elm_prefix, "fp32", False)},
    ),
}
