import json

import pytest
from starlette.testclient import TestClient

import elm
from elm.cli import main
from elm.serve.app import create_app
from tests.pictures import data_url, noise

SETTINGS = (
    "loader.dtype=fp32",
    "inference.page_size=4",
    "inference.max_num_seqs=2",
    "inference.max_num_batched_tokens=16",
)
GREEDY = {"temperature": 0, "max_tokens": 3, "logprobs": True}


@pytest.fixture(scope="module")
def client(vlm):
    import jax

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("elm.parallel.mesh.all_devices", lambda: jax.devices()[:1])
        config = elm.load_config(str(vlm), *SETTINGS)
        with TestClient(create_app(elm.build_engine(config), config.inference, "vlm")) as client:
            yield client


def ask(client, *parts):
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "what is it?"}]}]
    return client.post("/v1/chat/completions", json={"messages": messages, **GREEDY})


def shown(url, **more):
    return {"type": "image_url", "image_url": {"url": url, **more}}


@pytest.mark.slow
def test_the_same_text_with_another_image_shares_no_page_after_it(client):
    first, other, again = (ask(client, shown(data_url(noise(16, 8, seed)))).json() for seed in (0, 1, 0))
    cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in (first, other, again)]
    # The image's first token is the ninth of the prompt.
    assert cached[1] == 8 < cached[2]
    scores = [reply["choices"][0]["logprobs"]["content"][0]["logprob"] for reply in (first, other, again)]
    assert scores[0] == pytest.approx(scores[2], abs=1e-5)
    assert scores[0] != pytest.approx(scores[1], abs=1e-5)


def test_the_three_apis_read_an_image_alike(client):
    url, text = data_url(noise(16, 8, 3)), "what is it?"
    chat = ask(client, shown(url)).json()
    parts = [{"type": "input_image", "image_url": url, "detail": "auto"}, {"type": "input_text", "text": text}]
    body = {"input": [{"role": "user", "content": parts}], "max_output_tokens": 3, "temperature": 0}
    response = client.post("/v1/responses", json=body).json()
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    parts = [{"type": "image", "source": source}, {"type": "text", "text": text}]
    body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 3, "temperature": 0}
    message = client.post("/v1/messages", json=body).json()
    # Pages past the image are shared only if its bytes are the same.
    assert message["usage"]["cache_read_input_tokens"] == response["usage"]["input_tokens_details"]["cached_tokens"] > 8
    assert response["usage"]["input_tokens"] == chat["usage"]["prompt_tokens"]
    texts = (response["output"][0]["content"][0]["text"], message["content"][0]["text"])
    assert texts == (chat["choices"][0]["message"]["content"],) * 2


def test_text_alone_never_runs_the_tower(client, monkeypatch):
    monkeypatch.setattr("elm.models.image_models._features", None)
    assert ask(client).status_code == 200


@pytest.mark.parametrize(
    ("part", "message"),
    [
        (shown("http://127.0.0.1:9/a.png"), "fetches no URL"),
        (shown(__file__), "opens no path"),
        (shown("data:image/png;base64,AAAA"), "not an image"),
        (shown("data:image/png;base64,%"), "base64 is broken"),
        (shown(data_url(noise(8, 8)), detail="low"), "detail"),
        ({"type": "image"}, "1 image placeholder for 0 images"),
        ({"type": "video_url", "video_url": {"url": "data:,"}}, "reads no video"),
    ],
)
def test_a_bad_image_gets_400(part, message, client):
    reply = ask(client, part)
    assert reply.status_code == 400
    assert message in reply.json()["error"]["message"]


def test_the_command_answers_as_the_server_does(client, vlm, tmp_path, capsys, monkeypatch):
    expected = ask(client, shown(data_url(noise(16, 8)))).json()["choices"][0]["message"]["content"]
    monkeypatch.setattr("elm.builders.inference.InferencePlan.build", lambda _: client.app.state.service.engine)
    noise(16, 8).save(tmp_path / "a.png")
    (tmp_path / "in.jsonl").write_text(json.dumps({"image": "a.png", "prompt": "what is it?"}))
    command = ["generate", str(vlm), *SETTINGS, "--temperature", "0", "--max-tokens", "3"]
    assert main([*command, "--image", str(tmp_path / "a.png"), "--prompt", "what is it?"]) == 0
    assert capsys.readouterr().out == f"{expected}\n"
    assert main([*command, "--input", str(tmp_path / "in.jsonl"), "--output", str(tmp_path / "out.jsonl")]) == 0
    assert json.loads((tmp_path / "out.jsonl").read_text())["completion"] == expected
