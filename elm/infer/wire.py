"""A call's arguments as bytes: JSON, and then the arrays' own memory."""

import json
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from elm.data.tiles import Tile
from elm.infer.step import StepImages
from elm.layers.inputs import Inputs

_LENGTH = struct.Struct("!Q")
_RECORDS: dict[str, Callable[..., Any]] = {kind.__name__: kind for kind in (Tile, StepImages, Inputs)}


class Wire:
    """One end of a stream, which must see every message in order.

    Page tables and masks are large and change little. So of an argument that is an int32 array, only the differences
    from the last one of its shape are sent.
    """

    def __init__(self) -> None:
        self._last: dict[tuple[int, ...], np.ndarray] = {}

    def encode(self, arguments: Sequence[Any]) -> bytes:
        buffers: list[bytes] = []
        header = json.dumps([self._describe_argument(argument, buffers) for argument in arguments]).encode()
        return b"".join([_LENGTH.pack(len(header)), header, *buffers])

    def decode(self, message: bytes | bytearray) -> list[Any]:
        end = _LENGTH.size + _LENGTH.unpack_from(message)[0]

        # json calls it for each object as that closes, which is the order in which the arrays were written.
        def restore(node: dict[str, Any]) -> Any:
            nonlocal end
            if "record" in node:
                return _RECORDS[node["record"]](*node["fields"])
            if "changes" in node:
                return self._patched(tuple(node["shape"]), *node["changes"])
            array = np.frombuffer(message, jnp.dtype(node["dtype"]), math.prod(node["shape"]), end)
            end += array.nbytes
            return array.reshape(node["shape"]).copy()

        return json.loads(message[_LENGTH.size : end], object_hook=restore)

    def _describe_argument(self, value: Any, buffers: list[bytes]) -> Any:
        if not (isinstance(value, np.ndarray) and value.dtype == np.int32):
            return _describe(value, buffers)
        if (last := self._last.get(value.shape)) is None:
            last = self._last[value.shape] = np.zeros(value.size, np.int32)
        flat = value.ravel()
        places = np.flatnonzero(flat != last).astype(np.int32)
        last[places] = flat[places]
        return {"shape": value.shape, "changes": _describe([places, flat[places]], buffers)}

    def _patched(self, shape: tuple[int, ...], places: np.ndarray, values: np.ndarray) -> np.ndarray:
        # A copy, as a device may still be reading the last one.
        flat = self._last[shape].copy() if shape in self._last else np.zeros(math.prod(shape), np.int32)
        flat[places] = values
        self._last[shape] = flat
        return flat.reshape(shape)


def _describe(value: Any, buffers: list[bytes]) -> Any:
    if value is None or isinstance(value, int | str):
        return value
    if type(value) in (list, tuple):
        return [_describe(item, buffers) for item in value]
    if (name := type(value).__name__) in _RECORDS:
        fields = [value.pixels, value.places, value.grid, value.order] if isinstance(value, Tile) else list(value)
        return {"record": name, "fields": _describe(fields, buffers)}
    array = np.asarray(value)
    if array.dtype == object:
        raise TypeError(f"A {name} cannot be sent to another host.")
    buffers.append(array.tobytes())
    return {"dtype": array.dtype.name, "shape": array.shape}
