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
from elm.parallel.hosts import to_host


def perplexity(model: CausalLM, windows: Batches) -> Metrics:
    total, count = 0.0, 0
    for batch in track(
        windows, "perplexity", windows.steps_per_epoch, console=console, transient=True, disable=not console.is_terminal
    ):
        ids, positions, segments, scored = (
            model.runtime.layout.put(batch[name], "batch")
            for name in ("input_ids", "positions", "segment_ids", "trained")
        )
        total += to_host(_log_probs(model, Inputs(ids, positions, segments), scored)).sum(dtype=np.float64)
        count += int(batch["trained"].sum())
    return {"perplexity": float(np.exp(-total / count)), "tokens": count}


@jax.jit
def _log_probs(model: CausalLM, tokens: Inputs, scored: Bool[Array, "batch seq"]) -> Float[Array, "batch seq"]:
    return token_log_probs(model, model.forward(tokens).hidden, tokens.ids, scored)
