"""Parsing a GGUF file's keys and tensor offsets. The `gguf` library's reader takes many seconds on a vocabulary."""

import math
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from elm.errors import CheckpointError

# The header of a vocabulary of 262,144 tokens takes 16 MB.
MAX_HEADER_BYTES = 2**27
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_FLOAT32, _TEXT, _ARRAY = 6, 8, 9
_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")


class Tensor(NamedTuple):
    path: Path
    offset: int
    type: GGMLQuantizationType
    shape: tuple[int, ...]

    @property
    def row_bytes(self) -> int:
        values, size = GGML_QUANT_SIZES[self.type]
        return self.shape[-1] // values * size

    def rows(self) -> np.ndarray:
        """Map the bytes of each row. A mapping that stayed open would count toward the process's memory."""
        return np.memmap(self.path, np.uint8, "r", self.offset, (math.prod(self.shape[:-1]), self.row_bytes))


@dataclass(frozen=True)
class Container:
    keys: dict[str, Any]
    tensors: dict[str, Tensor]


def parts_of(name: str) -> list[str]:
    """A large model is split into files that are numbered in their names."""
    if (match := _PART.search(name)) is None:
        return [name]
    return [_PART.sub(f"-{part + 1:05}-of-{match[2]}", name) for part in range(int(match[2]))] or [name]


def read_container(paths: tuple[Path, ...]) -> Container:
    parts = []
    for path in paths:
        try:
            with path.open("rb") as file:
                parts.append(_read(_Header(file), path))
        except OSError as error:
            raise CheckpointError(f"{path} cannot be read: {error.strerror}.") from error
        except ValueError as error:
            raise CheckpointError(f"{path} cannot be read as GGUF: {error}.") from error
    if (count := parts[0].keys.get("split.count") or 1) != len(parts):
        raise CheckpointError(f"{paths[0]} is one of {count} parts. Their names must end as in -00001-of-00002.gguf.")
    return Container(parts[0].keys, {name: tensor for part in parts for name, tensor in part.tensors.items()})


class _Header:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self.position = file, 0

    def take(self, size: int) -> bytes:
        self.position += size
        if self.position > MAX_HEADER_BYTES:
            raise ValueError(f"its header is damaged, or longer than {MAX_HEADER_BYTES >> 20} MB")
        if len(content := self._file.read(size)) < size:
            raise ValueError("it is cut short. Fetch it again")
        return content

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def text(self) -> str:
        return self.take(self.number(8)).decode(errors="replace")

    def value(self) -> Any:
        if (kind := self.number(4)) == _ARRAY:
            return self._values(self.number(4), self.number(8))
        [value] = self._values(kind, 1)
        # As its author wrote it: 1e-05, and not 9.9999997e-06.
        return float(str(np.float32(value))) if kind == _FLOAT32 else value

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _TEXT:
            return [self.text() for _ in range(count)]
        if kind not in _NUMBERS:
            raise ValueError(f"its header has a value of the unknown type {kind}")
        content = self.take(count * struct.calcsize(f"<{_NUMBERS[kind]}"))
        return list(struct.unpack(f"<{count}{_NUMBERS[kind]}", content))


def _read(header: _Header, path: Path) -> Container:
    if (start := header.take(4)) != b"GGUF":
        raise ValueError("it is a Git LFS pointer. Run `git lfs pull`" if start == b"vers" else "it is of another kind")
    if header.number(4) not in (2, 3):
        raise ValueError("elm reads the versions 2 and 3, in little-endian order")
    tensor_count, key_count = header.number(8), header.number(8)
    keys = {header.text(): header.value() for _ in range(key_count)}
    tensors = {}
    for _ in range(tensor_count):
        name, shape = header.text(), tuple(header.number(8) for _ in range(header.number(4)))[::-1]
        if (kind := header.number(4)) not in GGML_QUANT_SIZES:
            raise ValueError(f"{name} is of the type {kind}, which elm does not know")
        tensors[name] = Tensor(path, header.number(8), GGMLQuantizationType(kind), shape)
    if type(alignment := keys.get("general.alignment", 32)) is not int or alignment < 1:
        raise ValueError(f"its general.alignment is {alignment!r}")
    data, size = header.position + -header.position % alignment, path.stat().st_size
    for name, tensor in tensors.items():
        if not tensor.shape or 0 in tensor.shape or tensor.shape[-1] % GGML_QUANT_SIZES[tensor.type][0]:
            raise ValueError(f"{name} has the shape {list(tensor.shape)}, which no {tensor.type.name} tensor has")
        if data + tensor.offset + math.prod(tensor.shape[:-1]) * tensor.row_bytes > size:
            raise ValueError("it is cut short. Fetch it again")
    return Container(keys, {name: info._replace(offset=data + info.offset) for name, info in tensors.items()})
