"""The token cache. Each source is tokenized once into a `Store`, a folder of memory-mapped files."""

import fcntl
import hashlib
import inspect
import json
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, astuple, replace
from functools import cache, partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from elm.console import counted, notice, notice_once, showing_progress
from elm.data.cache.encoding import EncodingJob, SourceStats
from elm.data.cache.workers import encode_rows
from elm.data.chat.template import Chat
from elm.data.encoders import RowEncoder
from elm.data.media import Media
from elm.data.notes import collecting
from elm.data.rows import PromptStyle
from elm.data.sources import RowSource
from elm.data.tokens import Tokens
from elm.errors import DataError
from elm.files import cache_directory, checksum, checksums

_CHECKSUMS = "checksums.json"

INDEX = np.dtype([(name, np.int64) for name in ("sequences", "tokens", "trained", "value_bytes", "cut", "row")])
"""Running totals: entry `i` is the sum over the examples before example `i`. Its `row` is the last of their rows."""
ARRAYS: dict[str, DTypeLike] = {
    "ids": np.int32,
    "trained": bool,
    "offsets": np.int64,
    "values": np.uint8,
    "blobs": np.uint8,
    "index": INDEX,
}
_STATS, _MEDIA_STAMPS = "stats.json", "media_files.json"
_FILES = (*ARRAYS, _STATS, _MEDIA_STAMPS)
_MEDIA_KEY = "_media"
_PACKAGE = Path(__file__).parents[2]
DEFAULT_WINDOW = 1024
_UNLIMITED = 1 << 30


def _ensure_folder(folder: Path, write: Callable[[Path], None]) -> None:
    """Call `write` unless `folder` is intact and current, in which case it is only read."""
    if _is_intact(folder) and _media_are_unchanged(folder):
        return
    # The jobs of a sweep may want the same folder at once. The lock only spares them from doing the work twice.
    with folder.with_suffix(".lock").open("w") as lock:
        with suppress(OSError):  # Some network file systems have no flock.
            fcntl.flock(lock, fcntl.LOCK_EX)
            for abandoned in folder.parent.glob(f".{folder.name}.*"):
                shutil.rmtree(abandoned, ignore_errors=True)
        if (is_intact := _is_intact(folder)) and _media_are_unchanged(folder):
            return
        if folder.exists():
            if not is_intact:
                notice(f"The token cache {folder} is damaged, so the data are tokenized again.")
            shutil.rmtree(folder, ignore_errors=True)
        draft = folder.with_name(f".{folder.name}.{uuid.uuid4().hex}")
        try:
            draft.mkdir()
            write(draft)
            (draft / _CHECKSUMS).write_text(json.dumps(checksums(draft, _FILES)))
            try:
                draft.rename(folder)
            except OSError:
                if not _is_intact(folder):  # Otherwise a job without the lock finished first.
                    raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _is_intact(folder: Path) -> bool:
    try:
        return json.loads((folder / _CHECKSUMS).read_bytes()) == checksums(folder, _FILES)
    except (OSError, ValueError):
        return False


class _MediaWriter:
    def __init__(self, blobs: IO[bytes]) -> None:
        self._blobs, self._digest = blobs, hashlib.sha256()
        self._stamps: dict[str, list[int] | None] = {}

    def add(self, media: Media) -> list[Any]:
        """Return the name with a path or a byte range, from which `Store.media` finds the file again."""
        self._digest.update(hashlib.sha256(media.read()).digest())
        if isinstance(media.content, Path):
            self._stamps[str(media.content)] = _stamp(media.content)
            return [media.name, str(media.content)]
        start = self._blobs.tell()
        return [media.name, [start, start + self._blobs.write(media.content)]]

    def finish(self, folder: Path) -> str:
        """Return the digest of all media, or an empty string if there were none."""
        (folder / _MEDIA_STAMPS).write_text(json.dumps(self._stamps))
        return self._digest.hexdigest() if self._stamps or self._blobs.tell() else ""


def _media_are_unchanged(folder: Path) -> bool:
    """An image's size decides its token count, so a store is rebuilt when one of its media files changes."""
    return all(_stamp(Path(path)) == stamp for path, stamp in json.loads((folder / _MEDIA_STAMPS).read_bytes()).items())


