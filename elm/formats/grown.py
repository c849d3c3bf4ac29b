"""A checkpoint's embeddings and lm_head, resized for new tokens."""

from functools import cache

import numpy as np

from elm.errors import CheckpointError
from elm.formats.names import renamed_for
from elm.formats.source import Index, TensorSource
from elm.models.base import VOCABULARY_MODULES, Model

_PIECE_ROWS = 1024


class Grown:
    """A tensor source whose new rows are the mean of the others. A new token then has the mean logit."""

    def __init__(self, model: Model, base: TensorSource) -> None:
        self.name, self._base = base.name, renamed_for(model, base)
        self.tensors = dict(self._base.tensors)
        self._new = np.array(model.description.tokens.rows)
        self._axes: dict[str, int] = {}
        """The vocabulary axis of each tensor that has one."""
        self._mean = cache(self._mean_row)
        for parameter in model.parameters():
            if parameter.name.rpartition(".")[0] not in (*VOCABULARY_MODULES, "logits_bias"):
                continue
            name = parameter.tensors[0]
            info = self.tensors.get(name)
            if info is None and parameter.name == "head.weight" and model.description.head_copies_table:
                continue
            if info is None or info.dtype.itemsize == 1:
                raise CheckpointError(
                    f"{self.name} has no plain {name} to add tokens to. If it is packed, start from the "
                    "full-precision checkpoint, with a `quantization` section."
                )
            axis = self._axes[name] = len(info.shape) - 1 if parameter.attribute == "bias" else 0
            # If other rows are missing too, the loader refuses the tensor for its shape.
            if np.isin(range(info.shape[axis], model.description.spec.vocab_size), self._new).all():
                shape = *info.shape[:axis], model.description.spec.vocab_size, *info.shape[axis + 1 :]
                self.tensors[name] = info._replace(shape=max(shape, info.shape))

    def read(self, tensor: str, index: Index = ()) -> np.ndarray:
        if tensor not in self._axes:
            return self._base.read(tensor, index)
        (shape, dtype), axis = self.tensors[tensor], self._axes[tensor]
        index = (*index, *[slice(None)] * len(shape))[: len(shape)]
        ids = np.arange(shape[axis])[index[axis]]
        held = ids[ids < self._base.tensors[tensor].shape[axis]]
        mean = self._mean(tensor)[(*index[:axis], slice(None), *index[axis + 1 :])].astype(dtype)
        values = np.repeat(mean, len(ids), axis)
        if len(held):
            rows = slice(int(held[0]), int(held[-1]) + 1)
            stored = self._base.read(tensor, (*index[:axis], rows, *index[axis + 1 :]))
            old: tuple[slice | np.ndarray, ...] = (*[slice(None)] * axis, np.flatnonzero(~np.isin(held, self._new)))
            values[old] = stored[old]
        return values

    def _mean_row(self, tensor: str) -> np.ndarray:
        """Return the mean of the rows before the first new one, since those after it are padding."""
        axis = self._axes[tensor]
        if axis:  # BART's row of fixed biases, which transformers grows with zeros.
            return np.zeros((1, 1))
        count = min(int(self._new.min()), self._base.tensors[tensor].shape[0])
        pieces = (slice(start, min(start + _PIECE_ROWS, count)) for start in range(0, count, _PIECE_ROWS))
        rows = (self._base.read(tensor, (piece,)).astype(np.float64) for piece in pieces)
        return np.sum([block.sum(0, keepdims=True) for block in rows], axis=0) / count
