"""Greedy decoding and prefill beside llama.cpp, as built for this processor, and OpenVINO GenAI. Nothing speculates.

`ELM_BENCH_LLAMA` may name the `llama-bench` of another build or a fork, with any flags, which then competes too.
"""

import json
import os
import shlex
import statistics
import subprocess
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks import engines
from benchmarks.harness import LARGE, MODEL, Case, Figures

SHORT, LONG, OUTPUT, REQUESTS = 512, 3000, 64, 16
Generate = Callable[[list[list[int]], int], list[float]]
"""Continues each prompt by so many tokens. For a single prompt, it returns the clock at each of them."""


def figures(generate: Generate, *, whole: bool) -> Figures:
    """With `whole`, it also times a long prompt and many requests at once."""
    random = np.random.default_rng(0)

    def prompts(count: int, length: int) -> list[list[int]]:
        return random.integers(1000, 30000, (count, length)).tolist()

    def rates(length: int, repeats: int) -> tuple[float, float]:
        runs = [(time.perf_counter(), generate(prompts(1, length), OUTPUT + 1)) for _ in range(repeats)]
        prefill = statistics.median(length / (times[0] - start) for start, times in runs)
        return prefill, statistics.median(OUTPUT / (times[-1] - times[0]) for _, times in runs)

    for length in (16, SHORT):  # This compiles.
        generate(prompts(1, length), 2)
    found = {"rate": rates(16, 3)[1], f"prefill_{SHORT}": rates(SHORT, 1)[0]}
    if whole:
        generate(prompts(1, LONG % 256), 2)
        found[f"prefill_{LONG}"], found[f"decode_after_{LONG}"] = rates(LONG, 1)
        generate(prompts(REQUESTS, 32), 4)
        start = time.perf_counter()
        generate(prompts(REQUESTS, 32), OUTPUT)
        found[f"{REQUESTS}_at_once"] = REQUESTS * OUTPUT / (time.perf_counter() - start)
    return found


def elm_decode(name: str, whole: bool = False) -> Figures:
    import elm
    from elm.models.quantizer import size_of

    source = [MODEL, f"loader={name}"] if name in ("fp32", "bf16") else [str(engines.model_file(MODEL, f"elm-{name}"))]
    engine = elm.build_engine(elm.load_config(*source, "inference.speculation=null"))

    def generate(prompts: list[list[int]], count: int) -> list[float]:
        greedy = elm.SamplingParams(temperature=0, ignore_eos=True, max_tokens=count)
        if len(prompts) == 1:
            return [time.perf_counter() for _ in engine.stream(prompts[0], greedy)]
        engine.generate(prompts, greedy)
        return []

    return figures(generate, whole=whole) | {"work": size_of(engine.runner.model)}


def llama_decode(kind: str) -> Figures:
    import llama_cpp

    model = engines.load_llama(MODEL, kind)

    def generate(prompts: list[list[int]], count: int) -> list[float]:
        # The bare evaluation loop, without the binding's sampler, is the fastest that it offers.
        model.reset()
        tokens, times = prompts[0], []
        for _ in range(count):
            model.eval(tokens)
            logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), (model.n_vocab(),))
            tokens = [int(logits.argmax())]
            times.append(time.perf_counter())
        return times

    return figures(generate, whole=False)


def llama_bench(kind: str) -> Figures:
    """The program samples nothing, and its decoding starts from an empty cache."""
    command = [*shlex.split(os.environ["ELM_BENCH_LLAMA"]), "-m", engines.gguf_file(MODEL, kind), "-o", "json"]
    sizes = ["-t", engines.THREADS, "-p", SHORT, "-n", OUTPUT, "-r", 3]
    prefill, decode = json.loads(subprocess.check_output([*command, *map(str, sizes)]))
    return {"rate": statistics.median(decode["samples_ts"]), f"prefill_{SHORT}": max(prefill["samples_ts"])}


def openvino_decode() -> Figures:
    from openvino import Tensor
    from openvino_genai import TokenizedInputs

    pipeline = engines.load_openvino(MODEL)

    def generate(prompts: list[list[int]], count: int) -> list[float]:
        start, ids = time.perf_counter(), TokenizedInputs(Tensor(np.array(prompts)), Tensor(np.ones_like(prompts)))
        metrics = pipeline.generate(ids, max_new_tokens=count, ignore_eos=True, do_sample=False).perf_metrics
        return [start + metrics.get_ttft().mean / 1e3, time.perf_counter()]

    return figures(generate, whole=True)


def prepare(model: str, name: str, kind: str, openvino: bool = False) -> None:
    engines.prepare_gguf(model, kind)
    if name != "bf16":
        engines.prepare_elm(model, name)
    if openvino:
        engines.prepare_openvino(model)


def case(name: str, kind: str, model: str = MODEL) -> Case:
    peers = {f"llama.cpp {kind}": partial(llama_decode, kind)}
    return Case("tokens/s", partial(elm_decode, name), peers, partial(prepare, model, name, kind), "memory", model)


FASTEST = {"llama.cpp Q4_0": partial(llama_decode, "Q4_0"), "OpenVINO int4": openvino_decode}
if "ELM_BENCH_LLAMA" in os.environ:
    FASTEST["llama-bench Q4_0"] = partial(llama_bench, "Q4_0")

CASES = {
    "bf16": case("bf16", "BF16"),
    "int8": case("int8", "Q8_0"),
    "nf4": case("nf4", "IQ4_NL"),
    "int4": case("int4", "Q4_0"),
    "int8_large": case("int8", "Q8_0", LARGE),
    "int4_large": Case(
        "tokens/s",
        partial(elm_decode, "int4", True),
        FASTEST,
        partial(prepare, LARGE, "int4", "Q4_0", True),
        model=LARGE,
    ),
}