def _stamp(path: Path) -> list[int] | None:
    return [(status := path.stat()).st_size, status.st_mtime_ns] if path.exists() else None


class Store:
    def __init__(self, folder: Path, fingerprint: str, name: str) -> None:
        self.stats = stats = SourceStats(**json.loads((folder / _STATS).read_bytes()))
        self.fingerprint = fingerprint + stats.media_digest
        stored = json.loads((folder / _CHECKSUMS).read_bytes())
        self.token_checksum = checksum([stored[name] for name in ("ids", "trained", "offsets")])
        total = counted(stats.rows, "row")
        self.notes = [f"{name}, {count:,} of {total}: {message}" for message, count in stats.notes.items()]
        self._arrays = {name: _map(folder / name, dtype) for name, dtype in ARRAYS.items()}

    def __len__(self) -> int:
        return len(self._arrays["index"]) - 1

    def counts(self, name: str) -> np.ndarray:
        """Return one field of `INDEX` for each example."""
        return np.diff(self._arrays["index"][name])

    @property
    def source_rows(self) -> np.ndarray:
        """The source row of each example."""
        return self._arrays["index"]["row"][1:]

    def sequences(self, example: int) -> list[Tokens]:
        ids, trained, offsets = (self._arrays[name] for name in ("ids", "trained", "offsets"))
        spans = (slice(*offsets[number : number + 2]) for number in range(*self._span(example, "sequences")))
        return [Tokens(ids[span], trained[span]) for span in spans]

    def values(self, example: int) -> dict[str, Any]:
        return {name: value for name, value in self._stored(example).items() if name != _MEDIA_KEY}

    def media(self, example: int) -> list[Media]:
        return [
            Media(name, Path(where) if isinstance(where, str) else self._arrays["blobs"][slice(*where)].tobytes())
            for name, where in self._stored(example).get(_MEDIA_KEY, ())
        ]

    def _stored(self, example: int) -> dict[str, Any]:
        return json.loads(self._arrays["values"][slice(*self._span(example, "value_bytes"))].tobytes() or b"{}")

    def _span(self, example: int, name: str) -> list[int]:
        return self._arrays["index"][name][example : example + 2].tolist()


def default_window(chat: Chat, size: int = DEFAULT_WINDOW) -> int:
    return min(size, chat.max_positions or size)


def whole_rows(source: RowSource, chat: Chat, encoder: RowEncoder, window: int) -> SourceStats:
    """Tokenize the source with no limit on a row's length, to find the limit that it needs."""
    with _cache_errors():
        return _open(source, EncodingJob(chat, encoder, _UNLIMITED, dict(source.columns), source.style, window)).stats


def load_store(source: RowSource, chat: Chat, encoder: RowEncoder, max_length: int, window: int | None = None) -> Store:
    """Open or write a source's store. The one from `whole_rows` is reused if it has the same examples."""
    fingerprint = _fingerprint(source, chat, encoder, max_length)
    encoding = EncodingJob(chat, encoder, max_length, dict(source.columns), source.style)
    whole = replace(encoding, max_length=_UNLIMITED, window=window or default_window(chat))
    with _cache_errors():
        store = _open(source, whole, fingerprint) if _folder(source, whole).is_dir() else None
        has_other_windows = store is not None and store.stats.has_windows and whole.window != max_length
        if store is None or store.stats.longest > max_length or has_other_windows:
            store = _open(source, encoding, fingerprint)
    stats = store.stats
    for message in store.notes:
        notice_once(message)
    if not stats.rows:
        raise DataError(f"{source.name} has no rows.")
    if not len(store):
        raise DataError(
            f"{source.name} leaves no token to train on or score at a max_length of {max_length}: all {stats.rows:,} "
            "rows are empty, have a longer prompt, have no reply that is marked as trained, or fill no whole window. "
            "Change max_length."
        )
    if chat.vocab_size is not None and stats.largest_id >= chat.vocab_size:
        token = chat.tokenizer.convert_ids_to_tokens(stats.largest_id)
        raise DataError(
            f"{stats.largest_id_place}: The token {token!r} has the id {stats.largest_id}, but the model's embeddings "
            f"have only {chat.vocab_size} rows. Use the model's own tokenizer, or a checkpoint resized for this one."
        )
    return store


