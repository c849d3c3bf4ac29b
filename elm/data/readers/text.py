"""Text files, and what all readers share."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from elm.data.tokens import PIECE
from elm.errors import DataError

Located = Iterator[tuple[str, Any]]

MAX_ROW_CHARACTERS = 8_000_000
TOO_LARGE = f"A row is longer than {MAX_ROW_CHARACTERS:,} characters. Split it, or put the document in a .txt file."


@dataclass(frozen=True)
class Document:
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
    yield str(path), {"text": Document(path)}
