"""Embeddings and one stack of layers: a decoder or an encoder, without a head."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from elm.layers.linear import Embedding
from elm.layers.mixture import balance_loss
from elm.layers.norm import Norm
from elm.layers.stack import LayerStack
from elm.models.base import Model, Tokens
from elm.models.description import Description
from elm.ops.paged_attention import KVCache
from elm.ops.runtime import Runtime


class Forward(NamedTuple):
    hidden: Float[Array, "batch seq embed"]
    cache: KVCache | None
    balance_loss: Float[Array, ""] | float
    """Over real tokens, and times `router_aux_loss_coef`. It is 0.0 with no experts, or with a cache."""


class Transformer(Model):
    def __init__(self, description: Description, runtime: Runtime) -> None:
        super().__init__(description, runtime)
        architecture = description.architecture
        first = architecture.first_position

        def table(rows: int) -> Any:
            return nnx.data(
                Embedding(rows, architecture.hidden_size, runtime, std=architecture.init_std) if rows else None
            )

        self.embedding: Embedding = table(architecture.vocab_size)
        self.position_embedding = table(0 if first is None else first + architecture.max_positions)
        self.type_embedding = table(architecture.token_types)
        self.layers = LayerStack(architecture, runtime)
        self.norm = Norm(architecture.hidden_size, architecture, runtime)

    def forward(
        self,
        tokens: Tokens,
        cache: KVCache | None = None,
        *,
        remat: bool = False,
        token_types: Int[Array, "batch seq"] | None = None,
        lengths: Int[Array, "batch seq"] | None = None,
    ) -> Forward:
        """The one forward pass, for training, scoring and generation.

        `lengths` are those of each token's whole sequence, where `tokens` hold only a part of it.
        """
        architecture = self.description.architecture
        x = self.embedding(tokens.ids)
        if architecture.embedding_scale != 1:
            x *= architecture.embedding_scale
        if architecture.first_position is not None:
            x += self.position_embedding(tokens.positions + architecture.first_position)
        if self.type_embedding is not None:
            x += self.type_embedding(jnp.zeros((1, 1), jnp.int32) if token_types is None else token_types)
        norm_first = architecture.norm_place == "sum"
        if lengths is None and architecture.rotary_era(2**30):
            lengths = _segment_lengths(tokens)
        x, cache, load = self.layers(
            self.norm(x) if norm_first else x, tokens.positions, tokens.segment_ids, cache, remat, lengths=lengths
        )
        balance = 0.0 if load is None or architecture.experts is None else balance_loss(load, architecture.experts)
        return Forward(x if norm_first else self.norm(x), cache, balance)

    def hidden_states(
        self, tokens: Tokens, cache: KVCache | None = None, *, remat: bool = False
    ) -> tuple[Float[Array, "batch seq embed"], KVCache | None]:
        return self.forward(tokens, cache, remat=remat)[:2]


def end_token(hidden: Float[Array, "batch seq embed"], tokens: Tokens, *, last: bool) -> Float[Array, "batch embed"]:
    """The state of each row's first or last real token."""
    real = tokens.segment_ids != 0
    places = (real * jnp.arange(real.shape[1]) if last else real).argmax(1)
    return jnp.take_along_axis(hidden, places[:, None, None], axis=1)[:, 0]


def _segment_lengths(tokens: Tokens) -> Int[Array, "batch seq"]:
    count = tokens.ids.shape[1]
    is_last = tokens.segment_ids != jnp.roll(tokens.segment_ids, -1, axis=1)
    lasts = jax.lax.cummin(jnp.where(is_last, jnp.arange(count), count - 1), axis=1, reverse=True)
    return jnp.take_along_axis(tokens.positions, lasts, axis=1) + 1
