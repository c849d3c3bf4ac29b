"""A GGUF file as a `Checkpoint`, with the JSON files that a Hugging Face folder of the same model would have."""

import json
import shutil
import tempfile
import weakref
from collections.abc import Callable
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from elm.errors import CheckpointError
from elm.formats.checkpoint import Checkpoint
from elm.formats.gguf.architectures import config_of
from elm.formats.gguf.container import Container, parts_of, read_container
from elm.formats.gguf.tokenizer import generation_config_of, tokenizer_config_of, tokenizer_of
from elm.hub import Repository

if TYPE_CHECKING:
    from elm.formats.source import TensorSource
    from elm.models.base import Model
    from elm.models.quantizer import QuantPlan


_CONTENTS: dict[str, Callable[[Container], str]] = {
    "config.json": lambda file: json.dumps(config_of(file)),
    "generation_config.json": lambda file: json.dumps(generation_config_of(file.keys)),
    "tokenizer.json": lambda file: tokenizer_of(file.keys).to_str(),
    "tokenizer_config.json": lambda file: json.dumps(tokenizer_config_of(file.keys)),
}


class GgufFile(Checkpoint):
    """A GGUF file on disk, or on the hub as OWNER/REPOSITORY/FILE.gguf. It records no origin."""

    is_gguf = True
    origin = None

    @cached_property
    def container(self) -> Container:
        if Path(self.name).exists():
            paths = tuple(map(Path, parts_of(self.name)))
        else:
            paths = tuple(map(self._repository.path, parts_of(self.name.split("/", 2)[-1])))
        stats = (path.stat() for path in paths if path.exists())
        return _parsed(paths, tuple((stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats))

    @cached_property
    def commit(self) -> str:
        return self._repository.commit

    @cached_property
    def files(self) -> frozenset[str]:
        has_tokens = "tokenizer.ggml.tokens" in self.container.keys
        return frozenset(file for file in _CONTENTS if has_tokens or not file.startswith("tokenizer"))

    def path(self, file: str) -> Path:
        """Write the file to a temporary folder when it is first asked for."""
        if file not in self.files:
            raise CheckpointError(f"{self.name} is a GGUF file, which has no {file}.")
        # Beside a config.json, transformers would choose a tokenizer's class by the family, with other ids.
        path = self._scratch / ("tokenizer" if file.startswith("tokenizer") else "") / file
        if path.exists():
            return path
        try:
            content = _CONTENTS[file](self.container)
        except CheckpointError as error:
            raise CheckpointError(f"{self.name} cannot be loaded: {error}") from error
        except Exception as error:  # A key may hold anything, and the tokenizers library raises bare exceptions.
            raise CheckpointError(f"{self.name} is damaged: its keys make no {file} ({error!r}).") from error
        path.parent.mkdir(exist_ok=True)
        path.write_text(content, encoding="utf-8")
        return path

    @cached_property
    def weights(self) -> "TensorSource":
        from elm.formats.gguf.source import StoredBytes

        return StoredBytes(self)

    def packed_layers(self, model: "Model", weights: "TensorSource | None") -> "QuantPlan":
        from elm.formats.gguf.source import gguf_plan

        return gguf_plan(model, self.container)

    def with_hugging_face_names(self, abstract: Callable[[], "Model"], weights: "TensorSource") -> "TensorSource":
        from elm.formats.gguf.source import GgufSource

        return GgufSource(abstract(), self)

    @cached_property
    def _repository(self) -> Repository:
        owner, name, file = (*self.name.split("/", 2), "", "")[:3]
        if not file or not owner.strip(".") or Path(owner).is_dir():
            raise CheckpointError(f"{self.name} does not exist. On the hub, name a file as OWNER/REPOSITORY/FILE.gguf.")
        return Repository(f"{owner}/{name}", self.revision)

    @cached_property
    def _scratch(self) -> Path:
        folder = Path(tempfile.mkdtemp(prefix="elm-gguf-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return folder


@lru_cache(maxsize=1)
def _parsed(paths: tuple[Path, ...], versions: tuple[tuple[int, int, int], ...]) -> Container:
    """A header holds the whole vocabulary and is slow to parse, so it is reused until the files' `versions` change."""
    return read_container(paths)
