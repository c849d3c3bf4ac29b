"""Embedding texts of mixed lengths beside sentence-transformers, from the strings to the vectors."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks.harness import MODEL, Case, Figures, shared_file

UNIT = "texts/s"


def texts(count: int) -> list[str]:
    """WikiText's lines as they come: headings of a few tokens, and paragraphs of up to several hundred."""
    lines = shared_file("data/wikitext2_test.txt").read_text().splitlines()
    return [line.strip() for line in lines if line.strip()][:count]


def timed(embed: Callable[[list[str]], Any], count: int, request: int) -> Figures:
    """The first pass, in which elm compiles, is reported apart."""
    corpus, seconds = texts(count), []
    for _ in range(2):
        start = time.perf_counter()
        for at in range(0, len(corpus), request):
            embed(corpus[at : at + request])
        seconds.append(time.perf_counter() - start)
    return {"rate": len(corpus) / seconds[1], "first_pass_s": seconds[0]}


def elm_embed(dtype: str, count: int, request: int) -> Figures:
    import elm

    return timed(elm.build_engine(elm.load_config(MODEL, f"loader.dtype={dtype}")).embed, count, request)


def peer_embed(dtype: str, count: int, request: int) -> Figures:
    import torch
    from sentence_transformers import SentenceTransformer

    options = {"dtype": torch.float32 if dtype == "fp32" else torch.bfloat16}
    return timed(SentenceTransformer(MODEL, device="cpu", model_kwargs=options).encode, count, request)


def case(model: str, dtype: str, count: int, request: int) -> Case:
    """`request` texts are handed over at once. The peer sorts those by length, and pads batches of 32."""
    peers = {"sentence-transformers": partial(peer_embed, dtype, count, request)}
    return Case(UNIT, partial(elm_embed, dtype, count, request), peers, model=f"sentence-transformers/{model}")


CASES = {
    "minilm_corpus": case("all-MiniLM-L6-v2", "fp32", 128, 128),
    "minilm_requests": case("all-MiniLM-L6-v2", "fp32", 128, 32),
    "mpnet_requests": case("all-mpnet-base-v2", "fp32", 16, 16),
}
