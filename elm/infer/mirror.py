"""One engine that process 0 leads: it alone schedules, and the others repeat its calls to the devices."""

import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import wraps
from queue import SimpleQueue
from typing import Any, TypeVar, cast

import jax

from elm.errors import ElmError
from elm.infer.wire import Wire
from elm.parallel.link import Kind, Link

Method = TypeVar("Method", bound=Callable[..., Any])

_MIRRORED: set[str] = set()
# A dead host also fails the step. Wait this long for the link to report it, which is the clearer error.
_BLAME_SECONDS = 1


class HostLostError(RuntimeError):
    """The engine can take no more steps. The cause has been reported."""


def mirrored(method: Method) -> Method:
    """Mark a runner's method that uses the devices. Its arguments are positional, and such as `Wire` can send."""
    _MIRRORED.add(method.__name__)

    @wraps(method)
    def call(runner: Any, *arguments: Any) -> Any:
        if runner.leader is None:
            return method(runner, *arguments)
        return runner.leader.call(runner, method, arguments)

    return cast(Method, call)


class Leader:
    """Calls run on a thread of their own, so Ctrl-C cannot cut one in half, and a dead host cannot hold the caller."""

    def __init__(self, link: Link) -> None:
        self._link, self._wire = link, Wire()
        self._runners: list[Any] = []
        self._calls: SimpleQueue[tuple[Future[Any], Any, Callable[..., Any], Sequence[Any]]] = SimpleQueue()
        self._unanswered: set[Future[Any]] = set()
        self._thread = threading.Thread(target=self._make_calls, name="devices", daemon=True)
        self._thread.start()
        threading.Thread(target=self._release_callers, daemon=True).start()

    def build(self, build: Callable[[], Any]) -> Any:
        """All hosts load their weights now."""
        self._link.send(Kind.ORDER)
        engine = build()
        self._runners = engine.runners
        for runner in self._runners:
            runner.leader = self
        return engine

    def call(self, runner: Any, method: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        if threading.current_thread() is self._thread:
            return method(runner, *arguments)  # Within a call that the followers make too.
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
        while True:
            answer, runner, method, arguments = self._calls.get()
            try:
                order = self._wire.encode([self._runners.index(runner), method.__name__, *arguments])
                self._link.send(Kind.ORDER, order)
                result = method(runner, *arguments)
            except Exception as error:
                return _give_up(self._link, error)
            with suppress(InvalidStateError):
                answer.set_result(result)

    def _release_callers(self) -> None:
        self._link.lost.wait()
        for answer in list(self._unanswered):
            with suppress(InvalidStateError):
                answer.set_exception(HostLostError())


def follow(link: Link, build: Callable[[], Any]) -> str:
    """Do as process 0 does, until it ends. Returns why it failed, or nothing."""
    wire, runners = Wire(), None
    while True:
        kind, message = link.inbox.get()
        if kind == Kind.END:
            return message.decode()
        try:
            if runners is None:
                runners = build().runners
                continue
            number, name, *arguments = wire.decode(message)
            assert name in _MIRRORED
            getattr(runners[number], name)(*arguments)
        except Exception as error:
            _give_up(link, error)
            raise


def _give_up(link: Link, error: Exception) -> None:
    """The others may be waiting within a collective, from which nothing brings them back."""
    if link.lost.wait(_BLAME_SECONDS):
        return
    if not isinstance(error, ElmError):
        traceback.print_exception(error)
    link.lose(f"Process {jax.process_index()} failed: {str(error) or type(error).__name__}")
