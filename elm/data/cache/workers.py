"""Tokenizing a source in worker processes. Examples, notes and errors keep the order of the rows.

Workers are new interpreters, since a fork is unsafe once JAX has threads and multiprocessing reruns the user's script.
loky blocks while each worker starts, and its workers outlive a parent that is killed.
"""

import os
import pickle
import subprocess
import sys
import time
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from threading import Thread
from typing import IO, Any

from elm.console import warn
from elm.data.cache.encoding import EncodingJob, RowStats, SourceStats
from elm.data.encoders import Example
from elm.data.notes import Notes, collecting
from elm.data.sources.text import Located, TextFile
from elm.data.tokenizer import import_transformers
from elm.errors import DataError
from elm.process import cpu_count

Results = list[tuple[list[Example], RowStats]]

_ONE_THREAD = {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}

ALONE_SECONDS = 2.0
"""Roughly a worker's startup time. A source that is done by then starts no worker."""
MAX_WORKERS = 16
"""The parent does all reading and writing, and cannot keep more workers busy."""
CHUNK_ROWS, CHUNK_BYTES = 128, 1 << 17
_CHUNKS_PER_WORKER = 3
_MAX_DOCUMENT_BYTES = 1 << 22


class Workers:
    """A pool that starts in the background. A chunk that fails in a worker gives None, and the caller encodes it."""

    def __init__(self) -> None:
        self.has_failed = False
        self._ready: list[int] = []
        self._jobs: SimpleQueue[tuple[Sequence[bytes], Future[Results | None]] | None] = SimpleQueue()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._threads: list[Thread] = []

    @property
    def ready(self) -> int:
        return 0 if self.has_failed else len(self._ready)

    def start(self, encoding: EncodingJob, count: int) -> None:
        command = [sys.executable, "-P", "-c", "import elm.data.cache.workers as _; _.serve()"]
        environment = os.environ | _ONE_THREAD | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        try:
            setup = pickle.dumps(encoding)
            for _ in range(count):
                # A new session keeps Ctrl-C from the worker. It ends when it is killed or its stdin closes.
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    env=environment,
                    start_new_session=True,
                )
                self._processes.append(process)
                thread = Thread(target=self._attend, args=(process, setup, encoding.chat.fingerprint), daemon=True)
                thread.start()
                self._threads.append(thread)
        except (pickle.PicklingError, AttributeError, TypeError, OSError):  # Such as an encoder that is a lambda.
            self.has_failed = True

    def submit(self, rows: Sequence[bytes]) -> "Future[Results | None]":
        """Each item of `rows` is a pickle of a row's location and content."""
        future: Future[Results | None] = Future()
        self._jobs.put((rows, future))
        return future

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()
        for process in self._processes:
            with suppress(BrokenPipeError), process:  # Closes its pipes, and waits.
                pass

    def _attend(self, process: "subprocess.Popen[bytes]", setup: bytes, fingerprint: str) -> None:
        if self._ask(process, setup) != fingerprint:
            self.has_failed = True
            return
        self._ready.append(process.pid)
        while job := self._jobs.get():
            rows, future = job
            future.set_result(self._ask(process, rows))

    def _ask(self, process: "subprocess.Popen[bytes]", message: object) -> Any:
        assert process.stdin and process.stdout
        try:
            _send(process.stdin, pickle.dumps(message))
            return pickle.load(process.stdout)
        except Exception:  # The worker died, perhaps out of memory. The caller must not wait forever.
            self.has_failed = True
            return None


def _send(pipe: IO[bytes], message: bytes) -> None:
    pipe.write(message)
    pipe.flush()


