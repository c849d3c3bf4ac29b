"""A decoder or an encoder whose hidden states are the result."""

from typing import NamedTuple

import jax
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from elm.layers.ffn.mlp import ACTIVATIONS
from elm.layers.inputs import Inputs
from elm.models.classifier import HeadLayer
from elm.models.description import Description
from elm.models.transformer import Transformer
from elm.ops.runtime import Runtime


class HiddenOutput(NamedTuple):
    last_hidden_state: Array


class Embedder(Transformer):
    def __init__(self, description: Description, runtime: Runtime) -> None:
        super().__init__(description, runtime)
        std = description.spec.init_std
        self.dense = nnx.List(
            [
                HeadLayer(each.in_features, each.out_features, runtime, std=std, bias=each.bias)
                for each in description.dense
            ]
        )

    def __call__(
        self, input_ids: ArrayLike, attention_mask: ArrayLike | None = None, token_type_ids: ArrayLike | None = None
    ) -> HiddenOutput:
        return HiddenOutput(_hidden(self, self.as_inputs(input_ids, attention_mask, token_type_ids)))

    def through_dense(self, pooled: Array) -> Array:
        for spec, layer in zip(self.description.dense, self.dense, strict=True):
            pooled = layer.in_fp32(pooled)
            if spec.activation is not None:
                pooled = ACTIVATIONS[spec.activation](pooled)
        return pooled


@jax.jit
def _hidden(model: Embedder, inputs: Inputs) -> Array:
    return model.forward(inputs).hidden
