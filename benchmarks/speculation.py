"""Greedy answers to real tasks, one at a time, from each engine with its defaults and with its prompt lookup.

`rate` counts the tokens after each answer's first, and `whole_rate` includes the time to read the prompts.
"""

import json
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from benchmarks import tasks
from benchmarks.engines import load_llama, load_openvino, prepare_elm, prepare_gguf, prepare_openvino
from benchmarks.harness import LARGE, MODEL, Case, Figures
from benchmarks.tasks import REPORTED, Task

Tasks = Callable[[], Iterator[Task]]
MAX_TOKENS = 256
# llama.cpp repacks this type, which makes it the fastest in four bits.
GGUF_TYPE = "Q4_0"


class Timing(NamedTuple):
    tokens: int
    first_seconds: float
    seconds: float


def timed(tokens: Iterable[Any]) -> Timing:
    start = time.perf_counter()
    marks = [time.perf_counter() - start for _ in tokens]
    return Timing(len(marks), marks[0], marks[-1])


def figures(timings: Iterable[Timing]) -> Figures:
    tokens, first_seconds, seconds = map(sum, zip(*timings, strict=True))
    return {"rate": (tokens - REPORTED) / (seconds - first_seconds), "whole_rate": tokens / seconds, "tokens": tokens}


def answers(source: Tasks, answer: Callable[[Task], Any]) -> list[Any]:
    *reported, warm_up = islice(source(), REPORTED + 1)
    answer(warm_up)
    return list(map(answer, reported))


def turns(task: Task) -> list[dict[str, str]]:
    return [{"role": "user", "content": task.prompt}]


def elm_default(source: Tasks) -> Figures:
    """Each task is also answered without speculation, straight after, since a machine drifts by more than 3%."""
    import elm

    configs = [elm.load_config(prepare_elm(MODEL), *more) for more in ([], ["inference.speculation=null"])]
    engines = list(map(elm.build_engine, configs))
    for engine in engines:
        engine.warm_up()

    def answer(engine: Any, task: Task) -> tuple[Timing, list[int]]:
        ids: list[int] = []
        params = elm.SamplingParams(temperature=0, max_tokens=MAX_TOKENS, json_schema=task.schema)
        return timed(ids.extend(piece.token_ids) for piece in engine.stream(turns(task), params)), ids

    pairs = answers(source, lambda task: [answer(engine, task) for engine in engines])
    default, plain = (figures(timing for timing, _ in side) for side in zip(*pairs, strict=True))
    same = sum(ours[1] == other[1] for ours, other in pairs) / REPORTED
    return default | {"rate_without_speculation": plain["rate"], "same_output": same}


def llama(source: Tasks, draft_tokens: int = 0, *, constrained: bool = True) -> Figures:
    from llama_cpp import LlamaGrammar
    from llama_cpp.llama_chat_format import Jinja2ChatFormatter
    from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

    lookup = LlamaPromptLookupDecoding(num_pred_tokens=draft_tokens) if draft_tokens else None
    # The binding keeps every logit for a draft, but makes room for them only if asked.
    model = load_llama(MODEL, GGUF_TYPE, draft_model=lookup, logits_all=bool(lookup))
    template = Jinja2ChatFormatter(model.metadata["tokenizer.chat_template"], "", "")

    def stream(task: Task) -> Iterator[int]:
        prompt = model.tokenize(template(messages=turns(task)).prompt.encode(), add_bos=False, special=True)
        schema = task.schema if constrained else None
        grammar = schema and LlamaGrammar.from_json_schema(json.dumps(schema), verbose=False)
        for token in islice(model.generate(prompt, temp=0, grammar=grammar), MAX_TOKENS):
            yield token
            if token == model.token_eos():
                return

    return figures(answers(source, lambda task: timed(stream(task))))


def openvino(source: Tasks, draft_tokens: int = 0) -> Figures:
    from openvino_genai import StructuredOutputConfig

    pipeline = load_openvino(MODEL, **({"prompt_lookup": True} if draft_tokens else {}))

    def answer(task: Task) -> Timing:
        config = pipeline.get_generation_config()
        config.do_sample, config.max_new_tokens = False, MAX_TOKENS
        if draft_tokens:
            config.num_assistant_tokens, config.max_ngram_size = draft_tokens, 3
        if task.schema:
            config.structured_output_config = StructuredOutputConfig(json_schema=json.dumps(task.schema))
        start = time.perf_counter()
        metrics = pipeline.generate([task.prompt], config).perf_metrics
        return Timing(metrics.get_num_generated_tokens(), metrics.get_ttft().mean / 1000, time.perf_counter() - start)

    return figures(answers(source, answer))


def prepare() -> None:
    prepare_elm(LARGE)
    prepare_gguf(LARGE, GGUF_TYPE)
    prepare_openvino(LARGE)


def case(source: Tasks, **others: Callable[[], Figures]) -> Case:
    peers = {
        "llama.cpp": partial(llama, source),
        # The binding's default is 10 draft tokens, and it advises fewer on a CPU.
        "llama.cpp, lookup of 3": partial(llama, source, 3),
        "OpenVINO": partial(openvino, source),
        "OpenVINO, lookup of 5": partial(openvino, source, 5),
    }
    return Case("output tokens/s", partial(elm_default, source), peers | others, prepare, model=LARGE)


CASES = {
    "editing": case(tasks.editing),
    "extraction": case(tasks.extraction),
    # The binding masks the whole vocabulary for each token, which llama.cpp's own server avoids.
    "json": case(tasks.structured, **{"llama.cpp, no schema": partial(llama, tasks.structured, constrained=False)}),
    "chat": case(tasks.chat),
}
