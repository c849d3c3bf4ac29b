"""Scores of a language model on windows of text: its perplexity, and its divergence from its unquantized original."""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from rich.progress import track

from elm.console import console
from elm.data import Batches
from elm.evaluate import Metrics
from elm.layers.inputs import Inputs
from elm.models.causal_lm import CausalLM, VocabularyHead
from elm.models.log_probs import token_log_probs
from elm.models.vision_language import with_image_arrays
from elm.ops.token_chunks import map_tokens
from elm.parallel.hosts import to_host


def perplexity(model: CausalLM, windows: Batches) -> Metrics:
    total, count = 0.0, 0
    for tokens, scored in placed_windows(model, windows, "perplexity"):
        total += to_host(_log_probs(model, tokens, scored)).sum(dtype=np.float64)
        count += int(to_host(scored).sum())
    return {"perplexity": float(np.exp(-total / count)), "tokens": count}


def placed_windows(model: CausalLM, windows: Batches, label: str) -> Iterator[tuple[Inputs, Array]]:
    """Each batch on the model's devices, with the tokens that are scored."""
    for batch in track(
        windows, label, windows.steps_per_epoch, console=console, transient=True, disable=not console.is_terminal
    ):
        arrays = {name: model.runtime.layout.put(x, "batch") for name, x in with_image_arrays(model, batch).items()}
        ids, scored = arrays.pop("input_ids"), arrays.pop("trained")
        yield Inputs(ids, **arrays), scored


@jax.jit
def _log_probs(model: CausalLM, tokens: Inputs, scored: Bool[Array, "batch seq"]) -> Float[Array, "batch seq"]:
    return token_log_probs(model, model.forward(tokens).hidden, tokens.ids, scored)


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


def _kl(heads: Heads, hidden: Array, original: Array) -> Array:
    found, wanted = jax.nn.log_softmax(heads[0](hidden)), jax.nn.log_softmax(heads[1](original))
    return (jnp.exp(wanted) * (wanted - found)).sum(-1)


def _same_top_token(heads: Heads, hidden: Array, original: Array) -> Array:
    return (heads[0](hidden).argmax(-1) == heads[1](original).argmax(-1)).astype(jnp.float32)
