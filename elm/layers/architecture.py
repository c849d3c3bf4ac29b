"""A flat shorthand for custom families. Its fields are public and stay, but any new mechanism is a block spec."""

from dataclasses import dataclass, replace
from typing import Literal

from elm.console import notice_once
from elm.errors import CheckpointError
from elm.layers.block import BlockSpec, Norms
from elm.layers.ffn.mlp import FeedForwardSpec, MlpSpec
from elm.layers.ffn.moe import MoESpec, RouterSpec
from elm.layers.mixers.attention import AttentionSpec, CrossAttentionSpec
from elm.layers.norm import NormSpec
from elm.layers.spec import EmbeddingSpec, EncoderSpec, HeadSpec, ModelSpec, RelativeBiasSpec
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
class Encoder:
    """The other half of an encoder-decoder. Both halves bias attention by the bucket of each key's distance."""

    layers: int
    buckets: int
    max_distance: int
    start_id: int


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A transformer whose blocks differ only in RoPE, window and experts. The defaults are Llama's.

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

    def spec(self) -> ModelSpec:
        """Expand it into block specs, which are all that the rest of elm reads."""
        if self.experts is None and any(kind.sparse for kind in self.layers):
            raise CheckpointError("its Architecture has sparse layers but no experts.")
        if self.norm_place == "sum" and self.residual_scale != 1:
            notice_once('Architecture.residual_scale has no effect with norm_place="sum".')
        spec = ModelSpec(
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            max_positions=self.max_positions,
            init_std=self.init_std,
            transposed=self.transposed,
            blocks=tuple(map(self._block, self.layers)),
            norm=NormSpec(self.norm_eps, self.norm),
            embedding=EmbeddingSpec(
                scale=self.embedding_scale,
                first_position=self.first_position,
                token_types=self.token_types,
                normalized=self.norm_place == "sum",
            ),
            head=HeadSpec(
                tied=self.tied_head,
                scale=self.logit_scale,
                soft_cap=self.logit_cap,
                pooler_activation=self.pooler_activation,
            ),
        )
        return spec if self.encoder is None else self._with_encoder(spec, self.encoder)

    def _block(self, kind: LayerKind) -> BlockSpec:
        norm, place = NormSpec(self.norm_eps, self.norm), self.norm_place
        norms = Norms(norm if place in ("input", "both") else None, None if place == "input" else norm, place == "sum")
        attention = AttentionSpec(
            hidden_size=self.hidden_size,
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_size=self.head_size,
            rope=kind.rope,
            window=kind.window,
            causal=self.causal,
            scale=self.attention_scale,
            soft_cap=self.attention_cap,
            qkv=self.qkv,
            qkv_bias=self.qkv_bias,
            output_bias=self.output_bias,
            qk_norm=norm if self.qk_norm else None,
            qk_norm_over=self.qk_norm or "each_head",
        )
        return BlockSpec(
            mixer=attention,
            mixer_norms=norms,
            feed_forward=self._feed_forward(self.experts if kind.sparse else None),
            feed_forward_norms=norms,
            parallel_residual=self.parallel_residual,
            residual_scale=self.residual_scale,
        )

    def _feed_forward(self, experts: Experts | None) -> FeedForwardSpec:
        hidden, activation = self.hidden_size, self.activation
        if experts is None:
            return MlpSpec(
                hidden_size=hidden, size=self.mlp_size, activation=activation, form=self.mlp, bias=self.mlp_bias
            )
        router = RouterSpec(
            num_experts=experts.count,
            top_k=experts.chosen,
            normalized=experts.normalized,
            balance_weight=experts.balance_weight,
        )
        return MoESpec(hidden_size=hidden, size=experts.mlp_size, activation=activation, router=router)

    def _with_encoder(self, decoder: ModelSpec, encoder: Encoder) -> ModelSpec:
        bias = RelativeBiasSpec(
            heads=self.heads, buckets=encoder.buckets, max_distance=encoder.max_distance, causal=True
        )
        reading = replace(self, causal=False)._block(LayerKind())
        cross = CrossAttentionSpec(**vars(reading.mixers[0]))
        return replace(
            decoder,
            blocks=tuple(replace(block, cross_attention=cross) for block in decoder.blocks),
            embedding=replace(decoder.embedding, init_std=1.0),
            relative_bias=bias,
            encoder=EncoderSpec(
                blocks=(reading,) * encoder.layers, relative_bias=replace(bias, causal=False), start_id=encoder.start_id
            ),
        )
