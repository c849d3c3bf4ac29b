"""Text files, and what all readers share."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from elm.data.notes import note
from elm.data.tokens import PIECE
from elm.errors import DataError

Located = Iterator[tuple[str, Any]]

MAX_ROW_CHARACTERS = 8_000_000
TOO_LARGE = f"A row is longer than {MAX_ROW_CHARACTERS:,} characters. Split it, or put the document in a .txt file."


@dataclass(frozen=True)
class TextFile:
    """A text file's content, read a piece at a time."""

    path: Path

    def __iter__(self) -> Iterator[str]:
        with open_text(self.path) as file:
            while piece := file.read(PIECE):
                yield piece


def file_type(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{path} cannot be read: {error}.") from error


def read_document(path: Path) -> Located:
    yield str(path), {"text": TextFile(path)}


NOT_SPACE = re.compile(r"\S")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for key in {key for key, value in pairs if value is not fields[key]}:
            note(f"The key {key!r:.40} is given twice in one object, and only its last value is used.")
    return fields


class _JsonScanner:
    """JSON values from a file, of which only a window is held."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self.path, self.file = path, file
        self.text, self.position, self.line = "", 0, 1
        self.decoder = json.JSONDecoder(object_pairs_hook=_object)

    def peek(self) -> str:
        """The next character after white space, or nothing at the end."""
        while not (found := NOT_SPACE.search(self.text, self.position)):
            self._advance(len(self.text))
            if not self._read():
                return ""
        self._advance(found.start())
        return found.group()

    def take(self, character: str) -> bool:
        if taken := self.peek() == character:
            self.position += 1
        return taken

    def value(self) -> tuple[str, Any]:
        place = f"{self.path}:{self.line}"
        while True:
            try:
                value, end = self.decoder.raw_decode(self.text, self.position)
                break
            except json.JSONDecodeError as error:
                # The longest token that the window's end can break, a pair of escapes, has 12 characters.
                unfinished = error.msg.startswith("Unterminated") or error.pos >= len(self.text) - 12
                if unfinished and len(self.text) - self.position > MAX_ROW_CHARACTERS:
                    raise DataError(f"{place}: {TOO_LARGE}") from error
                line = self.line + self.text.count("\n", self.position, error.pos)
                if not (unfinished and self._read()):
                    cause = error.msg.removesuffix(" at").removesuffix(" starting")
                    raise DataError(f"{place}: This row is not valid JSON. {cause}, on line {line}.") from error
            except (RecursionError, ValueError) as error:
                raise DataError(f"{place}: This row is nested too deeply, or has too long a number.") from error
        if end - self.position > MAX_ROW_CHARACTERS:
            raise DataError(f"{place}: {TOO_LARGE}")
        self._advance(end)
        return place, value

    def _advance(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def _read(self) -> bool:
        """Double what is held, so that a long row is parsed only a few times."""
        more = self.file.read(max(PIECE, len(self.text) - self.position))
        self.text, self.position = self.text[self.position :] + more, 0
        return bool(more)


def read_json(path: Path) -> Located:
    """An array of rows, or one row after another. People give either form both suffixes."""
    with open_text(path) as file:
        scanner = _JsonScanner(path, file)
        while scanner.peek():
            if not scanner.take("["):
                yield scanner.value()
                continue
            while not scanner.take("]"):
                yield scanner.value()
                if not scanner.take(",") and scanner.peek() != "]":
                    raise DataError(f"{path}:{scanner.line}: The array lacks a comma or its closing bracket here.")
                scanner.peek()
