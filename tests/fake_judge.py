"""A chat API on 127.0.0.1 that replies as a test tells it to."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def judging(reply):
    """`reply` takes the question, and returns a text or a status. The server has `config`, `asked` and `keys`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.asked.append(question := body["messages"][0]["content"])
            server.keys.append(key := self.headers["Authorization"])
            given = reply(question) if (self.path, body["model"]) == ("/v1/chat/completions", "judge") else 404
            is_text = isinstance(given, str)
            answer = {"choices": [{"message": {"content": given}}]} if is_text else {"error": f"No luck with {key}"}
            with suppress(OSError):  # The client may have given up.
                self.send_response(200 if is_text else given)
                self.send_header("Retry-After", "0")
                self.end_headers()
                self.wfile.write(json.dumps(answer).encode())

        def log_message(self, *_):
            pass

    with _Server(("127.0.0.1", 0), Handler) as server:
        server.asked, server.keys = [], []
        server.config = {"base_url": f"http://127.0.0.1:{server.server_port}/v1", "name": "judge"}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
