"""A model hub on this machine, with commits that a test can push."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, hf_api


class Hub:
    def __init__(self):
        self.commits, self.heads = {}, {}
        self.status = 200
        """Any other is the answer to every request."""

    def push(self, name, folder):
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        self.heads[name] = commit = hashlib.sha1(repr((name, len(self.commits))).encode()).hexdigest()
        self.commits[commit] = files
        return commit

    def answer(self, path):
        """The body and the headers, or None where there is nothing."""
        if api := re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+))?/?", path):
            name, kind, revision = api.groups()
            commit = revision if revision in self.commits else self.heads[name]
            files = self.commits[commit].items()
            tree = [{"type": "file", "path": file, "size": len(data), "oid": _id(data)} for file, data in files]
            return json.dumps(tree if kind == "tree" else {"id": name, "sha": commit}).encode(), {}
        name, revision, file = re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.*)", path).groups()
        commit = revision if revision in self.commits else self.heads[name]
        data = self.commits[commit].get(file)
        return data, {
            "X-Repo-Commit": commit,
            "ETag": _id(data or b""),
            "X-Error-Code": "" if data else "EntryNotFound",
        }


def _id(data):
    return hashlib.sha1(data).hexdigest()


@contextmanager
def serving_hub(cache, monkeypatch):
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if hub.status != 200:
                return self.send_error(hub.status)
            body, headers = hub.answer(unquote(urlsplit(self.path).path))
            self.send_response(404 if body is None else 200)
            for name, value in (headers | {"Content-Length": len(body or b"")}).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body or b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)  # Between its retries.
        yield hub
        server.shutdown()
