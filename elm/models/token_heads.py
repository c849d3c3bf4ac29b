"""Encoders that score each token: with a tag, or as the start and the end of an answer."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from elm.layers.inputs import Inputs
from elm.models.causal_lm import LogitsOutput
from elm.models.classifier import Classifier
from elm.models.description import Description
from elm.ops.runtime import Runtime


class SpanOutput(NamedTuple):
    start_logits: Array
    end_logits: Array


class TokenClassifier(Classifier):
    def __init__(self, description: Description, runtime: Runtime) -> None:
        super().__init__(description, runtime, pooler=description.spec.head.pooler_norm is not None)
        self.token_classifier = self.head_layer(len(description.labels), bias=True)

    def __call__(
        self, input_ids: ArrayLike, attention_mask: ArrayLike | None = None, token_type_ids: ArrayLike | None = None
    ) -> LogitsOutput:
        return LogitsOutput(self.logits(input_ids, attention_mask, token_type_ids))

    def read_out(self, hidden: Float[Array, "batch seq embed"], inputs: Inputs) -> Float[Array, "batch seq labels"]:
        return self.through_head("token_classifier", hidden, inputs)


class QuestionAnswerer(Classifier):
    def __init__(self, description: Description, runtime: Runtime) -> None:
        super().__init__(description, runtime, pooler=description.spec.head.pooler_norm is not None)
        self.span_classifier = self.head_layer(2, bias=True)

    def __call__(
        self, input_ids: ArrayLike, attention_mask: ArrayLike | None = None, token_type_ids: ArrayLike | None = None
    ) -> SpanOutput:
        return SpanOutput(*jnp.unstack(self.logits(input_ids, attention_mask, token_type_ids), axis=-1))

    def read_out(self, hidden: Float[Array, "batch seq embed"], inputs: Inputs) -> Float[Array, "batch seq 2"]:
        return self.through_head("span_classifier", hidden, inputs)
