"""Carry out a plan on a few threads, holding only the tensors that are being worked on."""

import math
import os
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from elm.errors import CheckpointError
from elm.formats.source import checked_cast, require_finite
from elm.merging.methods.base import Operands
from elm.merging.plan import TensorMerge
from elm.merging.spans import Spans

if TYPE_CHECKING:
    from elm.merging.vocabulary import Vocabulary

# Beyond this the disk is the limit, and each thread holds tensors.
_MOST_THREADS = 4


@dataclass(frozen=True)
class Merger:
    spans: Spans
    vocabulary: "Vocabulary | None"

    def input_dtype(self, step: TensorMerge) -> np.dtype:
        stored = {one.checkpoint.info(one.name).dtype for one in step.inputs}
        common = stored.pop() if len(stored) == 1 else np.dtype(f"f{max(4, *(one.itemsize for one in stored))}")
        return np.dtype(self.spans.recipe.dtype or common)

    def output_dtype(self, step: TensorMerge) -> np.dtype:
        dtype = self.input_dtype(step)
        widened = self.spans.method.widens and dtype.itemsize < 4
        return np.dtype(self.spans.recipe.out_dtype or (np.float32 if widened else dtype))

    def tensors(self, steps: Sequence[TensorMerge]) -> Iterator[tuple[str, np.ndarray]]:
        """In the plan's order. The threads run ahead of the reader by about the size of the largest tensor."""
        room = 2 * max(map(size_of, steps))
        pending: deque[tuple[TensorMerge, Future[np.ndarray]]] = deque()
        pool = ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1))
        try:
            for step in steps:
                while size_of(step) > room:
                    room += size_of(pending[0][0])
                    yield pending[0][0].name, pending.popleft()[1].result()
                pending.append((step, pool.submit(self.merge, step)))
                room -= size_of(step)
            while pending:
                yield pending[0][0].name, pending.popleft()[1].result()
        finally:
            pool.shutdown(cancel_futures=True)

    def merge(self, step: TensorMerge) -> np.ndarray:
        dtype, recipe = self.input_dtype(step), self.spans.recipe
        arrays = [checked_cast(np.atleast_1d(one.checkpoint.read(one.name)), dtype, one.name) for one in step.inputs]
        if self.vocabulary and step.has_token_rows:
            base = step.base.checkpoint if step.base else self.spans.donor if recipe.base_model else None
            arrays = self.vocabulary.aligned(step.name, [one.checkpoint for one in step.inputs], arrays, base)
        result = arrays[0]
        # Some towers store clipping bounds, which may be infinite. Arithmetic would make NaN of those.
        is_bound = result.size == 1 and any(np.isinf(array).all() for array in arrays)
        if step.models and not is_bound:
            # Each tensor draws from its own stream, so that the order in which threads finish does not matter.
            seed = (recipe.seed, zlib.crc32(step.name.encode()))
            operands = Operands(arrays.pop(0) if step.base else None, arrays, step.each, step.shared, seed)
            try:
                result = self.spans.method.merge(operands)
            except CheckpointError as error:
                raise CheckpointError(f"{step.name} cannot be merged: {error}") from error
        if not self.spans.method.widens:
            result = checked_cast(result, dtype, step.name)
        result = checked_cast(result, self.output_dtype(step), step.name)
        return require_finite(
            result.reshape(result.shape if step.inputs[0].shape else ()), step.name, "The merged model"
        )


def size_of(step: TensorMerge) -> int:
    return math.prod(step.inputs[0].shape)
