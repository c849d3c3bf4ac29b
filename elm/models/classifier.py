"""A decoder or an encoder with a head over labels. With one label it is a reward model."""

from dataclasses import replace

import jax
import numpy as np
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from elm.layers.inputs import Inputs
from elm.layers.linear import Linear
from elm.layers.mlp import ACTIVATIONS
from elm.layers.weights import named_weights
from elm.models.causal_lm import LogitsOutput
from elm.models.description import Description
from elm.models.parameters import Part
from elm.models.transformer import Transformer, end_token
from elm.ops.runtime import Runtime


class HeadLayer(Linear):
    """It trains in full beside an adapter, so it is stored in fp32 whatever the other weights are."""

    quantizable = False

    def __init__(self, inputs: int, outputs: int, runtime: Runtime, *, std: float, bias: bool) -> None:
        in_fp32 = replace(runtime, param_dtype=np.dtype(np.float32))
        super().__init__(inputs, outputs, (None, "embed"), in_fp32, std=std, bias=bias)
        self.runtime = runtime


class SequenceClassifier(Transformer):
    def __init__(self, description: Description, runtime: Runtime) -> None:
        super().__init__(description, runtime)
        hidden, std = description.spec.hidden_size, description.spec.init_std
        pooled = description.spec.head.pooler_activation is not None
        self.pooler = nnx.data(HeadLayer(hidden, hidden, runtime, std=std, bias=True) if pooled else None)
        self.classifier = HeadLayer(hidden, len(description.labels), runtime, std=std, bias=pooled)

    def __call__(
        self, input_ids: ArrayLike, attention_mask: ArrayLike | None = None, token_type_ids: ArrayLike | None = None
    ) -> LogitsOutput:
        return LogitsOutput(_scores(self, self.as_inputs(input_ids, attention_mask, token_type_ids)))

    @property
    def labels(self) -> tuple[str, ...]:
        return self.description.labels

    def scores(self, inputs: Inputs) -> Float[Array, "batch labels"]:
        """For rows that hold one sequence each."""
        return self.read_out(self.forward(inputs).hidden, inputs)

    def read_out(self, hidden: Float[Array, "batch seq embed"], inputs: Inputs) -> Float[Array, "batch labels"]:
        spec = self.description.spec
        pooled = end_token(hidden, inputs, last=spec.causal)
        if self.pooler is not None:
            pooled = ACTIVATIONS[str(spec.head.pooler_activation)](self.pooler.in_fp32(pooled))
        return self.classifier.in_fp32(pooled)

    def head_parts(self) -> list[Part]:
        return [part for part in self.parts() if isinstance(part.module, HeadLayer)]

    def head_weights(self) -> list[str]:
        return [name for name, _ in named_weights(self) if name.startswith(("pooler.", "classifier."))]


@jax.jit
def _scores(model: SequenceClassifier, inputs: Inputs) -> Array:
    return model.scores(inputs)
