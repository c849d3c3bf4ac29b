"""A language model's perplexity, its KL divergence from its original, and the likelihood of continuations."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from rich.progress import track

from elm.console import console
from elm.data import Batches, Chat
from elm.data.batches import pack
from elm.evaluate import Sample, Scores
from elm.layers.inputs import Inputs
from elm.models.image_models import with_image_arrays
from elm.models.transformer import CausalLM, VocabularyHead, log_prob, token_log_probs
from elm.ops.runtime import not_finite
from elm.ops.token_chunks import map_tokens
from elm.parallel.hosts import to_host

Heads = tuple[VocabularyHead, VocabularyHead]
_ROW_STEP = 256
_BATCH_TOKENS = 2048


def perplexity(model: CausalLM, windows: Batches, chat: Chat) -> Scores:
    batches = ([_log_probs(model, *batch)] for batch in placed_windows(model, windows, "perplexity"))
    samples, total, count = [], 0.0, 0
    for sample, (log_probs,) in _by_example(model, windows, chat, batches):
        loss = float(-log_probs.mean())
        samples.append(sample | {"scores": {"perplexity": float(np.exp(loss)), "loss": loss, "tokens": len(log_probs)}})
        total, count = total + log_probs.sum(), count + len(log_probs)
    return Scores({"perplexity": float(np.exp(-total / count)), "tokens": count}, samples)


def _by_example(
    model: CausalLM, windows: Batches, chat: Chat, batches: Iterable[Sequence[Array]]
) -> list[tuple[Sample, np.ndarray]]:
    """Undo the packing. Return each example's text, with the values of the batches' arrays at its scored tokens."""
    examples = []
    for batch, arrays in zip(windows, batches, strict=True):
        stacked = np.stack([to_host(array) for array in arrays], 1, dtype=np.float64)
        rows = zip(batch["input_ids"], batch["segment_ids"], batch["trained"], stacked, strict=True)
        for ids, segments, scored, values in rows:
            for inside in (segments == segment for segment in range(1, segments.max() + 1)):
                examples.append((as_sample(chat, ids[inside], scored[inside]), values[:, inside & scored]))
    if any(np.isnan(values).any() for _, values in examples):
        raise not_finite("logits", model.runtime.dtype)
    return [examples[index] for index in np.lexsort(windows.origins().T[::-1]) if examples[index][1].size]


def as_sample(chat: Chat, ids: np.ndarray, scored: np.ndarray) -> Sample:
    """Split a sequence's text before its first scored token. Plain text, whose second token that is, has no prompt."""
    start = int(scored.argmax()) if scored.any() else len(ids)
    prompt, reference = np.split(ids, [start if start > 1 else 0])
    return {"prompt": chat.tokenizer.decode(prompt.tolist()), "reference": chat.tokenizer.decode(reference.tolist())}


def placed_windows(model: CausalLM, windows: Batches, label: str) -> Iterator[tuple[Inputs, Array]]:
    """Yield each batch on the model's devices, with a mask of the tokens that are scored."""
    for batch in track(
        windows, label, windows.steps_per_epoch, console=console, transient=True, disable=not console.is_terminal
    ):
        arrays = {name: model.runtime.layout.put(x, "batch") for name, x in with_image_arrays(model, batch).items()}
        ids, scored = arrays.pop("input_ids"), arrays.pop("trained")
        yield Inputs(ids, **arrays), scored


@jax.jit
def _log_probs(model: CausalLM, tokens: Inputs, scored: Bool[Array, "batch seq"]) -> Float[Array, "batch seq"]:
    return token_log_probs(model, model.forward(tokens).hidden, tokens.ids, scored)


def against(original: CausalLM, windows: Batches, chat: Chat) -> Callable[[CausalLM], Scores]:
    """Return a scorer that keeps only the original's `lm_head` and hidden states, so the models never share memory."""
    head = original.vocabulary_head()
    states = [
        to_host(_predicting_states(original, tokens)) for tokens, _ in placed_windows(original, windows, "original")
    ]

    def compare(model: CausalLM) -> Iterator[list[Array]]:
        for (tokens, scored), hidden in zip(placed_windows(model, windows, "kl"), states, strict=True):
            yield _compare(model, tokens, scored, head, model.runtime.layout.put(hidden, "batch"))

    def score(model: CausalLM) -> Scores:
        examples = _by_example(model, windows, chat, compare(model))
        samples = [
            sample | {"scores": {"kl": kl.mean(), "same_top_token": same.mean(), "tokens": len(kl)}}
            for sample, (kl, same) in examples
        ]
        kl, same = np.concatenate([values for _, values in examples], axis=1)
        metrics = {"kl": kl.mean(), "kl_p99": np.quantile(kl, 0.99), "same_top_token": same.mean()}
        return Scores({name: float(value) for name, value in metrics.items()} | {"tokens": len(kl)}, samples)

    return score


