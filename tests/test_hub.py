"""A hub that is busy, played by a server on this machine."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants, hf_api

from elm.errors import CheckpointError
from elm.hub import Repository

COMMIT = "a" * 40


@pytest.fixture(params=[429, 503])
def busy_hub(request, tmp_path, monkeypatch):
    class Busy(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(request.param)

        do_HEAD = do_GET

    cached = tmp_path / "models--someone--cached"
    for name, text in {"refs/main": COMMIT, f"snapshots/{COMMIT}/config.json": '{"a": 1}'}.items():
        (cached / name).parent.mkdir(parents=True)
        (cached / name).write_text(text)
    with HTTPServer(("127.0.0.1", 0), Busy) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)  # Between its retries.
        yield
        server.shutdown()


def test_a_cached_model_is_used(busy_hub):
    repository = Repository("someone/cached")
    assert (repository.files, repository.read_json("config.json")) == ({"config.json"}, {"a": 1})


def test_one_that_is_not_cached_is_not_called_misspelt(busy_hub):
    with pytest.raises(CheckpointError, match=r"is not cached, and the hub is (busy|out of reach)"):
        Repository("someone/other").read_json("config.json")
