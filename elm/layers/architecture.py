"""A flat shorthand for a custom family with Llama's blocks. Any other model is written as block specs."""

from dataclasses import dataclass

from elm.errors import CheckpointError
from elm.layers.block import BlockSpec, Norms
from elm.layers.ffn.mlp import FeedForwardSpec, MlpSpec
from elm.layers.ffn.moe import MoESpec, RouterSpec
from elm.layers.mixers.attention import AttentionSpec
from elm.layers.norm import NormSpec
from elm.layers.spec import HeadSpec, ModelSpec
from elm.ops.rope import Rope


@dataclass(frozen=True)
class LayerKind:
    """One layer of an `Architecture`: its RoPE, its sliding window, and whether experts replace its MLP."""

    rope: Rope | None = None
    window: int | None = None
    sparse: bool = False


@dataclass(frozen=True, kw_only=True)
class Experts:
    """The experts of an `Architecture`'s sparse layers. Each token is routed to `chosen` of `count` experts."""

    count: int
    chosen: int
    mlp_size: int
    normalized: bool
    """Whether the routing weights are scaled to add up to 1."""
    balance_weight: float


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A decoder with RMSNorm before causal attention and before a gated MLP or experts.

    A `Family`'s `architecture` function may return it instead of a `ModelSpec`. `layers` has an entry for each layer,
    `activation` is transformers' `hidden_act`, and `tied_head` ties the lm_head to the embeddings.

        def architecture(config):
            layers = (LayerKind(Rope(64, config["rope_theta"])),) * config["num_hidden_layers"]
            return Architecture(vocab_size=config["vocab_size"], layers=layers, heads=8, head_size=64, ...)
    """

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
    experts: Experts | None = None
    transposed = False

    def spec(self) -> ModelSpec:
        """Expand it into block specs, which are all that the rest of elm reads."""
        return ModelSpec(
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            max_positions=self.max_positions,
            init_std=self.init_std,
            blocks=tuple(map(self._block, self.layers)),
            norm=NormSpec(self.norm_eps),
            head=HeadSpec(tied=self.tied_head),
        )

    def _block(self, kind: LayerKind) -> BlockSpec:
        attention = AttentionSpec(
            hidden_size=self.hidden_size,
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_size=self.head_size,
            rope=kind.rope,
            window=kind.window,
            qkv_bias=self.qkv_bias,
            output_bias=self.output_bias,
        )
        norms, feed_forward = Norms(NormSpec(self.norm_eps)), self._feed_forward(kind.sparse)
        return BlockSpec(mixer=attention, mixer_norms=norms, feed_forward=feed_forward, feed_forward_norms=norms)

    def _feed_forward(self, sparse: bool) -> FeedForwardSpec:
        hidden, activation, experts = self.hidden_size, self.activation, self.experts
        if not sparse:
            return MlpSpec(hidden_size=hidden, size=self.mlp_size, activation=activation, bias=self.mlp_bias)
        if experts is None:
            raise CheckpointError("its Architecture has sparse layers but no experts.")
        router = RouterSpec(
            num_experts=experts.count,
            top_k=experts.chosen,
            normalized=experts.normalized,
            balance_weight=experts.balance_weight,
        )
        return MoESpec(hidden_size=hidden, size=experts.mlp_size, activation=activation, router=router)
