"""The other tasks on published models with default settings, through Python, HTTP and the command.

`rate` is Python's, `http` that of eight clients with one input in a request, and `command_s` the time of `elm generate`
for the whole file. The peer is transformers, on sorted batches and in its fastest type.
"""

import base64
import io
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.embedding import paragraphs
from benchmarks.generation import elm_server, post_json
from benchmarks.harness import MODEL, Case, Figures, training_dtype

BATCH, NEW_TOKENS = 8, 32
QUESTION = "What is this about?"


class Work(NamedTuple):
    rows: Callable[[], list[dict[str, Any]]]
    route: str
    body: Callable[[dict[str, Any]], dict[str, Any]]
    peer_class: str
    generates: bool = False


def texts(key: str, **more: str) -> list[dict[str, Any]]:
    return [{key: text[:600], **more} for text in paragraphs(64)]


def photos(count: int, **more: str) -> list[dict[str, Any]]:
    from PIL import Image

    rows = []
    for pixels in np.random.default_rng(0).integers(256, size=(count, 48, 64, 3), dtype=np.uint8):
        Image.fromarray(pixels).resize((640, 480)).save(file := io.BytesIO(), "JPEG")
        rows.append({"image": f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}", **more})
    return rows


def turns(row: dict[str, Any]) -> list[dict[str, Any]]:
    parts = [{"type": "image_url", "image_url": {"url": row["image"]}}, {"type": "text", "text": row["prompt"]}]
    return [{"role": "user", "content": parts}]


def rate_of(run: Callable[[list[Any]], Any], rows: list[Any]) -> float:
    """The first half of the rows warms up, so that no cache has seen the second."""
    run(rows[::2])
    start = time.perf_counter()
    run(rows[1::2])
    return len(rows[1::2]) / (time.perf_counter() - start)


def elm_python(work: Work) -> float:
    import elm

    engine, rows = elm.build_engine(MODEL), work.rows()
    if not work.generates:
        inputs = [work.body(row)["input"] for row in rows]
        return rate_of(lambda some: engine.results(engine.reader.read_all(some)), inputs)
    greedy = elm.SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
    if "image" in rows[0]:
        return rate_of(lambda rows: engine.chat(list(map(turns, rows)), greedy), rows)
    return rate_of(lambda rows: engine.generate([row["prompt"] for row in rows], greedy), rows)


def elm_all(work: Work) -> Figures:
    rows = work.rows()
    extra = {"max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True} if work.generates else {}
    with elm_server() as address, ThreadPoolExecutor(BATCH) as clients:
        send = partial(post_json, address.removesuffix("/v1") + work.route)
        http = rate_of(lambda rows: list(clients.map(send, [work.body(row) | extra for row in rows])), rows)
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "rows.jsonl")).write_text("".join(json.dumps(row | extra) + "\n" for row in rows[1::2]))
        command = [sys.executable, "-m", "elm", "generate", MODEL, "--input", file, "--output"]
        for name in ("cold", "warm"):
            start = time.perf_counter()
            subprocess.run([*command, f"{folder}/{name}.jsonl"], check=True)
            seconds = time.perf_counter() - start
    return {"rate": elm_python(work), "http": http, "command_s": seconds}


def peer(work: Work) -> Figures:
    import torch
    import transformers
    from transformers.image_utils import load_image

    dtype = torch.bfloat16 if training_dtype() == "bf16" else torch.float32
    model = getattr(transformers, work.peer_class).from_pretrained(MODEL, dtype=dtype)
    processor = transformers.AutoProcessor.from_pretrained(MODEL)
    lengths = {"do_sample": False, "max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}

    def encode(rows: list[dict[str, Any]]) -> Any:
        if "image" not in rows[0]:
            return processor(*map(list, zip(*map(dict.values, rows), strict=True)), padding=True, return_tensors="pt")
        if not work.generates:
            return processor([load_image(row["image"]) for row in rows], return_tensors="pt").to(dtype)
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "add_generation_prompt": True}
        return processor.apply_chat_template(list(map(turns, rows)), **options).to(dtype)

    @torch.inference_mode()
    def run(rows: list[dict[str, Any]]) -> None:
        rows = sorted(rows, key=lambda row: len(str(row)))
        for at in range(0, len(rows), BATCH):
            inputs = encode(rows[at : at + BATCH])
            model.generate(**inputs, **lengths) if work.generates else model(**inputs)

    return {"rate": rate_of(run, work.rows())}


def case(model: str, *fields: Any) -> Case:
    work = Work(*fields)
    return Case("inputs/s", partial(elm_all, work), {"transformers": partial(peer, work)}, model=model)


CASES = {
    "classify": case(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        *(partial(texts, "text"), "/classify", lambda row: {"input": row["text"]}),
        "AutoModelForSequenceClassification",
    ),
    "tag": case(
        "dslim/bert-base-NER",
        *(partial(texts, "text"), "/token-classification", lambda row: {"input": row["text"]}),
        "AutoModelForTokenClassification",
    ),
    "answer": case(
        "distilbert/distilbert-base-cased-distilled-squad",
        *(partial(texts, "context", question=QUESTION), "/question-answering", lambda row: {"input": row}),
        "AutoModelForQuestionAnswering",
    ),
    "classify_images": case(
        "google/vit-base-patch16-224",
        *(partial(photos, 32), "/classify", lambda row: {"input": row["image"]}),
        "AutoModelForImageClassification",
    ),
    "seq2seq": case(
        "google/flan-t5-small", partial(texts, "prompt"), "/v1/completions", dict, "AutoModelForSeq2SeqLM", True
    ),
    "describe_images": case(
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        *(partial(photos, 2, prompt=QUESTION), "/v1/chat/completions", lambda row: {"messages": turns(row)}),
        *("AutoModelForImageTextToText", True),
    ),
}
