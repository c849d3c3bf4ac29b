"""The JSON files that a GGUF file stands for. Each is written to a temporary folder when it is first asked for."""

import json
import shutil
import tempfile
import weakref
from collections.abc import Callable
from functools import cache
from pathlib import Path

from elm.errors import CheckpointError
from elm.formats.gguf.config import config_of
from elm.formats.gguf.container import Container, read_container
from elm.formats.gguf.tokenizer import generation_config_of, tokenizer_config_of, tokenizer_of

_CONTENTS: dict[str, Callable[[Container], str]] = {
    "config.json": lambda file: json.dumps(config_of(file)),
    "generation_config.json": lambda file: json.dumps(generation_config_of(file.keys)),
    "tokenizer.json": lambda file: tokenizer_of(file.keys).to_str(),
    "tokenizer_config.json": lambda file: json.dumps(tokenizer_config_of(file.keys)),
}


class GgufFolder:
    def __init__(self, paths: tuple[Path, ...]) -> None:
        self.name, self.container = str(paths[0]), read_container(paths)
        has_tokens = "tokenizer.ggml.tokens" in self.container.keys
        self.files = frozenset(file for file in _CONTENTS if has_tokens or not file.startswith("tokenizer"))
        self._root = Path(tempfile.mkdtemp(prefix="elm-gguf-"))
        weakref.finalize(self, shutil.rmtree, self._root, ignore_errors=True)

    def path(self, file: str) -> Path:
        if file not in self.files:
            raise CheckpointError(f"{self.name} is a GGUF file, and has no {file}.")
        # Beside a config.json, transformers would choose a tokenizer's class by the family, with other ids.
        path = self._root / ("tokenizer" if file.startswith("tokenizer") else "") / file
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            path.write_text(self._content(file), encoding="utf-8")
        return path

    def _content(self, file: str) -> str:
        try:
            return _CONTENTS[file](self.container)
        except CheckpointError as error:
            raise CheckpointError(f"{self.name} cannot be loaded: {error}") from error
        except Exception as error:  # A key may hold anything, and the tokenizers library raises bare exceptions.
            raise CheckpointError(f"{self.name} is damaged: its keys make no {file} ({error!r}).") from error


def open_gguf(paths: tuple[Path, ...]) -> GgufFolder:
    return _opened(paths, tuple(path.stat().st_mtime_ns for path in paths if path.exists()))


@cache
def _opened(paths: tuple[Path, ...], _versions: tuple[int, ...]) -> GgufFolder:
    return GgufFolder(paths)
