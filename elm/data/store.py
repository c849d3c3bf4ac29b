"""A source's examples, tokenized once into files that are mapped into memory."""

import hashlib
import json
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from elm.console import notice
from elm.data.chat import Chat
from elm.data.encoders import Example, RowEncoder
from elm.data.rows import name_fields
from elm.data.sources import Source
from elm.data.tokens import Tokens
from elm.errors import DataError
from elm.files import atomic_folder, cache_directory

INDEX = np.dtype([(name, np.int64) for name in ("sequences", "tokens", "trained", "value_bytes", "cut")])
"""Running totals: entry `i` is the sum over the examples before example `i`."""
ARRAYS: dict[str, Any] = {"ids": np.int32, "trained": bool, "offsets": np.int64, "values": np.uint8, "index": INDEX}
PROGRESS_SECONDS = 10


class Store:
    def __init__(self, folder: Path, fingerprint: str) -> None:
        self.fingerprint = fingerprint
        facts = json.loads((folder / "facts.json").read_bytes())
        self.rows: int = facts["rows"]
        self.dropped: int = facts["dropped"]
        self.notices: list[str] = facts["notices"]
        self._arrays = {name: _map(folder / name, dtype) for name, dtype in ARRAYS.items()}

    def __len__(self) -> int:
        return len(self._arrays["index"]) - 1

    def counts(self, name: str) -> np.ndarray:
        """One of `INDEX`'s quantities, for each example."""
        return np.diff(self._arrays["index"][name])

    def sequences(self, example: int) -> list[Tokens]:
        ids, trained, offsets = (self._arrays[name] for name in ("ids", "trained", "offsets"))
        spans = (slice(*offsets[number : number + 2]) for number in range(*self._span(example, "sequences")))
        return [Tokens(ids[span], trained[span]) for span in spans]

    def values(self, example: int) -> dict[str, Any]:
        return json.loads(self._arrays["values"][slice(*self._span(example, "value_bytes"))].tobytes() or b"{}")

    def _span(self, example: int, name: str) -> list[int]:
        return self._arrays["index"][name][example : example + 2].tolist()


def load_store(source: Source, chat: Chat, encoder: RowEncoder, max_length: int) -> Store:
    from filelock import FileLock

    settings = [source.digest, sorted(source.columns.items()), chat.fingerprint, encoder.name, max_length]
    fingerprint = hashlib.sha256(json.dumps(settings).encode()).hexdigest()
    try:
        folder = cache_directory("tokens") / f"{fingerprint[:32]}-{_code_version()}"
        with FileLock(folder.with_suffix(".lock")):  # The jobs of a sweep may want the same store at once.
            if not folder.is_dir():
                with atomic_folder(folder) as draft:
                    _write(draft, source, chat, encoder, max_length)
        store = Store(folder, fingerprint)
    except OSError as error:
        raise DataError(f"The token cache cannot be used: {error}. Set ELM_CACHE to another folder.") from error
    for message in store.notices:
        chat.notice(message)
    if not store.rows:
        raise DataError(f"{source.name} has no rows.")
    if not len(store):
        raise DataError(
            f"{source.name} leaves no token to train on or score at a max_length of {max_length}: all {store.rows:,} "
            "rows are empty, have a longer prompt, or fill no whole window. Change max_length."
        )
    return store


def _write(folder: Path, source: Source, chat: Chat, encoder: RowEncoder, max_length: int) -> None:
    facts = {"rows": 0, "dropped": 0}

    def examples() -> Iterator[Example]:
        for place, row in source.rows():
            kept = False
            try:
                for example in encoder.encode(name_fields(row, source.columns), chat, max_length):
                    kept = True
                    yield example
            except DataError as error:
                raise DataError(str(error) if str(error).startswith(place) else f"{place}: {error}") from error
            facts["rows"] += 1
            facts["dropped"] += not kept

    chat.notices.clear()
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb", buffering=1 << 20)) for name in ARRAYS}
        totals = dict.fromkeys(INDEX.names or (), 0)

        def append(name: str, values: Any) -> None:
            files[name].write(np.asarray(values, ARRAYS[name]).tobytes())

        append("offsets", 0)
        append("index", tuple(totals.values()))
        reported = time.monotonic()
        for example in examples():
            for ids, trained in example.sequences:
                totals["tokens"] += len(ids)
                totals["trained"] += int(np.count_nonzero(trained[1:]))
                append("ids", ids)
                append("trained", trained)
                append("offsets", totals["tokens"])
            if example.values:
                totals["value_bytes"] += files["values"].write(json.dumps(dict(example.values), default=str).encode())
            totals["sequences"] += len(example.sequences)
            totals["cut"] += example.cut
            append("index", tuple(totals.values()))
            if time.monotonic() - reported > PROGRESS_SECONDS:
                notice(f"Tokenizing {source.name}: {facts['rows']:,} rows and {totals['tokens']:,} tokens so far.")
                reported = time.monotonic()
    (folder / "facts.json").write_text(json.dumps({**facts, "notices": sorted(chat.notices)}))


def _map(path: Path, dtype: Any) -> np.ndarray:
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)


@cache
def _code_version() -> str:
    """A store that other code wrote is never reused."""
    code = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return hashlib.sha256(code).hexdigest()[:8]