def serve() -> None:
    """Run a worker's main loop. Only its parent writes to its stdin, so the pickles are trusted."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not enter the pipe.
    import_transformers(without_torch=True)
    encoding: EncodingJob = pickle.loads(pickle.load(sys.stdin.buffer))
    # Recompute the fingerprint, to check that the tokenizer survived pickling.
    vars(encoding.chat).pop("fingerprint", None)
    _send(answers, pickle.dumps(encoding.chat.fingerprint))
    while True:
        rows = pickle.load(sys.stdin.buffer)
        try:
            answer = pickle.dumps(_encode(encoding, rows))
        except Exception:  # The parent encodes the chunk again, and raises the same error in row order.
            answer = pickle.dumps(None)
        _send(answers, answer)


def _encode(encoding: EncodingJob, rows: Sequence[bytes]) -> Results:
    results = []
    with collecting() as notes:
        for place, row in map(pickle.loads, rows):
            row_stats = RowStats(notes.take())
            results.append((list(encoding.examples(place, row, row_stats, notes)), row_stats))
    return results


@dataclass
class _Chunk:
    rows: list[tuple[str, Any, Notes]] = field(default_factory=list)
    """Each row with its location and its reader's notes."""
    pickles: list[bytes] = field(default_factory=list)
    future: "Future[Results | None] | None" = None
    error: DataError | None = None
    """The error that the reader raised after the last of these rows."""


def encode_rows(
    rows: Located, encoding: EncodingJob, stats: SourceStats, notes: Notes
) -> Generator[Example, None, None]:
    """Yield all examples. This process works alone until a worker is ready. `notes` is from `collecting()`."""
    count = min(cpu_count(), MAX_WORKERS)
    start_at = time.monotonic() + ALONE_SECONDS if count > 1 else None

    def finish(chunk: _Chunk) -> Iterator[Example]:
        results = chunk.future.result() if chunk.future else None
        for index, (place, row, noted) in enumerate(chunk.rows):
            if results is None:
                yield from encoding.examples(place, row, row_stats := RowStats(noted), notes)
            else:
                examples, row_stats = results[index]
                row_stats.notes.update(noted)
                yield from examples
            stats.add(place, row_stats)
        if chunk.error:
            raise chunk.error

    with closing(Workers()) as workers:
        pending: deque[_Chunk] = deque()
        while (chunk := _read_chunk(rows, notes, is_shared=workers.ready > 0)).rows or chunk.error:
            if start_at is not None and time.monotonic() >= start_at:
                workers.start(encoding, count)
                start_at = None
            if chunk.pickles:
                chunk.future = workers.submit(chunk.pickles)
            pending.append(chunk)
            while len(pending) > _CHUNKS_PER_WORKER * workers.ready:
                yield from finish(pending.popleft())
        while pending:
            yield from finish(pending.popleft())
        if workers.has_failed:
            warn("The processes that share the tokenizing could not start or were killed, so this one did it alone.")


def _read_chunk(rows: Located, notes: Notes, *, is_shared: bool) -> _Chunk:
    chunk, size = _Chunk(), 0
    try:
        for place, given in rows:
            # A dataset may fill the same dict for each row.
            row = dict(given) if isinstance(given, Mapping) else given
            chunk.rows.append((place, row, notes.take()))
            if not is_shared or (pickled := _pickled(place, row)) is None:
                chunk.pickles.clear()
                break
            chunk.pickles.append(pickled)
            size += len(pickled) + _document_bytes(row)
            if len(chunk.rows) == CHUNK_ROWS or size >= CHUNK_BYTES:
                break
    except DataError as error:
        chunk.error = error
    notes.take()  # Notes after the last row belong to no row.
    return chunk


def _pickled(place: str, row: object) -> bytes | None:
    """Return None for a row that must stay in this process, such as a large document that is streamed."""
    try:
        return pickle.dumps((place, row)) if _document_bytes(row) <= _MAX_DOCUMENT_BYTES else None
    except (pickle.PicklingError, AttributeError, TypeError, RecursionError):
        return None


def _document_bytes(row: object) -> int:
    text = row.get("text") if isinstance(row, Mapping) else None
    return text.path.stat().st_size if isinstance(text, TextFile) else 0