@jax.jit
def _predicting_states(model: CausalLM, tokens: Inputs) -> Array:
    """Return, at each token, the hidden state that predicts it."""
    return jnp.roll(model.forward(tokens).hidden, 1, axis=1)


@jax.jit
def _compare(model: CausalLM, tokens: Inputs, scored: Array, head: VocabularyHead, original: Array) -> list[Array]:
    heads, hidden = (model.vocabulary_head(), head), _predicting_states(model, tokens)
    return [
        map_tokens(score, heads, hidden, original, scored, model.runtime.layout) for score in (_kl, _same_top_token)
    ]


def _kl(heads: Heads, hidden: Array, original: Array) -> Array:
    found, wanted = jax.nn.log_softmax(heads[0](hidden)), jax.nn.log_softmax(heads[1](original))
    return (jnp.exp(wanted) * (wanted - found)).sum(-1)


def _same_top_token(heads: Heads, hidden: Array, original: Array) -> Array:
    return (heads[0](hidden).argmax(-1) == heads[1](original).argmax(-1)).astype(jnp.float32)


def log_likelihoods(
    model: CausalLM, pairs: Sequence[tuple[list[int], list[int]]], max_length: int
) -> list[tuple[float, bool]]:
    """Return each continuation's log-probability after its context, and whether greedy decoding would write it.

    The pairs are packed into rows of one length, so one program scores them all. A context is truncated on the left if
    the model would have to read more than `max_length` tokens.
    """
    sequences = [(context + continuation)[-max_length - 1 :] for context, continuation in pairs]
    lengths = np.array([max(len(sequence) - 1, 1) for sequence in sequences])
    width, layout = int(-(-lengths.max() // _ROW_STEP) * _ROW_STEP), model.runtime.layout
    members, bounds = pack(lengths, width)
    rows = [members[start:stop] for start, stop in pairwise(bounds)]
    size = max(1, _BATCH_TOKENS // width) * layout.ways("batch")

    results = [(0.0, True)] * len(pairs)
    starts = range(0, len(rows), size)
    for first in track(starts, "Scoring", console=console, transient=True, disable=not console.is_terminal):
        ids, positions, segments, targets = np.zeros((4, size, width), np.int32)
        scored, places = np.zeros((size, width), bool), {}
        for row, indices in enumerate(rows[first : first + size]):
            end = 0
            for segment, index in enumerate(indices, 1):
                sequence = sequences[index]
                start, end = end, end + len(sequence) - 1
                ids[row, start:end], targets[row, start:end] = sequence[:-1], sequence[1:]
                positions[row, start:end], segments[row, start:end] = np.arange(end - start), segment
                places[index] = (row, slice(max(start, end - len(pairs[index][1])), end))
                scored[places[index]] = True
        arrays = [layout.put(array, "batch") for array in (ids, positions, segments, targets, scored)]
        log_probs, greedy = map(to_host, _score(model, Inputs(*arrays[:3]), *arrays[3:]))
        if np.isnan(log_probs[scored]).any():
            raise not_finite("logits", model.runtime.dtype)
        for index, place in places.items():
            results[index] = (float(log_probs[place].sum(dtype=np.float64)), bool(greedy[place].all()))
    return results


@jax.jit
def _score(model: CausalLM, tokens: Inputs, targets: Array, scored: Array) -> list[Array]:
    hidden, head = model.forward(tokens).hidden, model.vocabulary_head()
    return [map_tokens(score, head, hidden, targets, scored, model.runtime.layout) for score in (log_prob, _is_greedy)]


def _is_greedy(head: VocabularyHead, hidden: Array, targets: Array) -> Array:
    return (head(hidden).argmax(-1) == targets).astype(jnp.float32)
