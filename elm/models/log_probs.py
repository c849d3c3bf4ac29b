"""Compute next-token log-probabilities in fp32 from hidden states, without building all logits at once."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from elm.models.causal_lm import CausalLM, VocabularyHead
from elm.ops.common import Hidden, Ids, TokenMask
from elm.ops.token_chunks import map_tokens, sum_tokens


def token_log_probs(model: CausalLM, hidden: Hidden, ids: Ids, scored: TokenMask) -> Float[Array, "batch seq"]:
    """Return each scored token's log-probability, and 0 elsewhere. A row's first token must not be scored."""
    before = jnp.roll(hidden, 1, axis=1)
    return map_tokens(log_prob, model.vocabulary_head(), before, ids, scored, model.runtime.layout)


def total_log_prob(model: CausalLM, hidden: Hidden, ids: Ids, scored: TokenMask) -> Float[Array, ""]:
    """Return the sum of `token_log_probs`, with a cheaper gradient."""
    before = jnp.roll(hidden, 1, axis=1)
    return sum_tokens(log_prob, model.vocabulary_head(), before, ids, scored, model.runtime.layout)


def log_prob(head: VocabularyHead, hidden: Array, targets: Array) -> Array:
    logits = head(hidden)
    # A comparison, unlike a gather, splits along the vocabulary, and its gradient fuses with the softmax's.
    is_target = jnp.arange(logits.shape[-1]) == targets[..., None]
    return jnp.where(is_target, logits, 0).sum(-1) - jax.nn.logsumexp(logits, axis=-1)
