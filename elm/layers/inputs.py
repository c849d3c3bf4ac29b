"""A model's inputs, and the context that its layers receive."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Float, Int, UInt32

from elm.ops.common import Ids
from elm.ops.rope import Rotation

# By `StateSpec.key`: a `KVCache` or `SlotCache` in generation, and otherwise the keys and values that layers share.
States = dict[str, Any]


@jax.tree_util.register_static
@dataclass(frozen=True)
class Segments:
    """A promise about the rows that is known when compiling, as `CallSpec.most_segments` describes it."""

    most: int


class Patches(NamedTuple):
    """Rows of tiles, as a vision tower reads them."""

    pixels: Float[Array, "batch patches values"]
    places: Int[Array, "batch patches 5"]
    """Each patch's coordinates, as in `Tile`."""
    segment_ids: Int[Array, "batch patches"]


class Inputs(NamedTuple):
    """The inputs of any model, in training and in generation. Each array has an entry for each row."""

    ids: Ids
    positions: Ids
    segment_ids: Ids
    """Tokens see only their own segment. Segment 0 is padding."""
    token_types: Ids | None = None
    lengths: Ids | None = None
    """The length of each token's whole sequence, where the row holds only a part of it."""
    rope_positions: Int[Array, "batch seq axes"] | None = None
    """These replace `positions` for a RoPE with several axes."""
    media: Float[Array, "batch items embed"] | None = None
    """Image features. If they are wider than an embedding, the rest is added after the first layers."""
    media_index: Ids | None = None
    """Which item of `media` takes the place of each token's embedding, or -1 for none."""
    adapter_ids: Ids | None = None
    """Which of `inference.adapters` applies to each token, counted from 1. The default, 0, is the base."""
    dropout_keys: UInt32[Array, "batch 2"] | None = None
    """A key for each row, so that masks do not depend on the mesh or the microbatches. None turns dropout off."""
    segments: Segments | None = None
    patches: Patches | None = None
    """Raw patches, which the model's tower turns into `media`."""


class Context(NamedTuple):
    """What all layers of a stack share."""

    inputs: Inputs
    bias: Array | None = None
    """The relative position bias: [1, heads, queries, keys], or with a KV cache [heads, distances]."""
    encoded: Float[Array, "batch source embed"] | None = None
    encoded_segment_ids: Int[Array, "batch source"] | None = None
    per_layer: Float[Array, "batch seq layers size"] | None = None
    added: Float[Array, "batch seq layers embed"] | None = None
    """Image features that are added to the outputs of the first layers, as in DeepStack."""


class LayerContext(NamedTuple):
    """The shared context, and what is particular to one layer."""

    shared: Context
    layer: Int[Array, ""]
    rotation: Rotation | None
    pool_layers: Mapping[str, Int[Array, ""]]
    """The layer's index in the pool of each state that it uses."""
    recomputed: bool = False
    """Whether the backward pass computes the layer again."""
