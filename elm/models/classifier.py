"""A decoder or an encoder with a head over labels. With one label it is a reward model."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from elm.layers.dropout import Dropout
from elm.layers.ffn.mlp import ACTIVATIONS
from elm.layers.inputs import Inputs
from elm.layers.linear import Linear
from elm.layers.norm import normed, optional_norm
from elm.layers.weights import named_weights
from elm.models.causal_lm import LogitsOutput
from elm.models.description import Description
from elm.models.detection import HEAD_MODULES
from elm.models.parameters import Part
from elm.models.pooling import pool
from elm.models.transformer import Transformer, end_token
from elm.ops.runtime import Runtime


class HeadLayer(Linear):
    """It trains in full beside an adapter, so it is stored in fp32 whatever the other weights are."""

    quantizable = False

    def __init__(self, inputs: int, outputs: int, runtime: Runtime, *, std: float, bias: bool) -> None:
        super().__init__(inputs, outputs, (None, "embed"), _in_fp32(runtime), std=std, bias=bias)
        self.runtime = runtime


class Classifier(Transformer):
    """What heads share, whether they score a sequence or each token. A subclass adds the last layer."""

    def __init__(self, description: Description, runtime: Runtime, *, pooler: bool) -> None:
        super().__init__(description, runtime)
        hidden, head = description.spec.hidden_size, description.spec.head
        self.pooler: Any = nnx.data(self.head_layer(hidden, bias=head.pooler_bias) if pooler else None)
        self.pooler_norm = optional_norm(head.pooler_norm, hidden, _in_fp32(runtime))

    @property
    def labels(self) -> tuple[str, ...]:
        return self.description.labels

    def head_layer(self, outputs: int, *, bias: bool) -> HeadLayer:
        spec = self.description.spec
        return HeadLayer(spec.hidden_size, outputs, self.runtime, std=spec.init_std, bias=bias)

    def logits(self, input_ids: ArrayLike, attention_mask: ArrayLike | None, token_type_ids: ArrayLike | None) -> Array:
        return _scores(self, self.as_inputs(input_ids, attention_mask, token_type_ids))

    def scores(self, inputs: Inputs) -> Float[Array, "batch ... labels"]:
        """For rows that hold one sequence each."""
        return self.read_out(self.forward(inputs).hidden, inputs)

    def read_out(self, hidden: Float[Array, "batch seq embed"], inputs: Inputs) -> Float[Array, "batch ... labels"]:
        raise NotImplementedError

    def through_head(self, name: str, x: Float[Array, "batch ... embed"], inputs: Inputs) -> Array:
        """The pooler, if there is one, and then the last layer, which has this `name`."""
        dropout = Dropout(self.runtime, inputs)
        if self.pooler is not None:
            activation = ACTIVATIONS[str(self.description.spec.head.pooler_activation)]
            x = normed(activation(self.pooler.in_fp32(dropout("pooler", x))), self.pooler_norm)
        return getattr(self, name).in_fp32(dropout(name, x))

    def head_parts(self) -> list[Part]:
        return [part for part in self.parts() if part.name in HEAD_MODULES[self.task]]

    def head_weights(self) -> list[str]:
        return [name for name, _ in named_weights(self) if name.partition(".")[0] in HEAD_MODULES[self.task]]


class SequenceClassifier(Classifier):
    def __init__(self, description: Description, runtime: Runtime) -> None:
        pooled = description.spec.head.pooler_activation is not None
        super().__init__(description, runtime, pooler=pooled)
        self.classifier = self.head_layer(len(description.labels), bias=pooled)

    def __call__(
        self, input_ids: ArrayLike, attention_mask: ArrayLike | None = None, token_type_ids: ArrayLike | None = None
    ) -> LogitsOutput:
        return LogitsOutput(self.logits(input_ids, attention_mask, token_type_ids))

    def read_out(self, hidden: Float[Array, "batch seq embed"], inputs: Inputs) -> Float[Array, "batch labels"]:
        spec = self.description.spec
        pooled = pool("mean", hidden, inputs) if spec.head.pools_mean else end_token(hidden, inputs, last=spec.causal)
        return self.through_head("classifier", pooled, inputs)


def _in_fp32(runtime: Runtime) -> Runtime:
    return replace(runtime, param_dtype=np.dtype(np.float32))


@jax.jit
def _scores(model: Classifier, inputs: Inputs) -> Array:
    return model.scores(inputs)
