"""Who may use the server. Nothing here listens beyond loopback."""

import pytest
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient

import elm
from elm.cli import main
from elm.config import dump_config
from elm.serve.server import OriginGuard, resolve_access

PAGE = "http://localhost:3000"


class ReachedBind(Exception):
    pass


@pytest.fixture(autouse=True)
def _no_key_and_no_socket(monkeypatch, one_device):
    def bind(host, port):
        raise ReachedBind(host)

    monkeypatch.delenv("ELM_API_KEY", raising=False)
    monkeypatch.delenv("K", raising=False)
    monkeypatch.setattr("elm.serve.server.bind", bind)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "0"])
def test_beyond_loopback_a_server_needs_a_key_or_no_auth(llama, monkeypatch, capsys, host):
    words = ["serve", str(llama), "--host", host]
    assert main(words) == 2
    assert "Set ELM_API_KEY or inference.api_key" in capsys.readouterr().err
    with pytest.raises(ReachedBind):
        main([*words, "--no-auth"])
    assert "has no API key" in capsys.readouterr().err.splitlines()[0]
    monkeypatch.setenv("ELM_API_KEY", "sesame")
    with pytest.raises(ReachedBind):
        main(words)
    said = capsys.readouterr().err
    assert "demands an API key" in said.splitlines()[0] and "sesame" not in said
    assert main([*words, "--no-auth"]) == 2


def test_the_configs_key_comes_before_the_environments_and_an_empty_one_is_refused(monkeypatch):
    def key(*overrides):
        inference = elm.load_config("org/model", *overrides).inference
        return resolve_access(inference, "127.0.0.1", no_auth=False).api_key.get_secret_value()

    monkeypatch.setenv("ELM_API_KEY", "outer")
    assert (key(), key("inference.api_key=inner")) == ("outer", "inner")
    monkeypatch.setenv("ELM_API_KEY", " ")
    with pytest.raises(elm.ElmError, match="ELM_API_KEY is empty"):
        key()


@pytest.mark.parametrize(("given", "variable"), [("${oc.env:K}", "K"), ("sesame", "ELM_API_KEY")])
def test_a_saved_config_is_never_served_without_its_key(llama, tmp_path, capsys, given, variable):
    (saved := tmp_path / "saved.yaml").write_text(
        dump_config(elm.load_config(str(llama), f"inference.api_key={given}"))
    )
    assert main(["serve", str(saved)]) == 2
    assert f"is read from {variable}, which is not set" in capsys.readouterr().err


def client(*allowed, address="127.0.0.1"):
    origins = elm.load_config({"model": {"name_or_path": "org/model"}, "inference": {"allowed_origins": allowed}})
    guarded = OriginGuard(PlainTextResponse("ok"), origins.inference.allowed_origins, address, address)
    return TestClient(guarded, base_url="http://127.0.0.1:8000")


@pytest.mark.parametrize(
    ("headers", "allowed", "status"),
    [
        ({}, (), 200),
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, (), 200),
        ({"Host": "[::1]:8000"}, (), 200),
        ({"Origin": "https://page.example"}, (), 403),
        ({"Origin": "null"}, (), 403),
        ({"Origin": PAGE}, (), 403),
        ({"Origin": PAGE}, ("http://localhost:3001",), 403),
        ({"Origin": "https://page.example"}, ("https://Page.example:443/",), 200),
        ({"Origin": "http://page.example"}, ("https://page.example",), 403),
        ({"Host": "page.example:8000"}, (), 403),
        ({"Host": "127.0.0.1.page.example"}, (), 403),
        ({"Host": "[broken"}, (), 403),
        ({"Host": "page.example:8000", "Origin": "http://page.example:8000"}, (), 403),
        ({"Host": "proxy.example"}, ("proxy.example",), 200),
        ({"Host": "proxy.example"}, ("https://proxy.example",), 200),
        ({"Host": "proxy.example", "Origin": PAGE}, ("*",), 200),
    ],
)
def test_a_foreign_host_or_origin_is_refused_unless_it_is_listed(headers, allowed, status):
    assert client(*allowed).post("/v1/completions", headers=headers).status_code == status


def test_beyond_loopback_any_host_is_the_servers_own_but_origins_are_still_checked():
    http = client(address="0.0.0.0")
    assert http.post("/", headers={"Host": "server.example"}).status_code == 200
    assert http.post("/", headers={"Host": "server.example", "Origin": PAGE}).status_code == 403


def test_a_listed_origin_gets_cors():
    asked = {"Origin": PAGE, "Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    preflight = client(PAGE).options("/v1/completions", headers=asked)
    assert (preflight.status_code, preflight.headers["access-control-allow-headers"]) == (200, "authorization")
    for answer in preflight, client(PAGE).post("/v1/completions", headers={"Origin": PAGE}):
        assert answer.headers["access-control-allow-origin"] == PAGE
    assert "access-control-allow-origin" not in client().options("/v1/completions", headers=asked).headers
    with pytest.raises(elm.ConfigError, match="must be an origin"):
        client(f"{PAGE}/chat")
