"""Run an encoder-decoder's encoder once for each input, and store its output in the cross-attention KV cache."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef
from jaxtyping import Array, Int

from elm.infer.capacity import Capacity, Pools
from elm.infer.requests.sequence import Sequence
from elm.infer.step import pools_of
from elm.layers.encoders import AudioSpec
from elm.layers.inputs import Inputs
from elm.layers.stack import pool_layers
from elm.layers.state import CROSS
from elm.models.base import padded_batch, rounded_up
from elm.models.seq2seq import EncoderDecoder, SpeechToText
from elm.ops.attention.kv_cache import KVCache

# The most pairs of source tokens that are encoded at once, which bounds the score matrices.
MAX_SOURCE_PAIRS = 2**24


class SourceWriter:
    def __init__(self, structure: PyTreeDef, capacity: Capacity, shardings: Pools, audio: AudioSpec | None) -> None:
        """`structure` rebuilds the model from its weights, and `shardings` are those of the pools."""
        self._capacity, self._audio = capacity, audio
        self._encode = jax.jit(
            lambda weights, *inputs: encode(structure.unflatten(weights), *inputs),
            donate_argnums=1,
            out_shardings=shardings,
        )

    def warm_up(self, weights: list[Array], pools: Pools) -> Pools:
        if self._audio is None:
            return self.write(weights, pools, padded_batch([[0]]), [[]])
        return self.write(weights, pools, np.zeros((1, self._audio.mel_bins, self._audio.frames), np.float32), [[]])

    def batches(self, sequences: list[Sequence]) -> Iterator[tuple[Inputs | np.ndarray, list[list[int]]]]:
        """Return the sources that are not encoded yet, with each row's pages."""
        new = [sequence for sequence in sequences if sequence.needs_encoding]
        if self._audio is not None:
            # One audio window keeps a device busy, and a batch of one needs only one compiled shape.
            for sequence in new:
                yield sequence.source.features[None], [sequence.pages[CROSS]]
            return
        for group in _by_source_length(new):
            yield padded_batch([member.source for member in group]), [member.pages[CROSS] for member in group]

    def write(self, weights: list[Array], pools: Pools, batch: Inputs | np.ndarray, pages: list[list[int]]) -> Pools:
        """`batch` is rows of tokens, or spectrograms."""
        rows, length = batch.ids.shape if isinstance(batch, Inputs) else (len(batch), self._capacity.source_length)
        # Padding is written to a page past the pool's end, which drops it.
        table = np.full((rows, -(-length // self._capacity.page_size)), self._capacity.pages[CROSS], np.int32)
        for row, row_pages in zip(table, pages, strict=False):
            row[: len(row_pages)] = row_pages
        return self._encode(weights, pools, batch, table)


def encode(model: EncoderDecoder, pools: Pools, source: Inputs | Array, page_table: Int[Array, "rows pages"]) -> Pools:
    """Write the keys and values of each row of `source`, padding included, to that row's pages."""
    if not isinstance(source, Inputs):
        assert isinstance(model, SpeechToText)
        source = model.as_source(source)
    rows, length = source.ids.shape
    lengths, starts = jnp.full(rows, length), jnp.arange(rows + 1) * length
    cross = (state.key for state in pool_layers(model.description.spec.blocks) if state.kind == CROSS)
    caches = {key: KVCache._make((*pools[key], page_table, lengths, starts)) for key in cross}
    return pools | pools_of(model.store_source(source, caches))


def _by_source_length(sequences: list[Sequence]) -> Iterator[list[Sequence]]:
    rest = sorted(sequences, key=lambda sequence: -len(sequence.source))
    while rest:
        count = max(MAX_SOURCE_PAIRS // rounded_up(len(rest[0].source)) ** 2, 1)
        yield rest[:count]
        rest = rest[count:]
