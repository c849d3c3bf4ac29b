"""What the linear attentions share."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from elm.layers.inputs import LayerContext
from elm.layers.state import RecurrentState
from elm.ops.recurrent.chunk import Gated
from elm.ops.recurrent.linear_attention import CHUNK, linear_attention, linear_attention_in_slots
from elm.ops.recurrent.slots import SlotCache
from elm.ops.runtime import Runtime


@jax.named_scope("recurrence")
def recur(
    tokens: Gated, context: LayerContext, state: SlotCache | None, spec: RecurrentState, runtime: Runtime
) -> tuple[Float[Array, "batch seq heads value"], SlotCache | None]:
    """The matrices are the second pool of the layer's `state`."""
    if state is None:
        return linear_attention(tokens, context.shared.inputs.segment_ids, runtime), None
    flat = jax.tree.map(lambda part: part[0], tokens)
    output, pool = linear_attention_in_slots(flat, state.pools[1], state, context.pool_layers[spec.key], runtime)
    return output[None], state._replace(pools=(state.pools[0], pool))


def l2_normalize(x: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-6)


def chunk_values(spec: RecurrentState) -> float:
    """Values that the backward pass holds for each token: its share of a chunk's state, scores and keys."""
    assert spec.matrices is not None
    heads, key_size, value_size = spec.matrices
    return heads * (key_size * value_size / CHUNK + 6 * CHUNK + 8 * key_size)
