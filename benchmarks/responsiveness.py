"""`python -m benchmarks.responsiveness`: the longest waits of other clients while the server has a heavy request."""

import json
import time
import urllib.error
import urllib.request
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from benchmarks.generation import elm_server, prompt_of

ECHO = {"prompt": prompt_of(1994, 0), "echo": True, "logprobs": 20, "max_tokens": 1}
SCHEMA = {"type": "object", "properties": {f"field_{n}": {"pattern": f"^[a-z]{{1,{n + 1}}}$"} for n in range(3000)}}
HEAVY: dict[str, list[dict[str, Any]]] = {
    "1,994 ids, n 128, echo, logprobs 20": [ECHO | {"n": 128}],
    "The same with n 100, just within the limit": [ECHO | {"n": 100}],
    "Eight prompts of 2 MB": [{"prompt": "many words " * 190_000}] * 8,
    "Eight prompts of 8 MB of ids": [{"prompt": [5] * 2_600_000}] * 8,
    "Eight schemas of 3,000 patterns": [
        {"prompt": "A", "max_tokens": 1, "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
    ]
    * 8,
}


def status_of(url: str, body: bytes | None = None) -> int:
    try:
        with urllib.request.urlopen(url, body) as response:
            response.read()
            return response.status
    except urllib.error.HTTPError as error:
        return error.code


def longest_wait(url: str, body: bytes | None, heavy: list[Future[int]]) -> float:
    waits = []
    while not waits or not all(request.done() for request in heavy):
        start = time.perf_counter()
        assert status_of(url, body) == 200
        waits.append(time.perf_counter() - start)
        time.sleep(0.01)
    return max(waits)


def main() -> None:
    short = json.dumps({"prompt": "Hi", "max_tokens": 1}).encode()
    with elm_server("fp32") as address, ThreadPoolExecutor(10) as clients:
        completions = f"{address}/completions"
        status_of(completions, json.dumps(ECHO | {"prompt": [5, 6]}).encode())
        for name, bodies in HEAVY.items():
            encoded = [json.dumps(body).encode() for body in bodies]
            start = time.perf_counter()
            heavy = [clients.submit(status_of, completions, body) for body in encoded]
            answer = clients.submit(longest_wait, completions, short, heavy)
            health = longest_wait(address.replace("/v1", "/health"), None, heavy)
            print(f"{name}: status {heavy[0].result()} after {time.perf_counter() - start:.0f} s")
            print(f"  /health {health:.2f} s, a short request {answer.result():.2f} s", flush=True)


if __name__ == "__main__":
    main()
