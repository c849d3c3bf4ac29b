"""Write a stream of tensors as Hugging Face's sharded safetensors, holding one shard at a time."""

import errno
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from elm.checkpoint.source import INDEX_FILE, WEIGHTS_FILE

SHARD_BYTES = 2 * 1024**3


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def write_safetensors(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    try:
        # transformers refuses a file that does not name a framework it knows.
        save_file({name: np.ascontiguousarray(value) for name, value in tensors.items()}, path, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(errno.EIO, str(error)) from error
    # safetensors leaves its file readable by the owner alone, whatever the umask.
    path.chmod(path.parent.stat().st_mode & 0o666)


def write_weights(folder: Path, tensors: Iterable[tuple[str, np.ndarray]], shard_bytes: int = SHARD_BYTES) -> None:
    shards: list[list[str]] = []
    pending: dict[str, np.ndarray] = {}
    pending_bytes = total_bytes = 0

    def flush() -> None:
        write_safetensors(folder / f"{len(shards)}.shard", pending)
        shards.append(list(pending))
        pending.clear()

    for name, value in tensors:
        if pending and pending_bytes + value.nbytes > shard_bytes:
            flush()
            pending_bytes = 0
        pending[name] = value
        pending_bytes += value.nbytes
        total_bytes += value.nbytes
    flush()

    count = len(shards)
    files = [WEIGHTS_FILE] if count == 1 else [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)]
    for number, file in enumerate(files):
        (folder / f"{number}.shard").rename(folder / file)
    if count > 1:
        weight_map = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        write_json(folder / INDEX_FILE, {"metadata": {"total_size": total_bytes}, "weight_map": weight_map})
