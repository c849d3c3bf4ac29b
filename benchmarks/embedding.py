"""Embedding texts beside sentence-transformers and OpenVINO, from the strings to the vectors."""

import json
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks import engines
from benchmarks.harness import MODEL, Case, Figures, shared_file, training_dtype

Texts = Callable[[], list[str]]
PASSES = 3
OPENVINO_BATCH = 2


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
    """The bare runtime, which is faster than GenAI's pipeline. A corpus is sorted, and has a stream for each core."""
    import openvino
    from tokenizers import Tokenizer

    folder = engines.model_file(MODEL, "openvino-fp32")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_truncation(256)
    tokenizer.enable_padding()
    streams = {"NUM_STREAMS": min(request, engines.THREADS), "INFERENCE_NUM_THREADS": engines.THREADS}
    model = openvino.Core().compile_model(folder / "openvino_model.xml", "CPU", streams | engines.OPENVINO)
    single, queue, vectors = model.create_infer_request(), openvino.AsyncInferQueue(model), []

    def inputs(texts: list[str]) -> dict[str, np.ndarray]:
        ids, mask = np.array([(each.ids, each.attention_mask) for each in tokenizer.encode_batch(texts)]).swapaxes(0, 1)
        return {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}

    def pool(done: Any, mask: np.ndarray) -> None:
        sums = (mask[:, None].astype(np.float32) @ done.get_output_tensor(0).data)[:, 0]
        vectors.append(sums / np.linalg.norm(sums, axis=-1, keepdims=True))

    def embed(texts: list[str]) -> None:
        if len(texts) == 1:
            single.infer(batch := inputs(texts))
            return pool(single, batch["attention_mask"])
        texts = sorted(texts, key=len)
        for at in range(0, len(texts), OPENVINO_BATCH):
            queue.start_async(batch := inputs(texts[at : at + OPENVINO_BATCH]), batch["attention_mask"])
        return queue.wait_all()

    queue.set_callback(pool)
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
