"""Adapters that share a batch, against NumPy on checkpoints with each one merged in."""

import json

import numpy as np
import pytest
from fastapi.testclient import TestClient

import elm
from elm.config import InferenceConfig
from elm.errors import RequestError
from elm.infer.batch import TextAnswerer
from elm.infer.batch_files import read_input_file
from elm.serve.app import create_app
from tests.adapters import write_adapter, write_merged
from tests.reference import llama_logits, log_softmax

SHAPES = {"all": (8, ["_proj"]), "qv": (3, ["q_proj", "v_proj"]), "last": (5, ["1.mlp", "1.self_attn.o_proj"])}
NAMES = ["qv", None, "all", "last"]
PARAMS = elm.SamplingParams(max_tokens=5, temperature=0, ignore_eos=True, logprobs=0)
TURNS = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def adapters(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return {name: write_adapter(llama, folder / name, *shape) for name, shape in SHAPES.items()}


@pytest.fixture(scope="module")
def merged(llama, adapters):
    return {None: llama} | {name: write_merged(llama, at, at.with_suffix(".merged")) for name, at in adapters.items()}


@pytest.fixture(scope="module")
def make(make_engine, adapters):
    named = {"adapters": {name: str(folder) for name, folder in adapters.items()}, "max_num_batched_tokens": 4}
    return lambda inference=(), **options: make_engine(inference=named | dict(inference), **options)


@pytest.fixture(scope="module")
def mixed(make):
    return make({"num_pages": 64})


def assert_follows(folder, result):
    prompt, output = result.prompt_token_ids, result.outputs[0]
    expected = log_softmax(llama_logits(folder, prompt + output.token_ids))[len(prompt) - 1 : -1]
    assert output.token_ids == expected.argmax(-1).tolist()
    np.testing.assert_allclose([entry.logprob for entry in output.logprobs], expected.max(-1), atol=1e-3)


def check_batch(engine, merged, prompt):
    results = engine.generate([prompt] * len(NAMES), PARAMS, adapter=NAMES)
    for name, result in zip(NAMES, results, strict=True):
        assert_follows(merged[name], result)
    assert len({tuple(result.outputs[0].token_ids) for result in results}) == len(NAMES)


def test_each_row_gets_its_adapter_from_cached_pages_too(mixed, merged, prompts):
    check_batch(mixed, merged, prompts[3])
    check_batch(mixed, merged, prompts[3])


def test_on_a_mesh(make, merged, prompts):
    check_batch(make(devices=4, sharding={"axis_dims": [1, 2, 1, 2, 1]}), merged, prompts[2])


def test_with_a_draft_model(make, llama, merged, prompts):
    check_batch(make({"speculation": {"draft_model": str(llama), "tokens": 2}}), merged, prompts[4])


def test_over_a_packed_base_as_model_adapter_is(make, make_engine, llama, adapters, prompts):
    packing = {"quantization": {"dtype": "nf4"}}
    model = {"name_or_path": str(llama), "adapter": str(adapters["all"])}
    alone = make_engine(model=model, inference={"max_num_batched_tokens": 4}, **packing).generate(prompts[4], PARAMS)
    results = make(**packing).generate([prompts[4]] * 2, PARAMS, adapter=["all", None])
    expected, adapted, base = ([entry.logprob for entry in each.outputs[0].logprobs] for each in alone + results)
    np.testing.assert_allclose(adapted, expected, atol=1e-3)
    assert not np.allclose(base, expected, atol=0.01)


def test_chat_stream_and_new_weights_keep_the_adapter(mixed, shared_engine, merged):
    mixed.set_weights(shared_engine.runner.model)
    (result,) = mixed.chat(TURNS, PARAMS, adapter="qv", unread_variable=1)
    assert_follows(merged["qv"], result)
    assert [piece.token_ids[0] for piece in mixed.stream(TURNS, PARAMS, adapter="qv")] == result.outputs[0].token_ids


@pytest.mark.parametrize(("adapter", "fault"), [("other", "has all, qv, last"), (["qv"] * 2, "1 prompts and 2")])
def test_a_wrong_choice_is_refused(mixed, adapter, fault):
    with pytest.raises(RequestError, match=fault):
        mixed.generate("Hi", PARAMS, adapter=adapter)


def test_a_row_of_a_file_names_its_adapter(mixed, tmp_path):
    rows, answerer = tmp_path / "rows.jsonl", TextAnswerer(mixed.preprocessor, PARAMS.model_dump())
    rows.write_text("".join(json.dumps({"text": "Hi", "adapter": name}) + "\n" for name in NAMES))
    answers = answerer.answer(mixed, read_input_file(rows, {}, answerer.read).read())
    expected = [result.outputs[0].text for result in mixed.generate(["Hi"] * 4, PARAMS, adapter=NAMES)]
    assert [row["completion"] for (row,) in answers] == expected


def test_every_route_answers_with_the_model_that_it_is_asked_for(mixed, adapters):
    config = InferenceConfig(adapters={name: str(folder) for name, folder in adapters.items()})
    answers = {name: mixed.chat(TURNS, PARAMS, adapter=name)[0] for name in NAMES}
    assert len({answer.outputs[0].text for answer in answers.values()}) == len(NAMES)
    ids = answers[None].prompt_token_ids
    routes = {
        "completions": ({"prompt": ids, "max_tokens": 5}, lambda reply: reply["choices"][0]["text"]),
        "chat/completions": ({"messages": TURNS, "max_tokens": 5}, lambda r: r["choices"][0]["message"]["content"]),
        "responses": ({"input": "Hi", "max_output_tokens": 5}, lambda r: r["output"][0]["content"][0]["text"]),
        "messages": ({"messages": TURNS, "max_tokens": 5}, lambda reply: reply["content"][0]["text"]),
    }
    with TestClient(create_app(mixed, config, "base")) as client:
        for route, (body, text_of) in routes.items():
            for name, answer in answers.items():
                reply = client.post(f"/v1/{route}", json=body | {"model": name, "temperature": 0}).json()
                assert (reply["model"], text_of(reply).strip()) == (name or "base", answer.outputs[0].text.strip())
            assert client.post(f"/v1/{route}", json=body | {"model": "other"}).status_code == 404
        assert client.post("/tokenize", json={"model": "qv", "messages": TURNS}).json()["tokens"] == ids
        listed = [(model["id"], model["parent"]) for model in client.get("/v1/models").json()["data"]]
        assert listed == [("base", None), ("all", "base"), ("qv", "base"), ("last", "base")]
