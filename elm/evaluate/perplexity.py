"""The exponential of the mean negative log-likelihood of the scored tokens."""

from collections.abc import Iterator

import jax
import numpy as np
from jaxtyping import Array, Bool, Float
from rich.progress import track

from elm.console import console
from elm.data import Batches
from elm.evaluate import Metrics
from elm.layers.inputs import Inputs
from elm.models.causal_lm import CausalLM
from elm.models.log_probs import token_log_probs
from elm.models.vision_language import with_image_arrays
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
