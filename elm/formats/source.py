"""Named tensors that are read lazily, a slice at a time."""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple, Protocol

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from elm.errors import CheckpointError
from elm.hub import Repository

# For each float, the lowest bit pattern that is not a finite positive number.
_FIRST_NON_FINITE = {
    np.dtype(ml_dtypes.float8_e4m3fn): 0x7F,
    np.dtype(np.float16): 0x7C00,
    np.dtype(ml_dtypes.bfloat16): 0x7F80,
    np.dtype(np.float32): 0x7F80_0000,
    np.dtype(np.float64): 0x7FF0 << 48,
}


WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
Index = tuple[slice, ...]

DTYPES = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "I64": np.int64,
    "I32": np.int32,
    "I8": np.int8,
    "U8": np.uint8,
    "BOOL": np.bool_,
}


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype


class TensorSource(Protocol):
    name: str

    @property
    def tensors(self) -> Mapping[str, TensorInfo]: ...

    def read(self, tensor: str, index: Index = ()) -> np.ndarray: ...


class SafetensorsSource:
    def __init__(self, name: str, files: Iterable[Path]) -> None:
        self.name = name
        self.tensors: dict[str, TensorInfo] = {}
        self._files: dict[str, Path] = {}
        self._offsets = cache(_data_offsets)
        for file in files:
            try:
                self._add(file)
            except SafetensorError as error:
                raise CheckpointError(f"{file} is truncated or damaged ({error}). Fetch it again.") from error

    def _add(self, file: Path) -> None:
        with safe_open(file, "np") as content:
            for tensor in content.offset_keys():
                view = content.get_slice(tensor)
                if view.get_dtype() not in DTYPES:
                    raise CheckpointError(f"{file}: {tensor} is of type {view.get_dtype()}, which elm cannot read.")
                self.tensors[tensor] = TensorInfo(tuple(view.get_shape()), np.dtype(DTYPES[view.get_dtype()]))
                self._files[tensor] = file

    def read(self, tensor: str, index: Index = ()) -> np.ndarray:
        file, (shape, dtype) = self._files[tensor], self.tensors[tensor]
        # The library maps the file, and faulting those pages in takes four times as long as reading them.
        start, stop, step = index[0].indices(shape[0]) if index else (0, shape[0] if shape else 1, 1)
        rows, width = max(stop - start, 0), math.prod(shape[1:])
        values = np.fromfile(
            file, dtype, rows * width, offset=self._offsets(file)[tensor] + start * width * dtype.itemsize
        )
        values = values.reshape(rows, *shape[1:])[::step, *index[1:]] if shape else values.reshape(())
        return require_finite(values, tensor, self.name)


def _data_offsets(file: Path) -> dict[str, int]:
    with file.open("rb") as content:
        header = json.loads(content.read(int.from_bytes(content.read(8), "little")))
        header.pop("__metadata__", None)
        return {tensor: content.tell() + entry["data_offsets"][0] for tensor, entry in header.items()}


Places = dict[str, tuple[TensorSource, str]]
"""For each tensor, the source that holds it and its name there."""


class Combined:
    """Tensors of several sources, under new names."""

    def __init__(self, name: str, places: Places) -> None:
        self.name, self._places = name, places
        self.tensors = {tensor: source.tensors[stored] for tensor, (source, stored) in places.items()}

    def read(self, tensor: str, index: Index = ()) -> np.ndarray:
        source, stored = self._places[tensor]
        return source.read(stored, index)


class View(Combined):
    """Some of a source's tensors under other names. `stored` has each one's name in the source."""

    def __init__(self, source: TensorSource, stored: Mapping[str, str]) -> None:
        super().__init__(source.name, {name: (source, original) for name, original in stored.items()})


class InMemory:
    def __init__(self, name: str, arrays: dict[str, np.ndarray]) -> None:
        self.name, self._arrays = name, arrays
        self.tensors = {tensor: TensorInfo(array.shape, array.dtype) for tensor, array in arrays.items()}

    def read(self, tensor: str, index: Index = ()) -> np.ndarray:
        return self._arrays[tensor][index]


