"""A decoder or an encoder whose hidden states are the result."""

from typing import NamedTuple

import jax
from jax import Array
from jax.typing import ArrayLike

from elm.layers.inputs import Inputs
from elm.models.transformer import Transformer


class HiddenOutput(NamedTuple):
    last_hidden_state: Array


class Embedder(Transformer):
    def __call__(
        self, input_ids: ArrayLike, attention_mask: ArrayLike | None = None, token_type_ids: ArrayLike | None = None
    ) -> HiddenOutput:
        return HiddenOutput(_hidden(self, self.as_inputs(input_ids, attention_mask, token_type_ids)))


@jax.jit
def _hidden(model: Embedder, inputs: Inputs) -> Array:
    return model.forward(inputs).hidden