def _fingerprint(source: RowSource, chat: Chat, encoder: RowEncoder, length: int | str) -> str:
    settings: list[object] = [source.digest, sorted(source.columns.items()), chat.fingerprint, encoder.name, length]
    if source.style != PromptStyle():
        settings.append(astuple(source.style))
    return checksum(settings)


def _folder(source: RowSource, encoding: EncodingJob) -> Path:
    length = encoding.max_length if encoding.window is None else f"whole, or windows of {encoding.window}"
    fingerprint = _fingerprint(source, encoding.chat, encoding.encoder, length)
    media_key = [str(Path.cwd()), source.media_key()] if encoding.encoder.media_fields else None
    key = checksum([fingerprint, source.classes, media_key])
    return cache_directory("tokens") / f"{key[:32]}-{_code_version(encoding.encoder)}"


def _open(source: RowSource, encoding: EncodingJob, fingerprint: str = "") -> Store:
    folder = _folder(source, encoding)
    _ensure_folder(folder, partial(_write, source=source, encoding=encoding))
    return Store(folder, fingerprint, source.name)


@contextmanager
def _cache_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"The token cache cannot be used: {error}. Set ELM_CACHE to another folder.") from error


def _write(folder: Path, source: RowSource, encoding: EncodingJob) -> None:
    stats = SourceStats()
    with ExitStack() as stack:
        notes = stack.enter_context(collecting())
        files = {name: stack.enter_context((folder / name).open("wb", buffering=1 << 20)) for name in ARRAYS}
        media = _MediaWriter(files["blobs"])
        totals = dict.fromkeys(INDEX.names or (), 0)

        def append(name: str, values: ArrayLike) -> None:
            files[name].write(np.asarray(values, ARRAYS[name]).tobytes())

        append("offsets", 0)
        append("index", tuple(totals.values()))

        def done() -> str:
            of = f" of {source.size:,}" if source.size else ""
            return f"Tokenizing {source.name}: {stats.rows:,}{of} rows and {totals['tokens']:,} tokens so far."

        advance = stack.enter_context(showing_progress(done))
        for example in stack.enter_context(closing(encode_rows(source.rows(), encoding, stats, notes))):
            for ids, trained in example.sequences:
                totals["tokens"] += len(ids)
                totals["trained"] += int(np.count_nonzero(trained[1:]))
                append("ids", ids)
                append("trained", trained)
                append("offsets", totals["tokens"])
            values = dict(example.values)
            if example.media:
                values[_MEDIA_KEY] = list(map(media.add, example.media))
            if values:
                totals["value_bytes"] += files["values"].write(json.dumps(values, default=str).encode())
            totals["sequences"] += len(example.sequences)
            totals["cut"] += example.cut
            totals["row"] = stats.rows
            append("index", tuple(totals.values()))
            advance()
        stats.media_digest = media.finish(folder)
    (folder / _STATS).write_text(json.dumps(asdict(stats)))


def _map(path: Path, dtype: DTypeLike) -> np.ndarray:
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)


def _code_version(encoder: RowEncoder) -> str:
    """Checksum of the code that tokenizes, so that a store which other code wrote is never reused."""
    files = sorted({path for path in _source_files(encoder, set()) if path.is_file()})
    return checksum([_package_checksum(), *(checksum(path.read_bytes()) for path in files)])[:8]


@cache
def _package_checksum() -> str:
    paths = sorted(path for name in ("data", "tasks") for path in (_PACKAGE / name).rglob("*.py"))
    return checksum(b"".join(path.read_bytes() for path in paths))


def _source_files(value: object, seen: set[int]) -> Iterator[Path]:
    """Yield the files that define an encoder's functions, through partials, closures and wrapped encoders."""
    if id(value) in seen:
        return
    seen.add(id(value))
    inner: list[object] = []
    if isinstance(value, RowEncoder):
        inner = [value.encode, value.splits]
    elif isinstance(value, partial):
        inner = [value.func, *value.args, *value.keywords.values()]
    elif callable(value):
        with suppress(TypeError, ValueError, OSError):  # Built-in and interactively defined callables have no file.
            yield Path(inspect.getfile(value if inspect.isroutine(value) else type(value)))
            inner = [cell.cell_contents for cell in getattr(value, "__closure__", None) or ()]
    for part in inner:
        yield from _source_files(part, seen)
