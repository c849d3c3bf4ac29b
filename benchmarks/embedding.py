"""Embedding texts beside sentence-transformers and OpenVINO GenAI, from the strings to the vectors."""

import json
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks import engines
from benchmarks.harness import MODEL, Case, Figures, shared_file, training_dtype

Texts = Callable[[], list[str]]
PASSES = 3


def paragraphs(count: int) -> list[str]:
    """WikiText's lines as they come: headings of a few tokens, and paragraphs of up to several hundred."""
    lines = shared_file("data/wikitext2_test.txt").read_text().splitlines()
    return [line.strip() for line in lines if line.strip()][:count]


def queries() -> list[str]:
    return [row["instruction"] for row in json.loads(shared_file("data/alpaca_en.json").read_text())[:256]]


def timed(embed: Callable[[list[str]], Any], source: Texts, request: int) -> Figures:
    """`request` texts are handed over at once. The first pass, in which elm compiles, is reported apart."""
    corpus, seconds = source(), []
    for _ in range(1 + PASSES):
        start = time.perf_counter()
        for at in range(0, len(corpus), request):
            embed(corpus[at : at + request])
        seconds.append(time.perf_counter() - start)
    return {"rate": PASSES * len(corpus) / sum(seconds[1:]), "first_pass_s": seconds[0]}


def elm_embed(source: Texts, request: int) -> Figures:
    import elm

    return timed(elm.build_engine(MODEL).embed, source, request)


def torch_embed(source: Texts, request: int) -> Figures:
    import torch
    from sentence_transformers import SentenceTransformer

    options = {"dtype": torch.bfloat16 if training_dtype() == "bf16" else torch.float32}
    return timed(SentenceTransformer(MODEL, device="cpu", model_kwargs=options).encode, source, request)


def openvino_embed(source: Texts, request: int) -> Figures:
    """The pipeline pads a batch to its longest text, so it gets small batches of sorted texts, which suit it best."""
    from openvino_genai import TextEmbeddingPipeline as Pipeline

    config = Pipeline.Config(max_length=256, pooling_type=Pipeline.PoolingType.MEAN)
    pipeline = Pipeline(engines.model_file(MODEL, "openvino-fp32"), "CPU", config)

    def embed(texts: list[str]) -> list[Any]:
        texts = sorted(texts, key=len)
        return [pipeline.embed_documents(texts[at : at + 4]) for at in range(0, len(texts), 4)]

    return timed(embed, source, request)


def case(name: str, source: Texts, request: int, *, openvino: bool = True) -> Case:
    model, peers = f"sentence-transformers/{name}", {"sentence-transformers": partial(torch_embed, source, request)}
    if not openvino:
        return Case("texts/s", partial(elm_embed, source, request), peers, model=model)
    peers["OpenVINO"] = partial(openvino_embed, source, request)
    prepare = partial(
        engines.prepare_openvino, model, "fp32", "--task", "feature-extraction", "--library", "transformers"
    )
    return Case("texts/s", partial(elm_embed, source, request), peers, prepare, model=model)


CASES = {
    "minilm_corpus": case("all-MiniLM-L6-v2", partial(paragraphs, 256), 256),
    "minilm_query": case("all-MiniLM-L6-v2", queries, 1),
    "mpnet_requests": case("all-mpnet-base-v2", partial(paragraphs, 16), 16, openvino=False),
}
