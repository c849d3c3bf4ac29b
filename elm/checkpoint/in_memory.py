"""Tensors that were made and never written, as a source to load from."""

import numpy as np

from elm.checkpoint.source import Index, TensorInfo


class InMemory:
    def __init__(self, name: str, arrays: dict[str, np.ndarray]) -> None:
        self.name, self._arrays = name, arrays
        self.tensors = {tensor: TensorInfo(array.shape, array.dtype) for tensor, array in arrays.items()}

    def read(self, tensor: str, index: Index = ()) -> np.ndarray:
        return self._arrays[tensor][index]
