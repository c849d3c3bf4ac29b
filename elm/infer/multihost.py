"""Run one engine on several hosts. Process 0 schedules, and the others repeat its calls to the devices."""

import hashlib
import json
import math
import struct
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import wraps
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from elm.data.media.images import Tile
from elm.errors import ElmError, RequestError
from elm.infer.requests.sequence import Sequence
from elm.infer.scheduler import Scheduler
from elm.infer.step import StepImages
from elm.layers.inputs import Inputs
from elm.parallel.hosts import from_all_hosts
from elm.parallel.link import Kind, Link

if TYPE_CHECKING:
    from elm.infer.engine import Engine
    from elm.infer.runner import Runner

_LENGTH = struct.Struct("!Q")
_RECORDS: dict[str, Callable[..., Any]] = {kind.__name__: kind for kind in (Tile, StepImages, Inputs)}
Method = TypeVar("Method", bound=Callable[..., Any])
_MIRRORED: set[str] = set()
# A dead host also fails the step. Wait this long for the link to report it, which is the clearer error.
_BLAME_SECONDS = 1


def encode(arguments: list[Any]) -> bytes:
    buffers: list[bytes] = []
    header = json.dumps(_describe(arguments, buffers)).encode()
    return b"".join([_LENGTH.pack(len(header)), header, *buffers])


def decode(message: bytes | bytearray) -> list[Any]:
    end = _LENGTH.size + _LENGTH.unpack_from(message)[0]

    # json calls this as each object closes, which is the order in which the arrays were written.
    def restore(node: dict[str, Any]) -> Any:
        nonlocal end
        if "record" in node:
            return _RECORDS[node["record"]](*node["fields"])
        array = np.frombuffer(message, jnp.dtype(node["dtype"]), math.prod(node["shape"]), end)
        end += array.nbytes
        return array.reshape(node["shape"]).copy()

    return json.loads(message[_LENGTH.size : end], object_hook=restore)


def _describe(value: Any, buffers: list[bytes]) -> Any:
    if value is None or isinstance(value, int | str):
        return value
    if type(value) in (list, tuple):
        return [_describe(item, buffers) for item in value]
    if (name := type(value).__name__) in _RECORDS:
        fields = [value.pixels, value.places, value.grid, value.order] if isinstance(value, Tile) else list(value)
        return {"record": name, "fields": _describe(fields, buffers)}
    array = np.asarray(value)
    if array.dtype == object:
        raise TypeError(f"A {name} cannot be sent to another host.")
    buffers.append(array.tobytes())
    return {"dtype": array.dtype.name, "shape": array.shape}


def agree_on(admitted: list[Sequence], scheduler: Scheduler) -> None:
    """Check that all hosts start the same sequences, and give them the random keys that process 0 drew."""
    digest = hashlib.sha256(str(len(scheduler.waiting)).encode())
    # The shape is fixed, so that the collective compiles once.
    keys = np.zeros((scheduler.capacity.seqs, 2), np.uint32)
    for index, sequence in enumerate(admitted):
        digest.update(_identity(sequence))
        keys[index] = sequence.key
    rows = from_all_hosts(np.concatenate([keys.ravel(), np.frombuffer(digest.digest(), np.uint32)]))
    digests = rows[:, keys.size :]
    if (digests != digests[0]).any():
        raise RequestError("The hosts were given different requests. Every process must make the same calls.")
    for sequence, key in zip(admitted, rows[0, : keys.size].reshape(keys.shape), strict=False):
        sequence.set_key(key)


def _identity(sequence: Sequence) -> bytes:
    request = sequence.request
    text = repr((request.result.prompt_token_ids, request.params.model_dump(), request.adapter, request.media))
    return text.encode() + (b"" if request.source is None else request.source.features.tobytes())


class HostLostError(RuntimeError):
    """The engine can take no more steps. The cause has been reported."""


def mirrored(method: Method) -> Method:
    """Make all hosts run this method of `Runner`. Its arguments must be positional, and `encode` must support them."""
    _MIRRORED.add(method.__name__)

    @wraps(method)
    def call(runner: "Runner", *arguments: Any) -> Any:
        if runner.leader is None:
            return method(runner, *arguments)
        return runner.leader.call(runner, method, arguments)

    return cast(Method, call)


class Leader:
    """Makes device calls on a separate thread, so that Ctrl-C cannot cut one and a dead host cannot block."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._runners: list[Runner] = []
        self._is_closed = False
        self._calls: SimpleQueue[tuple[Future[Any], Runner, Callable[..., Any], tuple[Any, ...]] | None]
        self._calls = SimpleQueue()
        self._unanswered: set[Future[Any]] = set()
        self._thread = threading.Thread(target=self._make_calls, name="devices", daemon=True)
        self._thread.start()
        threading.Thread(target=self._release_callers, daemon=True).start()

    def build(self, build: Callable[[], "Engine"]) -> "Engine":
        """Build the engine, and tell the other hosts to load their weights now too."""
        self._link.send(Kind.ORDER)
        engine = build()
        self._runners = engine.runners
        for runner in self._runners:
            runner.leader = self
        return engine

    def close(self) -> None:
        """End the threads and let go of the engine, so that its memory is free for what the process does next."""
        self._runners = []
        self._calls.put(None)
        self._is_closed = True

    def call(self, runner: "Runner", method: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        if threading.current_thread() is self._thread:
            return method(runner, *arguments)  # The followers are already in the outer call.
        answer: Future[Any] = Future()
        self._unanswered.add(answer)
        try:
            if self._link.lost.is_set():
                raise HostLostError
            self._calls.put((answer, runner, method, arguments))
            return answer.result()
        finally:
            self._unanswered.discard(answer)

    def _make_calls(self) -> None:
        for answer, runner, method, arguments in iter(self._calls.get, None):
            try:
                order = encode([self._runners.index(runner), method.__name__, *arguments])
                self._link.send(Kind.ORDER, order)
                result = method(runner, *arguments)
            except Exception as error:
                return _give_up(self._link, error)
            with suppress(InvalidStateError):
                answer.set_result(result)

    def _release_callers(self) -> None:
        while not self._link.lost.wait(_BLAME_SECONDS):
            if self._is_closed:
                return
        for answer in list(self._unanswered):
            with suppress(InvalidStateError):
                answer.set_exception(HostLostError())


def follow(link: Link, build: Callable[[], "Engine"]) -> str:
    """Repeat the calls of process 0 until it ends. Return why it failed, or an empty string."""
    runners = None
    while True:
        kind, message = link.inbox.get()
        if kind == Kind.END:
            return message.decode()
        try:
            if runners is None:
                runners = build().runners
                continue
            number, name, *arguments = decode(message)
            assert name in _MIRRORED
            getattr(runners[number], name)(*arguments)
        except Exception as error:
            _give_up(link, error)
            raise


def _give_up(link: Link, error: Exception) -> None:
    """End all processes, since the others may be waiting in a collective that will never return."""
    if link.lost.wait(_BLAME_SECONDS):
        return
    if not isinstance(error, ElmError):
        traceback.print_exception(error)
    link.lose(f"Process {jax.process_index()} failed: {str(error) or type(error).__name__}")
