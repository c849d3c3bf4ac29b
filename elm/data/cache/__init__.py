"""A source's examples, tokenized once into files that are mapped into memory."""

import fcntl
import hashlib
import json
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, astuple, replace
from functools import cache, partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from elm.console import counted, notice, notice_once, showing_progress
from elm.data.cache.encoding import EncodingJob, SourceStats
from elm.data.cache.workers import encode_rows
from elm.data.chat.template import Chat
from elm.data.encoders import RowEncoder
from elm.data.media import Media
from elm.data.notes import collecting
from elm.data.prompt_style import PromptStyle
from elm.data.sources import RowSource
from elm.data.tokens import Tokens
from elm.errors import DataError
from elm.files import cache_directory, checksum

_CHECKSUMS = "checksums.json"
_BLOCK = 1 << 22


def ensure_folder(
    folder: Path, names: Iterable[str], write: Callable[[Path], None], is_current: Callable[[Path], bool] = bool
) -> None:
    """Make sure that `folder` holds the files as `write` left them. An intact, current folder is only read."""
    names = sorted(names)
    if _is_intact(folder, names) and is_current(folder):
        return
    # The jobs of a sweep may want the same folder at once. The lock only spares them from doing the work twice.
    with folder.with_suffix(".lock").open("w") as lock:
        with suppress(OSError):  # Some network file systems have no flock.
            fcntl.flock(lock, fcntl.LOCK_EX)
            for abandoned in folder.parent.glob(f".{folder.name}.*"):
                shutil.rmtree(abandoned, ignore_errors=True)
        if (is_intact := _is_intact(folder, names)) and is_current(folder):
            return
        if folder.exists():
            if not is_intact:
                notice(f"The token cache {folder} is damaged, so the data are tokenized again.")
            shutil.rmtree(folder, ignore_errors=True)
        draft = folder.with_name(f".{folder.name}.{uuid.uuid4().hex}")
        try:
            draft.mkdir()
            write(draft)
            (draft / _CHECKSUMS).write_text(json.dumps(_checksums(draft, names)))
            try:
                draft.rename(folder)
            except OSError:
                if not _is_intact(folder, names):  # Else a job that took no lock was quicker.
                    raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _is_intact(folder: Path, names: list[str]) -> bool:
    try:
        return json.loads((folder / _CHECKSUMS).read_bytes()) == _checksums(folder, names)
    except (OSError, ValueError):
        return False


def _checksums(folder: Path, names: list[str]) -> dict[str, list[int]]:
    checksums = {}
    for name in names:
        with (folder / name).open("rb") as file:
            crc = 0
            while block := file.read(_BLOCK):
                crc = zlib.crc32(block, crc)
            checksums[name] = [file.tell(), crc]
    return checksums


KEY = "_media"
"""Among an example's stored values."""
FILES = "media_files.json"


class MediaWriter:
    def __init__(self, blobs: IO[bytes]) -> None:
        self._blobs, self._digest = blobs, hashlib.sha256()
        self._stamps: dict[str, list[int] | None] = {}

    def add(self, media: Media) -> list[Any]:
        """What `stored_media` needs to find it again."""
        self._digest.update(hashlib.sha256(media.read()).digest())
        if isinstance(media.content, Path):
            self._stamps[str(media.content)] = _stamp(media.content)
            return [media.name, str(media.content)]
        start = self._blobs.tell()
        return [media.name, [start, start + self._blobs.write(media.content)]]

    def finish(self, folder: Path) -> str:
        """The digest of all that was added, or nothing if nothing was."""
        (folder / FILES).write_text(json.dumps(self._stamps))
        return self._digest.hexdigest() if self._stamps or self._blobs.tell() else ""


def stored_media(entry: list[Any], blobs: np.ndarray) -> Media:
    name, where = entry
    return Media(name, Path(where) if isinstance(where, str) else blobs[slice(*where)].tobytes())


def files_are_unchanged(folder: Path) -> bool:
    """An image's size decides its count of tokens, so a store is made again when a file has changed."""
    return all(_stamp(Path(path)) == stamp for path, stamp in json.loads((folder / FILES).read_bytes()).items())


def _stamp(path: Path) -> list[int] | None:
    return [(status := path.stat()).st_size, status.st_mtime_ns] if path.exists() else None


INDEX = np.dtype([(name, np.int64) for name in ("sequences", "tokens", "trained", "value_bytes", "cut", "row")])
"""Running totals: entry `i` is the sum over the examples before example `i`. Its `row` is the last of their rows."""
ARRAYS: dict[str, Any] = {
    "ids": np.int32,
    "trained": bool,
    "offsets": np.int64,
    "values": np.uint8,
    "blobs": np.uint8,
    "index": INDEX,
}
_LEDGER = "facts.json"
DEFAULT_WINDOW = 1024
_UNLIMITED = 1 << 30


