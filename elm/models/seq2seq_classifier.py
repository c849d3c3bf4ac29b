"""A classifier on an encoder-decoder. Both halves read the text, and the head reads the decoder at its end token."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from elm.layers.inputs import Context, Inputs, States
from elm.models.classifier import SequenceClassifier
from elm.models.description import Description
from elm.models.seq2seq import Encoder
from elm.models.transformer import Forward
from elm.ops.runtime import Runtime


class Seq2SeqClassifier(SequenceClassifier):
    """Its own `layers` are the decoder's."""

    def __init__(self, description: Description, runtime: Runtime) -> None:
        super().__init__(description, runtime)
        self.encoder = Encoder(description.spec, runtime)

    def forward(self, inputs: Inputs, states: States | None = None, *, remat: bool = False) -> Forward:
        embedded = self.encoder.embed(self.embedding, inputs)
        encoded = self.encoder(embedded, Context(inputs), None, remat).hidden
        shifted = jnp.where(inputs.positions == 0, self.encoder.spec.start_id, jnp.roll(inputs.ids, 1, axis=1))
        keys = None if inputs.dropout_keys is None else ~inputs.dropout_keys
        target = inputs._replace(ids=shifted, dropout_keys=keys)
        context = Context(target, encoded=encoded, encoded_segment_ids=inputs.segment_ids)
        return self.decode(self.embed(target), context, states, remat=remat)

    def read_out(self, hidden: Float[Array, "batch seq embed"], inputs: Inputs) -> Float[Array, "batch labels"]:
        """A row without an end token is read at its last token."""
        ends = (inputs.ids == self.encoder.spec.end_id) * inputs.segment_ids
        candidates = jnp.where(ends.any(1, keepdims=True), ends, inputs.segment_ids)
        return super().read_out(hidden, inputs._replace(segment_ids=candidates))
