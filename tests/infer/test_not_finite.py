"""Activations that overflow are an error for their own request, and for no other."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from starlette.testclient import TestClient

import elm
from elm.cli import main
from elm.errors import NumericalError
from elm.serve.app import create_app
from tests.checkpoints import write_llama
from tests.encoders import write_bert
from tests.families import random_model, write_config
from tests.infer.test_overlap import overlapped

pytestmark = pytest.mark.usefixtures("one_device")
GREEDY = elm.SamplingParams(max_tokens=4, temperature=0, ignore_eos=True)
SETTINGS = "inference={max_num_seqs: 4, max_num_batched_tokens: 16, page_size: 4}"
START, POISON = [20, 21, 22, 23, 24], 3  # The token is `!`.


def write_overflowing(folder):
    """Only `POISON` has a first feature, which the first layer's values multiply to beyond fp16."""
    tensors = load_file(write_llama(folder) / "model.safetensors")
    table = tensors["model.embed_tokens.weight"]
    table[:, 0], table[POISON, 0] = 0, 10
    tensors["model.layers.0.self_attn.v_proj.weight"][:, 0] = 6e4
    tensors["lm_head.weight"][POISON] = 0
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(("more", "overlaps"), [((), False), (("quantization.kv_cache=int8",), False), ((), True)])
def test_only_the_request_that_overflows_fails(tmp_path, more, overlaps):
    config = elm.load_config(str(write_overflowing(tmp_path)), "loader.dtype=fp16", SETTINGS, *more)
    engine = overlapped(elm.build_engine(config)) if overlaps else elm.build_engine(config)
    expected = engine.generate([*START, 25], GREEDY)[0].outputs[0].token_ids
    engine.scheduler.state.reset_prefix_cache()
    # They share a step, and the page of their common start, which the first fills.
    bad, good = (engine.preprocessor.request([*START, last], GREEDY) for last in (POISON, 25))
    engine.submit(bad, good)
    while engine.busy:
        engine.step()
    assert (bad.result.outputs[0].finish_reason, bad.result.outputs[0].token_ids) == ("error", [])
    assert good.result.outputs[0].token_ids == expected
    assert engine.scheduler.state.num_free_pages == engine.scheduler.state.num_pages
    for params in GREEDY, elm.SamplingParams(n=2, logprobs=1), elm.SamplingParams(max_tokens=0, prompt_logprobs=0):
        with pytest.raises(NumericalError, match=r"overflow fp16\. Set loader\.dtype"):
            engine.generate([*START, POISON, 25], params)

    with TestClient(create_app(engine, config.inference, "tiny")) as http:
        turns = {"messages": [{"role": "user", "content": "Hi!"}], "max_tokens": 2}
        bodies = {"/v1/chat/completions": turns, "/v1/messages": turns, "/v1/responses": {"input": "Hi!"}}
        for route, body in bodies.items():
            failed = http.post(route, json=body)
            assert failed.status_code == 500 and "fp16" in failed.json()["error"]["message"]
            assert "overflow fp16" in http.post(route, json=body | {"stream": True}).text
        served = http.post("/v1/completions", json={"prompt": [*START, 25], "max_tokens": 4, "temperature": 0})
        assert served.json()["choices"][0]["text"] == engine.generate([*START, 25], GREEDY)[0].get_text()


def test_a_file_of_prompts_stops_at_an_overflow_that_fp32_does_not_have(tmp_path, capsys):
    (rows := tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "Hi!"}))
    words = ["generate", str(write_overflowing(tmp_path / "model")), SETTINGS, "--max-tokens=2", f"--input={rows}"]
    assert main([*words, f"--output={tmp_path}/half.jsonl", "loader.dtype=fp16"]) == 2
    assert "overflow fp16" in capsys.readouterr().err
    assert not main([*words, f"--output={tmp_path}/full.jsonl", "loader.dtype=fp32"])


def test_an_embedding_that_overflows_is_an_error(tmp_path):
    tensors = load_file(write_bert(tmp_path) / "model.safetensors")
    tensors["encoder.layer.0.intermediate.dense.weight"] *= 5e4
    save_file({name: np.ascontiguousarray(each) for name, each in tensors.items()}, tmp_path / "model.safetensors")
    with pytest.raises(NumericalError, match="overflow fp16"):
        elm.build_engine(elm.load_config(str(tmp_path), "loader.dtype=fp16")).embed(["Some text"])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "gpt_oss"])
def test_a_nan_reaches_no_other_sequence_through_recurrent_state_or_experts(tmp_path, family):
    model = random_model(write_config(tmp_path, family, tie_word_embeddings=False))
    model.embedding.weight.set_value(model.embedding.weight.get_value().at[POISON].set(np.nan))
    engine = elm.build_engine(elm.load_config(str(tmp_path), SETTINGS), model)
    params = GREEDY.model_copy(update={"logit_bias": {POISON: -100}})
    prompts = [[20, 21, 22], [23, POISON, 24], [25, 26]]
    expected = [engine.generate(prompt, params)[0].outputs[0].token_ids for prompt in prompts[::2]]
    for _ in range(2):  # The second time, slots and pages hold what the first left.
        engine.submit(*(requests := [engine.preprocessor.request(prompt, params) for prompt in prompts]))
        while engine.busy:
            engine.step()
        assert [request.result.outputs[0].token_ids for request in requests] == [expected[0], [], expected[1]]
        assert isinstance(requests[1].error, NumericalError)