class Store:
    def __init__(self, folder: Path, fingerprint: str, name: str) -> None:
        self.stats = stats = SourceStats(**json.loads((folder / _LEDGER).read_bytes()))
        self.fingerprint = fingerprint + stats.media_digest
        stored = json.loads((folder / _CHECKSUMS).read_bytes())
        self.token_checksum = checksum([stored[name] for name in ("ids", "trained", "offsets")])
        total = counted(stats.rows, "row")
        self.notes = [f"{name}, {count:,} of {total}: {message}" for message, count in stats.notes.items()]
        self._arrays = {name: _map(folder / name, dtype) for name, dtype in ARRAYS.items()}

    def __len__(self) -> int:
        return len(self._arrays["index"]) - 1

    def counts(self, name: str) -> np.ndarray:
        """One of `INDEX`'s quantities, for each example."""
        return np.diff(self._arrays["index"][name])

    @property
    def source_rows(self) -> np.ndarray:
        """For each example, the number of the row that gave it."""
        return self._arrays["index"]["row"][1:]

    def sequences(self, example: int) -> list[Tokens]:
        ids, trained, offsets = (self._arrays[name] for name in ("ids", "trained", "offsets"))
        spans = (slice(*offsets[number : number + 2]) for number in range(*self._span(example, "sequences")))
        return [Tokens(ids[span], trained[span]) for span in spans]

    def values(self, example: int) -> dict[str, Any]:
        return {name: value for name, value in self._stored(example).items() if name != KEY}

    def media(self, example: int) -> list[Media]:
        entries = self._stored(example).get(KEY, ())
        return [stored_media(entry, self._arrays["blobs"]) for entry in entries]

    def _stored(self, example: int) -> dict[str, Any]:
        return json.loads(self._arrays["values"][slice(*self._span(example, "value_bytes"))].tobytes() or b"{}")

    def _span(self, example: int, name: str) -> list[int]:
        return self._arrays["index"][name][example : example + 2].tolist()


def default_window(chat: Chat, size: int = DEFAULT_WINDOW) -> int:
    return min(size, chat.max_positions or size)


def whole_rows(source: RowSource, chat: Chat, encoder: RowEncoder, window: int) -> SourceStats:
    """Tokenize the source with no limit on a row's length, to find the limit that it needs."""
    with _named_faults():
        return _open(source, EncodingJob(chat, encoder, _UNLIMITED, dict(source.columns), source.style, window)).stats


def load_store(source: RowSource, chat: Chat, encoder: RowEncoder, max_length: int, window: int | None = None) -> Store:
    """What `whole_rows` wrote with `window` is used again, where `max_length` would give the same examples."""
    fingerprint = _fingerprint(source, chat, encoder, max_length)
    encoding = EncodingJob(chat, encoder, max_length, dict(source.columns), source.style)
    whole = replace(encoding, max_length=_UNLIMITED, window=window or default_window(chat))
    with _named_faults():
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
            f"{stats.largest_id_place}: The token {token!r} has the id {stats.largest_id}, and the model's table has "
            f"only {chat.vocab_size} rows. Use the model's own tokenizer, or a checkpoint resized for this one."
        )
    return store


def _fingerprint(source: RowSource, chat: Chat, encoder: RowEncoder, length: int | str) -> str:
    settings: list[Any] = [source.digest, sorted(source.columns.items()), chat.fingerprint, encoder.name, length]
    if source.style != PromptStyle():
        settings.append(astuple(source.style))
    return hashlib.sha256(json.dumps(settings).encode()).hexdigest()


def _folder(source: RowSource, encoding: EncodingJob) -> Path:
    length = encoding.max_length if encoding.window is None else f"whole, or windows of {encoding.window}"
    fingerprint = _fingerprint(source, encoding.chat, encoding.encoder, length)
    media_key = [str(Path.cwd()), source.media_key()] if encoding.encoder.media_fields else None
    key = hashlib.sha256(json.dumps([fingerprint, source.classes, media_key]).encode()).hexdigest()
    return cache_directory("tokens") / f"{key[:32]}-{_code_version()}"


def _open(source: RowSource, encoding: EncodingJob, fingerprint: str = "") -> Store:
    folder, write = _folder(source, encoding), partial(_write, source=source, encoding=encoding)
    ensure_folder(folder, [*ARRAYS, _LEDGER, FILES], write, files_are_unchanged)
    return Store(folder, fingerprint, source.name)


@contextmanager
def _named_faults() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"The token cache cannot be used: {error}. Set ELM_CACHE to another folder.") from error


def _write(folder: Path, source: RowSource, encoding: EncodingJob) -> None:
    stats = SourceStats()
    with ExitStack() as stack:
        notes = stack.enter_context(collecting())
        files = {name: stack.enter_context((folder / name).open("wb", buffering=1 << 20)) for name in ARRAYS}
        media = MediaWriter(files["blobs"])
        totals = dict.fromkeys(INDEX.names or (), 0)

        def append(name: str, values: Any) -> None:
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
                values[KEY] = list(map(media.add, example.media))
            if values:
                totals["value_bytes"] += files["values"].write(json.dumps(values, default=str).encode())
            totals["sequences"] += len(example.sequences)
            totals["cut"] += example.cut
            totals["row"] = stats.rows
            append("index", tuple(totals.values()))
            advance()
        stats.media_digest = media.finish(folder)
    (folder / _LEDGER).write_text(json.dumps(asdict(stats)))


def _map(path: Path, dtype: Any) -> np.ndarray:
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)


@cache
def _code_version() -> str:
    """A store that other code wrote is never reused."""
    code = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    return hashlib.sha256(code).hexdigest()[:8]