def open_safetensors(repository: Repository) -> TensorSource:
    if WEIGHTS_FILE in repository.files:
        files = [WEIGHTS_FILE]
    elif INDEX_FILE in repository.files:
        files = shard_files(repository, INDEX_FILE)
    elif any(file.endswith((".bin", ".pt", ".pth", ".ckpt")) for file in repository.files):
        raise only_pickled(repository)
    else:
        raise CheckpointError(f"{repository.name} has no {WEIGHTS_FILE}. For random weights, set model.from_scratch.")
    return SafetensorsSource(repository.name, [repository.path(file) for file in files])


def shard_files(repository: Repository, index_file: str) -> list[str]:
    index = repository.read_json(index_file)
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(weight_map, dict) or not weight_map:
        raise CheckpointError(f"{repository.name}/{index_file} has no weight_map. Fetch it again.")
    files = sorted(set(map(str, weight_map.values())))
    if missing := [file for file in files if file not in repository.files]:
        raise CheckpointError(f"{repository.name} lacks {missing[0]}, which {index_file} lists.")
    return files


def only_pickled(repository: Repository) -> CheckpointError:
    return CheckpointError(
        f"{repository.name} has only pickled weights, which can run code when opened. Convert them to safetensors."
    )


def check_tensors(shapes: Mapping[str, tuple[int, ...] | None], source: TensorSource) -> None:
    """Refuse a source that lacks one of these tensors or has another shape for it. None allows any shape."""
    errors = []
    for tensor, shape in shapes.items():
        if tensor not in source.tensors:
            errors.append(f"{tensor} is missing")
        elif shape is not None and (found := source.tensors[tensor].shape) != shape:
            errors.append(f"{tensor} has the shape {list(found)} and not {list(shape)}")
    if errors:
        more = f"; and {len(errors) - 5} more" if len(errors) > 5 else ""
        raise CheckpointError(f"The weights of {source.name} do not fit the model: {'; '.join(errors[:5])}{more}.")


def fingerprint(source: TensorSource) -> str:
    """Hash the start of every tensor, since reading all of a large checkpoint would take minutes."""
    digest = hashlib.sha256()
    for tensor, (shape, _) in sorted(source.tensors.items()):
        rows = (slice(0, min(shape[0], 1 + 2**16 // math.prod(shape[1:]))),) if shape else ()
        digest.update(f"{tensor}{shape}".encode() + source.read(tensor, rows).tobytes())
    return digest.hexdigest()


def require_finite(values: np.ndarray, tensor: str, owner: str) -> np.ndarray:
    """Return `values`. A lone number may be infinite, as the clipping bounds of some towers are."""
    if not (_is_finite(values) or (values.ndim == 0 and np.isinf(values))):
        raise CheckpointError(
            f"{owner} has values in {tensor} that are not finite (NaN or infinite). "
            "It is damaged, or its training diverged."
        )
    return values


def checked_cast(values: np.ndarray, dtype: np.dtype, tensor: str) -> np.ndarray:
    """Cast to `dtype`, and refuse an overflow. Only fp16 has too small a range for real weights."""
    if dtype != np.float16 or values.dtype == dtype:
        return values.astype(dtype, copy=False)
    with np.errstate(over="ignore"):
        narrowed = values.astype(dtype)
    if not _is_finite(narrowed) and _is_finite(values):
        raise CheckpointError(f"{tensor} has values above 65504, which overflow fp16. Use bf16 or fp32.")
    return narrowed


def _is_finite(values: np.ndarray) -> bool:
    """Compare the bits as integers, which needs no memory and is many times faster than `isfinite` on 16 bits."""
    if values.dtype == ml_dtypes.float8_e8m0fnu:  # It has no sign, and one NaN.
        return bool(values.view(np.uint8).max(initial=0) < 0xFF)
    if (limit := _FIRST_NON_FINITE.get(values.dtype)) is None:
        return True
    size = values.dtype.itemsize
    positive, negative = (int(values.view(f"{kind}{size}").max(initial=0)) for kind in "iu")
    return positive < limit and negative < limit + (1 << 8 * size - 1)
