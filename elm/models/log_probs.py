"""From hidden states to the fp32 log-probabilities of the tokens that follow. No whole table of logits is built."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from elm.models.causal_lm import CausalLM, VocabularyHead
from elm.ops.common import Hidden, Ids, TokenMask
from elm.ops.token_chunks import map_tokens, sum_tokens


def token_log_probs(model: CausalLM, hidden: Hidden, ids: Ids, scored: TokenMask) -> Float[Array, "batch seq"]:
    """At each scored token, its log-probability given those before it; 0 elsewhere. No row's first token is scored."""
    before = jnp.roll(hidden, 1, axis=1)
    return map_tokens(log_prob, model.vocabulary_head(), before, ids, scored, model.runtime.layout)


def total_log_prob(model: CausalLM, hidden: Hidden, ids: Ids, scored: TokenMask) -> Float[Array, ""]:
    """The sum of `token_log_probs`, with a cheaper gradient."""
    before = jnp.roll(hidden, 1, axis=1)
    return sum_tokens(log_prob, model.vocabulary_head(), before, ids, scored, model.runtime.layout)


def log_prob(head: VocabularyHead, hidden: Array, targets: Array) -> Array:
    logits = head(hidden)
    # A comparison, unlike a gather, splits along the vocabulary, and its gradient fuses with the softmax's.
    is_target = jnp.arange(logits.shape[-1]) == targets[..., None]
    return jnp.where(is_target, logits, 0).sum(-1) - jax.nn.logsumexp(logits, axis=-1)
