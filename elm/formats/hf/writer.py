"""Write a stream of tensors as Hugging Face's sharded safetensors. Each goes to disk as it arrives."""

import json
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import numpy as np

from elm.formats.source import DTYPES, INDEX_FILE, WEIGHTS_FILE

CARD = "README.md"
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
EMBEDDER_FILES = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")
SHARD_BYTES = 2 * 1024**3
# The header comes first but is known last, so this much is reserved. The format allows padding it with spaces.
_HEADER_ROOM = 128 * 1024
_SMALL_BYTES = 16 * 1024**2
_CODES = {np.dtype(dtype): code for code, dtype in DTYPES.items()}


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def write_safetensors(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    with path.open("w+b") as file:
        shard = _Shard(file)
        for name, value in tensors.items():
            shard.add(name, value)
        shard.finish()


def write_weights(folder: Path, tensors: Iterable[tuple[str, np.ndarray]], shard_bytes: int = SHARD_BYTES) -> None:
    with ExitStack() as stack:
        shards = [_Shard(stack.enter_context((folder / "0.shard").open("w+b")))]
        for name, value in tensors:
            if not shards[-1].has_room(name, value, shard_bytes):
                shards[-1].finish()
                shards.append(_Shard(stack.enter_context((folder / f"{len(shards)}.shard").open("w+b"))))
            shards[-1].add(name, value)
        shards[-1].finish()

    count = len(shards)
    files = [WEIGHTS_FILE] if count == 1 else [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)]
    for number, file in enumerate(files):
        (folder / f"{number}.shard").rename(folder / file)
    if count > 1:
        weight_map = {name: file for file, shard in zip(files, shards, strict=True) for name in shard.names}
        total = sum(shard.size for shard in shards)
        write_json(folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": weight_map})


class _Shard:
    def __init__(self, file: BinaryIO) -> None:
        self.names: list[str] = []
        self.size = 0
        self._file = file
        # transformers refuses a file that does not name a framework it knows.
        self._header = bytearray(b'{"__metadata__":{"format":"pt"}')
        file.seek(8 + _HEADER_ROOM)

    def has_room(self, name: str, value: np.ndarray, limit: int) -> bool:
        header_fits = len(self._header) + len(self._entry(name, value)) < _HEADER_ROOM
        return not self.names or (header_fits and self.size + value.nbytes <= limit)

    def add(self, name: str, value: np.ndarray) -> None:
        self._header += self._entry(name, value)
        self._file.write(np.ravel(value).view(np.uint8).data)
        self.names.append(name)
        self.size += value.nbytes

    def finish(self) -> None:
        header, room, moved = self._header + b"}", _HEADER_ROOM, b""
        if self.size <= _SMALL_BYTES or len(header) > room:
            self._file.seek(8 + room)
            room, moved = -(-len(header) // 8) * 8, self._file.read()
        self._file.seek(0)
        self._file.writelines([room.to_bytes(8, "little"), header.ljust(room), moved])
        self._file.truncate(8 + room + self.size)
        self._file.close()

    def _entry(self, name: str, value: np.ndarray) -> bytes:
        offsets = [self.size, self.size + value.nbytes]
        entry = {name: {"dtype": _CODES[value.dtype], "shape": value.shape, "data_offsets": offsets}}
        return b"," + json.dumps(entry, separators=(",", ":"))[1:-1].encode()
