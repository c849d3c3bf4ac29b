"""The exponential of the mean negative log-likelihood of the scored tokens."""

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
from elm.models.media_batch import with_image_arrays
from elm.parallel.hosts import to_host


def perplexity(model: CausalLM, windows: Batches) -> Metrics:
    total, count = 0.0, 0
    for batch in track(
        windows, "perplexity", windows.steps_per_epoch, console=console, transient=True, disable=not console.is_terminal
    ):
        arrays = {name: model.runtime.layout.put(x, "batch") for name, x in with_image_arrays(model, batch).items()}
        ids, scored = arrays.pop("input_ids"), arrays.pop("trained")
        total += to_host(_log_probs(model, Inputs(ids, **arrays), scored)).sum(dtype=np.float64)
        count += int(batch["trained"].sum())
    return {"perplexity": float(np.exp(-total / count)), "tokens": count}


@jax.jit
def _log_probs(model: CausalLM, tokens: Inputs, scored: Bool[Array, "batch seq"]) -> Float[Array, "batch seq"]:
    return token_log_probs(model, model.forward(tokens).hidden, tokens.ids, scored)
