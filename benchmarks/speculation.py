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


def figures(source: Tasks, answer: Callable[[Task], Timing]) -> Figures:
    *reported, warm_up = islice(source(), REPORTED + 1)
    answer(warm_up)
    tokens, first_seconds, seconds = map(sum, zip(*map(answer, reported), strict=True))
    return {"rate": (tokens - REPORTED) / (seconds - first_seconds), "whole_rate": tokens / seconds, "tokens": tokens}


def turns(task: Task) -> list[dict[str, str]]:
    return [{"role": "user", "content": task.prompt}]


def elm_answers(source: Tasks, *overrides: str) -> tuple[Figures, list[list[int]]]:
    import elm

    engine = elm.build_engine(elm.load_config(prepare_elm(MODEL), *overrides))
    engine.warm_up()
    answers: list[list[int]] = []

    def stream(task: Task) -> Iterator[None]:
        answers.append([])
        params = elm.SamplingParams(temperature=0, max_tokens=MAX_TOKENS, json_schema=task.schema)
        for piece in engine.stream(turns(task), params):
            yield answers[-1].extend(piece.token_ids)

    return figures(source, lambda task: timed(stream(task))), answers[1:]


def elm_plain(source: Tasks) -> Figures:
    return elm_answers(source, "inference.speculation=null")[0]


def elm_default(source: Tasks) -> Figures:
    """`same_output` is the share of answers that equal those without speculation, token for token."""
    (speeds, answers), (_, plain) = elm_answers(source), elm_answers(source, "inference.speculation=null")
    return speeds | {"same_output": sum(ours == other for ours, other in zip(answers, plain, strict=True)) / REPORTED}


def llama(source: Tasks, draft_tokens: int = 0, *, constrained: bool = True) -> Figures:
    from llama_cpp import LlamaGrammar
    from llama_cpp.llama_chat_format import Jinja2ChatFormatter
    from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

    lookup = LlamaPromptLookupDecoding(num_pred_tokens=draft_tokens) if draft_tokens else None
    model = load_llama(MODEL, GGUF_TYPE, draft_model=lookup)
    template = Jinja2ChatFormatter(model.metadata["tokenizer.chat_template"], "", "")

    def stream(task: Task) -> Iterator[int]:
        prompt = model.tokenize(template(messages=turns(task)).prompt.encode(), add_bos=False, special=True)
        schema = task.schema if constrained else None
        grammar = schema and LlamaGrammar.from_json_schema(json.dumps(schema), verbose=False)
        for token in islice(model.generate(prompt, temp=0, grammar=grammar), MAX_TOKENS):
            yield token
            if token == model.token_eos():
                return

    return figures(source, lambda task: timed(stream(task)))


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

    return figures(source, answer)


def prepare() -> None:
    prepare_elm(LARGE)
    prepare_gguf(LARGE, GGUF_TYPE)
    prepare_openvino(LARGE)


def case(source: Tasks, **others: Callable[[], Figures]) -> Case:
    peers = {
        "elm, no speculation": partial(elm_plain, source),
        "llama.cpp": partial(llama, source),
        # The binding's default is 10 draft tokens, and it advises fewer on a CPU.
        **{f"llama.cpp, lookup of {count}": partial(llama, source, count) for count in (3, 10)},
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
