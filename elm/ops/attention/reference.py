"""Attention over whole rows by its definition. It builds the whole score matrix."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from elm.ops.attention.spec import MASKED, Attended, CallSpec, Mask
from elm.ops.contract import contract
from elm.ops.residuals import keep


def supports(spec: CallSpec) -> bool:
    return not spec.paged


def attend(
    spec: CallSpec,
    q: Float[Array, "batch queries heads dim"],
    k: Float[Array, "batch keys kv_heads dim"],
    v: Float[Array, "batch keys kv_heads dim"],
    mask: Mask,
) -> Attended:
    q, k, v = (x.astype(spec.dtype) for x in (q, k, v))
    keys = jnp.arange(k.shape[1])
    visible = (mask.spans[0][..., None] <= keys) & (keys < mask.spans[1][..., None])
    grouped = q.reshape(*q.shape[:2], spec.kv_heads, -1, spec.head_size)
    scores = spec.scoring(contract("bqhgd,bkhd->bhgqk", grouped, k, spec.precision))
    if mask.bias is not None:
        scores += mask.bias.reshape(-1, *scores.shape[1:])
    scores = jnp.where(visible[:, None, None], scores, MASKED)
    weights = jax.nn.softmax(scores)
    if mask.dropout is not None:
        weights *= mask.dropout.reshape(scores.shape)
    output = contract("bhgqk,bkhd->bqhgd", weights.astype(v.dtype), v, spec.precision)
    lse = jax.nn.logsumexp(scores, -1).reshape(len(q), spec.heads, -1).swapaxes(1, 2)
    return keep(output.reshape(q.shape).astype(spec.dtype), spec.dtype), lse
