"""Tokenizing a source on several cores. Examples, notes and errors keep the rows' order."""

import pickle
import time
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from elm.console import warn
from elm.data.encoders import Example
from elm.data.encoding import Encoding, Facts
from elm.data.ledger import Ledger
from elm.data.notes import Notes
from elm.data.readers.text import Document, Located
from elm.data.workers import Results, Workers
from elm.errors import DataError
from elm.threads import cpu_count

ALONE_SECONDS = 2.0
"""About what a worker takes to start. Data that are done by then start none."""
MAX_WORKERS = 16
"""The parent does all reading and writing, and cannot keep more busy."""
CHUNK_ROWS, CHUNK_BYTES = 128, 1 << 17
_CHUNKS_PER_WORKER = 3
_MAX_DOCUMENT_BYTES = 1 << 22


@dataclass
class _Chunk:
    rows: list[tuple[str, Any, Notes]] = field(default_factory=list)
    """Each with what its reader noted."""
    pickles: list[bytes] = field(default_factory=list)
    future: "Future[Results | None] | None" = None
    fault: DataError | None = None
    """The reader's, after the last of these rows."""


def encode_rows(rows: Located, encoding: Encoding, ledger: Ledger, notes: Notes) -> Generator[Example, None, None]:
    """`notes` is what the caller is `collecting`. This process works alone until the first worker is ready."""
    count = min(cpu_count(), MAX_WORKERS)
    start_at = time.monotonic() + ALONE_SECONDS if count > 1 else None

    def finish(chunk: _Chunk) -> Iterator[Example]:
        results = chunk.future.result() if chunk.future else None
        for at, (place, row, noted) in enumerate(chunk.rows):
            if results is None:
                yield from encoding.examples(place, row, facts := Facts(noted), notes)
            else:
                examples, facts = results[at]
                facts.notes.update(noted)
                yield from examples
            ledger.add(place, facts)
        if chunk.fault:
            raise chunk.fault

    with closing(Workers()) as workers:
        pending: deque[_Chunk] = deque()
        while (chunk := _read_chunk(rows, notes, is_shared=workers.ready > 0)).rows or chunk.fault:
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
            # A data set may fill the same dict for each row.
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
        chunk.fault = error
    notes.take()  # Notes after the last row belong to no row.
    return chunk


def _pickled(place: str, row: Any) -> bytes | None:
    """None for a row that must stay here. A large document's examples are written as they come."""
    try:
        return pickle.dumps((place, row)) if _document_bytes(row) <= _MAX_DOCUMENT_BYTES else None
    except (pickle.PicklingError, AttributeError, TypeError, RecursionError):
        return None


def _document_bytes(row: Any) -> int:
    text = row.get("text") if isinstance(row, Mapping) else None
    return text.path.stat().st_size if isinstance(text, Document) else 0
