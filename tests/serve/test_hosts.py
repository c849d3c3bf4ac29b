"""One server on two processes, with `tp` across them."""

import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

import elm
from tests.hosts import TENSOR_PARALLEL, running_hosts

pytestmark = pytest.mark.slow
SETTINGS = ("loader.dtype=fp32", "inference={max_num_seqs: 1, max_num_batched_tokens: 1, decode_steps: 2}")
LONG = {"prompt": [5], "max_tokens": 500, "ignore_eos": True}
# With one sequence at a time, it outlasts any test.
ENDLESS = LONG | {"n": 64}


@pytest.fixture
def served(llama, tmp_path):
    with (
        running_hosts(tmp_path, "elm", "serve", llama, "--port", 0, *SETTINGS, TENSOR_PARALLEL) as hosts,
        httpx.Client(base_url=hosts[0].wait_for(r"http://127.0.0.1:\d+"), timeout=60) as client,
    ):
        yield client, *hosts


@contextmanager
def begun_stream(client, body):
    with client.stream("POST", "/v1/completions", json=body | {"stream": True}) as response:
        events = (line.removeprefix("data: ") for line in response.iter_lines() if line)
        next(events)
        yield events


def queued(client):
    return float(re.search(r"^elm_sequences_waiting (.+)", client.get("/metrics").text, re.MULTILINE)[1])


def test_two_processes_give_the_tokens_of_one_and_drain_on_a_signal_to_the_follower(served, llama, one_device):
    client, leader, follower = served
    alone = elm.build_engine(elm.load_config(str(llama), *SETTINGS))
    for fields in ({"temperature": 0}, {"temperature": 1, "seed": 7}):
        fields |= {"max_tokens": 12, "logprobs": 0}
        (expected,) = alone.generate([[5, 9, 200]], elm.SamplingParams(**fields))[0].outputs
        (choice,) = client.post("/v1/completions", json={"prompt": [5, 9, 200], **fields}).json()["choices"]
        assert choice["text"] == expected.text
        logprobs = [entry.logprob for entry in expected.logprobs]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(logprobs, abs=1e-4)

    with begun_stream(client, LONG | {"max_tokens": 200}) as events:
        follower.send_signal(signal.SIGTERM)
        *_, last, done = events
    assert (json.loads(last)["choices"][0]["finish_reason"], done) == ("length", "[DONE]")
    assert [leader.wait(20), follower.wait(20)] == [0, 0]
    assert "Serving" not in follower.log and "Traceback" not in leader.log + follower.log


def test_clients_get_an_error_when_a_follower_dies(served):
    client, leader, follower = served
    with begun_stream(client, ENDLESS) as events, ThreadPoolExecutor() as threads:
        waiting = threads.submit(client.post, "/v1/completions", json=ENDLESS)
        while queued(client) < ENDLESS["n"]:
            assert not waiting.done()
        follower.kill()
        assert any(json.loads(event).get("error", {}).get("type") == "server_error" for event in events)
        assert waiting.result().status_code == 500
    assert leader.wait(10) == 1
    assert "Process 1 has died" in leader.log and "Traceback" not in leader.log


def test_the_follower_exits_when_process_0_dies(served):
    client, leader, follower = served
    with begun_stream(client, ENDLESS) as events, pytest.raises(httpx.TransportError):
        leader.kill()
        list(events)
    assert follower.wait(10) != 0
    # JAX notices too, and may be the first to end the process.
    assert re.search("Process 0 has died|another task died", follower.log)
