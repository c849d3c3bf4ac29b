"""The log-likelihood of continuations. They are packed into rows of one length, so one program scores them all."""

from collections.abc import Sequence
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from rich.progress import track

from elm.console import console
from elm.data.batches import pack
from elm.layers.inputs import Inputs
from elm.models.causal_lm import CausalLM, VocabularyHead
from elm.models.log_probs import log_prob
from elm.ops.runtime import not_finite
from elm.ops.token_chunks import map_tokens
from elm.parallel.hosts import to_host

_ROW_STEP = 256
_BATCH_TOKENS = 2048


def log_likelihoods(
    model: CausalLM, pairs: Sequence[tuple[list[int], list[int]]], max_length: int
) -> list[tuple[float, bool]]:
    """For each context and continuation: its log-probability, and whether greedy decoding would write it.

    A context loses its start where the model would have to read more than `max_length` tokens.
    """
    sequences = [(context + continuation)[-max_length - 1 :] for context, continuation in pairs]
    lengths = np.array([max(len(sequence) - 1, 1) for sequence in sequences])
    width, layout = int(-(-lengths.max() // _ROW_STEP) * _ROW_STEP), model.runtime.layout
    members, bounds = pack(lengths, width)
    rows = [members[start:stop] for start, stop in pairwise(bounds)]
    size = max(1, _BATCH_TOKENS // width) * layout.ways("batch")

    results = [(0.0, True)] * len(pairs)
    starts = range(0, len(rows), size)
    for first in track(starts, "Scoring", console=console, transient=True, disable=not console.is_terminal):
        ids, positions, segments, targets = np.zeros((4, size, width), np.int32)
        scored, places = np.zeros((size, width), bool), {}
        for row, indices in enumerate(rows[first : first + size]):
            end = 0
            for segment, index in enumerate(indices, 1):
                sequence = sequences[index]
                start, end = end, end + len(sequence) - 1
                ids[row, start:end], targets[row, start:end] = sequence[:-1], sequence[1:]
                positions[row, start:end], segments[row, start:end] = np.arange(end - start), segment
                places[index] = (row, slice(max(start, end - len(pairs[index][1])), end))
                scored[places[index]] = True
        arrays = [layout.put(array, "batch") for array in (ids, positions, segments, targets, scored)]
        log_probs, greedy = map(to_host, _score(model, Inputs(*arrays[:3]), *arrays[3:]))
        if np.isnan(log_probs[scored]).any():
            raise not_finite("logits", model.runtime.dtype)
        for index, place in places.items():
            results[index] = (float(log_probs[place].sum(dtype=np.float64)), bool(greedy[place].all()))
    return results


@jax.jit
def _score(model: CausalLM, tokens: Inputs, targets: Array, scored: Array) -> list[Array]:
    hidden, head = model.forward(tokens).hidden, model.vocabulary_head()
    return [map_tokens(each, head, hidden, targets, scored, model.runtime.layout) for each in (log_prob, _is_greedy)]


def _is_greedy(head: VocabularyHead, hidden: Array, targets: Array) -> Array:
    return (head(hidden).argmax(-1) == targets).astype(jnp.float32)
