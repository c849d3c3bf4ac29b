"""A decoder or an encoder whose hidden states are the result."""

from typing import NamedTuple

import jax
from jax import Array
from jax.typing import ArrayLike

from elm.models.base import Tokens
from elm.models.transformer import Transformer


class HiddenOutput(NamedTuple):
    last_hidden_state: Array


class Embedder(Transformer):
    def __call__(
        self, input_ids: ArrayLike, attention_mask: ArrayLike | None = None, token_type_ids: ArrayLike | None = None
    ) -> HiddenOutput:
        tokens = self.as_tokens(input_ids, attention_mask)
        return HiddenOutput(_hidden(self, tokens, self.as_token_types(token_type_ids, tokens)))


@jax.jit
def _hidden(model: Embedder, tokens: Tokens, token_types: Array | None) -> Array:
    return model.forward(tokens, token_types=token_types).hidden
