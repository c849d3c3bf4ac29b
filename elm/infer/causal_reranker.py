"""The engine of a causal model that scores a pair by the logits of its next token, such as `yes` against `no`."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from elm.infer.predictor import Predictor
from elm.infer.reranking import relevance
from elm.layers.inputs import Inputs
from elm.models.transformer import end_token


class CausalReranker(Predictor):
    def __init__(self, score_tokens: tuple[int, ...], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._score_tokens = score_tokens

    def results(self, inputs: Sequence[Any]) -> list[dict[str, Any]]:
        return [{"score": score} for score in relevance(self.model.description, self.run(inputs)).tolist()]

    def _forward(self, batch: Inputs) -> np.ndarray:
        return self._call(_score, batch, self._score_tokens)


@jax.jit(static_argnums=2)
def _score(model: Any, inputs: Inputs, tokens: tuple[int, ...]) -> Array:
    last = end_token(model.forward(inputs).hidden, inputs, last=True)
    logits = model.vocabulary_head()(last[:, None])[:, 0, np.array(tokens)]
    return logits[:, :1] - logits[:, 1:].sum(-1, keepdims=True)
