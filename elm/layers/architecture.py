"""Everything that tells one family's arithmetic from another's."""

from dataclasses import dataclass
from typing import Literal

from elm.ops.rope import Rope


@dataclass(frozen=True)
class LayerKind:
    """What may differ between layers. Those that differ only in rope or window share one scan."""

    rope: Rope | None = None
    window: int | None = None
    sparse: bool = False
    """Whether experts stand in place of the MLP."""


@dataclass(frozen=True, kw_only=True)
class Experts:
    count: int
    chosen: int
    mlp_size: int
    normalized: bool
    """Whether the chosen experts' shares are scaled to add up to 1."""
    balance_weight: float


@dataclass(frozen=True, kw_only=True)
class Encoder:
    """The other half of an encoder-decoder. Both halves bias attention by the bucket of each key's distance."""

    layers: int
    buckets: int
    max_distance: int
    start_id: int


@dataclass(frozen=True, kw_only=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    layers: tuple[LayerKind, ...]
    max_positions: int
    norm_eps: float
    activation: str
    tied_head: bool
    init_std: float
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False

    causal: bool = True
    norm: Literal["rms", "rms_plus_one", "layer"] = "rms"
    norm_place: Literal["input", "output", "both", "sum"] = "input"
    """Where each half of a block is normalised. With `sum`, the embeddings are too, and the last layer's output not."""
    parallel_residual: bool = False
    """Attention and the MLP both read the block's input."""
    qk_norm: Literal["each_head", "all_heads"] | None = None
    qkv: Literal["apart", "fused", "fused_by_head"] = "apart"
    mlp: Literal["gated", "fused", "plain"] = "gated"
    transposed: bool = False
    """The checkpoint stores the blocks' matrices as [in, out]."""

    attention_scale: float | None = None
    """In place of 1/√head_size."""
    attention_cap: float | None = None
    embedding_scale: float = 1
    residual_scale: float = 1
    logit_scale: float = 1
    logit_cap: float | None = None

    first_position: int | None = None
    """Where positions are learned, the row of their table that the first token takes."""
    token_types: int = 0
    pooler_activation: str | None = None
    """An encoder's classifier passes the first token through one more layer, with this activation."""
    experts: Experts | None = None
    encoder: Encoder | None = None

    def rotary_era(self, length: int) -> int:
        """Sequences whose lengths are of one era are rotated alike, and so can share keys and values."""
        return max(rope.era(length) if rope else 0 for rope in {kind.rope for kind in self.layers})
