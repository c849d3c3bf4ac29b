"""One stream beside llama.cpp, as llama-cpp-python builds it for this processor. Both sides sample greedily."""

import ctypes
import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import LARGE, MODEL, Case, Figures

PROMPT, OUTPUT, PREFILL, REPEATS = 16, 128, 256, 3


def gguf_file(model: str, kind: str) -> Path:
    return Path("runs/benchmark-models", Path(model).name, f"{kind}.gguf")


def figures(generate: Callable[[list[int], int], None]) -> Figures:
    def seconds(prompt_length: int, output_length: int) -> float:
        times = []
        for repeat in range(REPEATS + 1):
            began = time.perf_counter()
            generate(list(range(1000 + repeat, 1000 + repeat + prompt_length)), output_length)
            times.append(time.perf_counter() - began)
        return float(np.median(times[1:]))

    return {
        "rate": OUTPUT / (seconds(PROMPT, OUTPUT + 1) - seconds(PROMPT, 1)),
        "prefill": PREFILL / seconds(PREFILL, 1),
    }


def elm_decode(name: str) -> Figures:
    import elm
    from elm.models.quantizer import size_of

    setting = f"loader={name}" if name in ("fp32", "bf16") else f"quantization={name}"
    engine = elm.build_engine(elm.load_config(MODEL, setting, "inference.enable_prefix_caching=false"))
    greedy = partial(elm.SamplingParams, temperature=0, ignore_eos=True)
    speeds = figures(lambda prompt, count: engine.generate([prompt], greedy(max_tokens=count)))
    return speeds if name == "fp32" else speeds | {"work": size_of(engine.runner.model)}


def prepare(model: str, kind: str) -> None:
    """elm exports bf16, and llama.cpp's own quantizer makes the others from that."""
    import llama_cpp

    if not (source := gguf_file(model, "BF16")).exists():
        source.parent.mkdir(parents=True, exist_ok=True)
        export = ["export", model, "--format", "gguf", "--gguf-type", "bf16", "--out", str(source)]
        subprocess.run([sys.executable, "-m", "elm", *export], check=True)
    if not (target := gguf_file(model, kind)).exists():
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(settings))


def llama_decode(kind: str) -> Figures:
    import llama_cpp

    threads = len(os.sched_getaffinity(0))
    model = llama_cpp.Llama(str(gguf_file(MODEL, kind)), n_threads=threads, n_threads_batch=threads, verbose=False)

    def generate(tokens: list[int], count: int) -> None:
        # The bare evaluation loop, without the binding's sampler, is the fastest that it offers.
        model.reset()
        for _ in range(count):
            model.eval(tokens)
            logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), (model.n_vocab(),))
            tokens = [int(logits.argmax())]

    return figures(generate)


def case(name: str, kind: str, model: str = MODEL, **others: Callable[[], Figures]) -> Case:
    peers = {f"llama.cpp {kind}": partial(llama_decode, kind), **others}
    return Case("tokens/s", partial(elm_decode, name), peers, partial(prepare, model, kind), "memory", model)


CASES = {
    "bf16": case("bf16", "BF16"),
    "int8": case("int8", "Q8_0", elm_fp32=partial(elm_decode, "fp32")),
    "nf4": case("nf4", "IQ4_NL"),
    "int4": case(
        "int4", "IQ4_NL", elm_ternary=partial(elm_decode, "ternary"), elm_binary=partial(elm_decode, "binary")
    ),
    "int8_large": case("int8", "Q8_0", LARGE),
    "int4_large": case("int4", "Q4_K_M", LARGE),
}
