"""How far a quantized model's predictions lie from its original's."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from elm.data import Batches
from elm.evaluate import Metrics
from elm.evaluate.perplexity import placed_windows
from elm.layers.inputs import Inputs
from elm.models.causal_lm import CausalLM, VocabularyHead
from elm.ops.token_chunks import map_tokens
from elm.parallel.hosts import to_host

Heads = tuple[VocabularyHead, VocabularyHead]


def against(original: CausalLM, windows: Batches) -> Callable[[CausalLM], Metrics]:
    """Only the original's head and last hidden states are kept, so the two models are never in memory together."""
    head = original.vocabulary_head()
    states = [
        to_host(_predicting_states(original, tokens)) for tokens, _ in placed_windows(original, windows, "original")
    ]

    def compare(model: CausalLM) -> Iterator[list[np.ndarray]]:
        for (tokens, scored), hidden in zip(placed_windows(model, windows, "kl"), states, strict=True):
            figures = _compare(model, tokens, scored, head, model.runtime.layout.put(hidden, "batch"))
            yield [to_host(each)[to_host(scored)] for each in figures]

    def score(model: CausalLM) -> Metrics:
        kl, same = (np.concatenate(each, dtype=np.float64) for each in zip(*compare(model), strict=True))
        figures = {"kl": kl.mean(), "kl_p99": np.quantile(kl, 0.99), "same_top_token": same.mean()}
        return {name: float(value) for name, value in figures.items()} | {"tokens": len(kl)}

    return score


@jax.jit
def _predicting_states(model: CausalLM, tokens: Inputs) -> Array:
    """At each token, the hidden state that predicts it."""
    return jnp.roll(model.forward(tokens).hidden, 1, axis=1)


@jax.jit
def _compare(model: CausalLM, tokens: Inputs, scored: Array, head: VocabularyHead, original: Array) -> list[Array]:
    heads, hidden = (model.vocabulary_head(), head), _predicting_states(model, tokens)
    return [map_tokens(each, heads, hidden, original, scored, model.runtime.layout) for each in (_kl, _same_top_token)]


def _kl(heads: Heads, hidden: Array, original: Any) -> Array:
    found, wanted = jax.nn.log_softmax(heads[0](hidden)), jax.nn.log_softmax(heads[1](original))
    return (jnp.exp(wanted) * (wanted - found)).sum(-1)


def _same_top_token(heads: Heads, hidden: Array, original: Any) -> Array:
    return (heads[0](hidden).argmax(-1) == heads[1](original).argmax(-1)).astype(jnp.float32)
