"""Attention over whole rows in plain XLA: by its definition, and blockwise in memory that is linear in the length."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array

from elm.ops.attention.spec import MASKED, Attended, CallSpec, Mask, Spans, pad_tokens
from elm.ops.common import T, contract
from elm.ops.scopes import keep, keep_residual, trips_scope


def _block_size(spec: CallSpec) -> int:
    """Each turn of a loop is costly on an accelerator."""
    return 128 if spec.platform == "cpu" else 512


def supports_plain(spec: CallSpec) -> bool:
    return not spec.paged


def attend_plain(spec: CallSpec, q: Array, k: Array, v: Array, mask: Mask) -> Attended:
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


def supports_blockwise(spec: CallSpec) -> bool:
    return spec.flash and not spec.paged and not spec.biased


def attend_blockwise(spec: CallSpec, q: Array, k: Array, v: Array, mask: Mask) -> Attended:
    """Compute flash attention, skipping the blocks that no query can see."""
    padded = partial(pad_tokens, multiple=_block_size(spec))
    q, k, v = (x.astype(spec.dtype) for x in (q, k, v))
    grouped = padded(q).reshape(len(q), -1, spec.kv_heads, spec.heads // spec.kv_heads, spec.head_size)
    spans = padded(mask.spans[0], mode="edge"), padded(mask.spans[1], mode="edge")
    output, lse = _attend(spec, grouped, padded(k), padded(v), spans)
    return output[:, : q.shape[1]].reshape(q.shape), lse[:, : q.shape[1]].reshape(q.shape[:-1])


def _block(spec: CallSpec, x: Array, index: Array) -> Array:
    return jax.lax.dynamic_slice_in_dim(x, index * _block_size(spec), _block_size(spec), axis=1)


def _joined(blocks: Array) -> Array:
    return blocks.swapaxes(0, 1).reshape(blocks.shape[1], -1, *blocks.shape[3:])


def _over_key_blocks(spec: CallSpec, spans: Spans, visit: Callable[[Array, T], T], start: T) -> T:
    first, end = spans[0].min() // _block_size(spec), -(-spans[1].max() // _block_size(spec))
    with trips_scope(max(spec.mean_keys() / _block_size(spec) + spec.scoring.causal / 2, 1)):
        return jax.lax.fori_loop(first, end, visit, start)


def _scores(spec: CallSpec, products: Array, spans: Spans, key_block: Array) -> Array:
    keys = key_block * _block_size(spec) + jnp.arange(_block_size(spec))
    visible = (spans[0][..., None] <= keys) & (keys < spans[1][..., None])
    return jnp.where(visible[:, :, None, None], spec.scoring(products), MASKED)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(spec: CallSpec, q: Array, k: Array, v: Array, spans: Spans) -> tuple[Array, Array]:
    return _forward(spec, q, k, v, spans)[0]


def _forward(spec: CallSpec, q: Array, k: Array, v: Array, spans: Spans) -> tuple[tuple, tuple]:
    def attend_block(index: Array) -> tuple[Array, Array]:
        queries, seen = jax.tree.map(partial(_block, spec, index=index), (q, spans))

        def add_keys(key_block: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            output, total, row_max = sums
            products = contract("bqhgd,bkhd->bqhgk", queries, _block(spec, k, key_block), spec.precision)
            scores = _scores(spec, products, seen, key_block)
            new_max = jnp.maximum(row_max, scores.max(-1, keepdims=True))
            weights, rescale = jnp.exp(scores - new_max), jnp.exp(row_max - new_max)
            added = contract("bqhgk,bkhd->bqhgd", weights.astype(v.dtype), _block(spec, v, key_block), spec.precision)
            return output * rescale + added, total * rescale + weights.sum(-1, keepdims=True), new_max

        column = jnp.zeros((*queries.shape[:-1], 1))
        start = jnp.zeros(queries.shape), column, column + MASKED
        output, total, row_max = _over_key_blocks(spec, seen, add_keys, start)
        return (output / total).astype(q.dtype), row_max + jnp.log(total)

    output, lse = (
        keep_residual(_joined(x), x.dtype)
        for x in jax.lax.map(attend_block, jnp.arange(q.shape[1] // _block_size(spec)))
    )
    return (output, lse), (q, k, v, spans, output, lse)


def _backward(spec: CallSpec, saved: tuple, cotangents: tuple) -> tuple[Array, Array, Array, None]:
    q, k, v, spans, output, lse = saved
    d_output, d_lse = cotangents
    delta = (d_output.astype(jnp.float32) * output).sum(-1, keepdims=True) - d_lse

    def add_to_block(total: Array, key_block: Array, part: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(
            total, _block(spec, total, key_block) + part, key_block * _block_size(spec), axis=1
        )

    def visit_block(d_kv: tuple[Array, Array], index: Array) -> tuple[tuple[Array, Array], Array]:
        queries, seen, d_out, block_lse, block_delta = jax.tree.map(
            partial(_block, spec, index=index), (q, spans, d_output, lse, delta)
        )

        def visit_keys(key_block: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            keys, values = _block(spec, k, key_block), _block(spec, v, key_block)
            products = contract("bqhgd,bkhd->bqhgk", queries, keys, spec.precision)
            scores, to_products = jax.vjp(lambda x: _scores(spec, x, seen, key_block), products)
            weights = jnp.exp(scores - block_lse)
            d_weights = contract("bqhgd,bkhd->bqhgk", d_out, values, spec.precision)
            d_products = to_products(weights * (d_weights - block_delta))[0].astype(q.dtype)
            dk = contract("bqhgk,bqhgd->bkhd", d_products, queries, spec.precision)
            dv = contract("bqhgk,bqhgd->bkhd", weights.astype(q.dtype), d_out, spec.precision)
            dq = contract("bqhgk,bkhd->bqhgd", d_products, keys, spec.precision)
            return sums[0] + dq, add_to_block(sums[1], key_block, dk), add_to_block(sums[2], key_block, dv)

        dq, dk, dv = _over_key_blocks(spec, seen, visit_keys, (jnp.zeros(queries.shape), *d_kv))
        return (dk, dv), dq

    (dk, dv), dq = jax.lax.scan(
        visit_block, (jnp.zeros(k.shape), jnp.zeros(v.shape)), jnp.arange(q.shape[1] // _block_size(spec))
    )
    return _joined(dq).astype(q.dtype), dk.astype(k.dtype), dv.astype(v.dtype), None


_attend.defvjp(_forward, _backward)
