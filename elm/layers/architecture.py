"""Everything that tells one family's arithmetic from another's."""

from dataclasses import dataclass

from elm.ops.rope import Rope


@dataclass(frozen=True)
class LayerKind:
    """What may differ between layers that have the same weights."""

    rope: Rope | None
    window: int | None = None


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
