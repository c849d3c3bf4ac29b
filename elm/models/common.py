"""Helpers with which a family reads `config.json` into block specs and names its modules."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, TypeAlias, TypeVar

from elm.errors import CheckpointError
from elm.layers.block import BlockSpec, Norms
from elm.layers.ffn.mlp import FeedForwardSpec, MlpSpec
from elm.layers.ffn.moe import MoESpec, RouterSpec
from elm.layers.mixers import MixerSpec
from elm.layers.mixers.attention import AttentionSpec, CrossAttentionSpec
from elm.layers.norm import NormKind, NormSpec
from elm.layers.spec import EmbeddingSpec, HeadSpec, ModelSpec
from elm.models.family import by_layer_type
from elm.models.rules import squeezed
from elm.ops.rope import DynamicRope, LinearRope, Llama3Rope, LongRope, ProportionalRope, Rope, YarnRope

T = TypeVar("T")
Config = dict[str, Any]
"""A `config.json`, with transformers' defaults filled in."""
PerLayer: TypeAlias = T | Sequence[T]
"""One value for all layers, or a list with a value for each."""
_ROPES: dict[str, type[Rope]] = {
    "default": Rope,
    "linear": LinearRope,
    "dynamic": DynamicRope,
    "llama3": Llama3Rope,
    "yarn": YarnRope,
    "longrope": LongRope,
    "proportional": ProportionalRope,
}


def within(module: str, stored: str, names: Mapping[str, str]) -> dict[str, str]:
    """Prefix elm's side of `names` with `module`, and the checkpoint's side with `stored`."""
    return {f"{module}.{name}": f"{stored}.{path}" for name, path in names.items()}


def in_layers(names: Mapping[str, str], stack: str = "model.layers") -> dict[str, str]:
    """Turn names within one block into names for all layers of the checkpoint's `stack`."""
    return within("layers.{layer}", stack + ".{layer}", names)


def expert_names(
    module: str, router: str | None = None, projections: Sequence[str] = ("gate_proj", "up_proj", "down_proj")
) -> dict[str, str]:
    pairs = zip(("gate", "up", "down"), projections, strict=True)
    names = {f"{role}_experts": f"experts.{{expert}}.{stored}" for role, stored in pairs}
    return in_layers(within("mlp", module, names | ({"router": router} if router else {})))


def dropout(attention: str, residual: str, **others: str) -> dict[str, str]:
    """Return a `Family.dropout` table. `residual` is the key for the outputs of both parts of a block."""
    return {"attention": attention, "mixer_output": residual, "feed_forward_output": residual, **others}


# Llama's names, from which most decoders start.
NAMES = {"embedding": "model.embed_tokens", "norm": "model.norm", "head": "lm_head", "classifier": "score"}
NAMES |= in_layers({"attention_norm": "input_layernorm", "attention": "self_attn"})
NAMES |= in_layers({"mlp_norm": "post_attention_layernorm", "mlp": "mlp"})
PLAIN_MLP_NAMES = NAMES | in_layers({"mlp.in_proj": "mlp.up_proj"})
MOE_NAMES = NAMES | expert_names("mlp", "gate")
MAMBA_RULES = {"layers.{layer}.mamba.conv1d.weight": squeezed(1)}
BERT_DROPOUT = dropout("attention_probs_dropout_prob", "hidden_dropout_prob", embedding="hidden_dropout_prob")


def read_rope(config: Config, head_size: int, layer_type: str | None = None) -> Rope:
    """Read one layer type's RoPE. transformers has moved `rope_theta` and `rope_scaling` into `rope_parameters`."""
    parameters = config["rope_parameters"].get(layer_type, config["rope_parameters"])
    given = {key: value for key, value in parameters.items() if value is not None}
    name, positions = given["rope_type"], config["max_position_embeddings"]
    if name not in _ROPES:
        raise CheckpointError(f"its rope scaling {name!r} is not one of {', '.join(_ROPES)}.")
    if unknown := sorted(given.keys() & {"short_mscale", "long_mscale", "mrope_section", "alpha"}):
        raise CheckpointError(f"its rope scaling sets {unknown[0]}, which elm does not compute.")
    if texts := sorted(key for key, value in given.items() if isinstance(value, str) and not key.endswith("type")):
        raise CheckpointError(f"its {texts[0]} is the text {given[texts[0]]!r}, but must be a number.")
    original = config.get("original_max_position_embeddings") or given.get("original_max_position_embeddings")
    settings = {"beta_fast": 32, "beta_slow": 1, "truncate": True} | given
    settings |= {
        "size": int(head_size * given.get("partial_rotary_factor", 1)),
        "theta": given["rope_theta"],
        "original_max_position_embeddings": positions if name == "dynamic" else original or positions,
    }
    if name == "proportional":
        settings = {"factor": 1} | settings | {"size": head_size, "proportion": given.get("partial_rotary_factor", 1)}
    if name in ("yarn", "longrope"):
        settings.setdefault("factor", positions / settings["original_max_position_embeddings"])
        settings.setdefault("attention_factor", _attention_factor(name, settings))
    values = (settings[field.name] for field in fields(_ROPES[name]) if not field.kw_only)
    rope = _ROPES[name](*(tuple(value) if isinstance(value, list) else value for value in values))  # type: ignore[arg-type]
    if isinstance(rope, LongRope) and {len(rope.short_factor), len(rope.long_factor)} != {rope.size // 2}:
        raise CheckpointError(f"its short_factor and long_factor must have {rope.size // 2} numbers each.")
    return rope


def _attention_factor(name: str, settings: dict[str, Any]) -> float:
    stretch = math.log(max(settings["factor"], 1))
    if name == "longrope":
        return math.sqrt(1 + stretch / math.log(settings["original_max_position_embeddings"]))
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return (1 + 0.1 * settings["mscale"] * stretch) / (1 + 0.1 * settings["mscale_all_dim"] * stretch)
    return 1 + 0.1 * stretch


def rms_norm(config: Config, kind: NormKind = "rms") -> NormSpec:
    return NormSpec(config["rms_norm_eps"], kind)


def layer_norm(config: Config) -> NormSpec:
    return NormSpec(config["layer_norm_eps"], "layer")


def head_size(config: Config) -> int:
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def attention(
    config: Config, *, partial_rotary: bool = False, kind: str | None = None, **settings: Any
) -> AttentionSpec:
    """Read Llama's attention keys for the layer type `kind`. `settings` override fields of the spec."""
    size, bias = head_size(config), config.get("attention_bias", False)
    if "rope" not in settings:
        settings["rope"] = read_rope(config, size, kind)
        if not partial_rotary and settings["rope"].size != size:
            raise CheckpointError("it sets partial_rotary_factor, which its family does not have.")
    settings = {"kv_heads": config["num_key_value_heads"], "head_size": size} | settings
    return multi_head(config["hidden_size"], config["num_attention_heads"], bias=bias, **{"causal": True} | settings)


def attention_layers(
    config: Config, *, bias: bool = False, window: int | None = None, **settings: Any
) -> list[AttentionSpec]:
    """Read each layer's attention. `window` applies to the sliding layers of `layer_types`, or else to all layers."""
    kinds = config.get("layer_types") or ["sliding_attention"] * config["num_hidden_layers"]
    config = config | {"layer_types": kinds, "sliding_window": window, "attention_bias": bias}
    by_kind = dict(zip(kinds, windows(config), strict=True))
    specs = {kind: attention(config, kind=kind, window=size, **settings) for kind, size in by_kind.items()}
    return [specs[kind] for kind in kinds]


def multi_head(hidden_size: int, heads: int, *, bias: bool = True, **settings: Any) -> AttentionSpec:
    """Return BERT's attention: bidirectional, with biases and a KV head for each head, unless `settings` differ."""
    defaults: dict[str, Any] = {"kv_heads": heads, "causal": False, "qkv_bias": bias, "output_bias": bias}
    if "head_size" not in settings:
        defaults["head_size"] = hidden_size // heads
    return AttentionSpec(hidden_size=hidden_size, heads=heads, **defaults | settings)


def windows(config: Config) -> list[int | None]:
    return by_layer_type(config, full_attention=None, sliding_attention=config["sliding_window"])


def mlp(config: Config, **settings: Any) -> MlpSpec:
    return MlpSpec(**_feed_forward_keys(config) | settings)


def moe(config: Config, router: RouterSpec, **settings: Any) -> MoESpec:
    return MoESpec(router=router, **_feed_forward_keys(config) | settings)


def _feed_forward_keys(config: Config) -> dict[str, Any]:
    size, activation = config.get("intermediate_size"), config.get("hidden_act")
    return {"hidden_size": config["hidden_size"], "size": size, "activation": activation}


def router(
    config: Config, experts: str = "num_local_experts", top_k: str = "num_experts_per_tok", **settings: Any
) -> RouterSpec:
    """Read a router that trains with a load-balancing loss. `experts` and `top_k` name the config's keys."""
    weight = config["router_aux_loss_coef"]
    return RouterSpec(num_experts=config[experts], top_k=config[top_k], balance_weight=weight, **settings)


def block(mixer: MixerSpec, feed_forward: FeedForwardSpec, norms: Norms, **settings: Any) -> BlockSpec:
    settings.setdefault("feed_forward_norms", norms)
    return BlockSpec(mixer=mixer, feed_forward=feed_forward, mixer_norms=norms, **settings)


def cross_block(encoder: AttentionSpec, feed_forward: FeedForwardSpec, norms: Norms) -> BlockSpec:
    """Return the decoder's block of an encoder-decoder, given the encoder's form of attention."""
    return block(
        replace(encoder, causal=True), feed_forward, norms, cross_attention=CrossAttentionSpec(**vars(encoder))
    )


def plain_block(config: Config, norms: Norms | None = None, **settings: Any) -> BlockSpec:
    """Read a block as in BERT or ViT: layer norms, biases and an ungated MLP. `settings` are for the attention."""
    mixer = multi_head(config["hidden_size"], config["num_attention_heads"], **settings)
    return block(mixer, mlp(config, form="plain", bias=True), norms or Norms(layer_norm(config)))


def decoder(
    config: Config,
    mixers: PerLayer[MixerSpec],
    feed_forwards: PerLayer[FeedForwardSpec] | None = None,
    norm: NormSpec | None = None,
    *,
    norms: Norms | None = None,
    embedding: EmbeddingSpec | None = None,
    head: HeadSpec | None = None,
    **settings: Any,
) -> ModelSpec:
    """Return a model whose blocks each have a mixer and a feed-forward part. The defaults are Llama's.

    `norm` is the final norm, and also comes before each part unless `norms` differ. `settings` are for `BlockSpec`.
    """
    feed_forwards, norm = feed_forwards or mlp(config), norm or rms_norm(config)
    if not isinstance(mixers, Sequence):
        mixers = [mixers] * (len(feed_forwards) if isinstance(feed_forwards, Sequence) else config["num_hidden_layers"])
    if not isinstance(feed_forwards, Sequence):
        feed_forwards = [feed_forwards] * len(mixers)
    blocks = [block(*parts, norms or Norms(norm), **settings) for parts in zip(mixers, feed_forwards, strict=True)]
    return model(config, blocks, norm, embedding, head)


def model(
    config: Config,
    blocks: Sequence[BlockSpec],
    norm: NormSpec,
    embedding: EmbeddingSpec | None = None,
    head: HeadSpec | None = None,
) -> ModelSpec:
    """Put the embeddings, the final norm and the lm_head around `blocks`."""
    reaches = [layer.rope.reach() for layer in blocks if layer.rope]
    return ModelSpec(
        vocab_size=config["vocab_size"],
        hidden_size=config["hidden_size"],
        max_positions=max([config["max_position_embeddings"], *reaches]),
        init_std=config["initializer_range"],
        blocks=tuple(blocks),
        norm=norm,
        embedding=embedding or EmbeddingSpec(),
        head=replace(head or HeadSpec(), tied=config["tie_word_embeddings"]),
    )


def with_ropes(spec: ModelSpec, ropes: Sequence[Rope | None]) -> ModelSpec:
    """Replace each layer's RoPE. `max_positions` stays as it is."""
    pairs = zip(spec.blocks, ropes, strict=True)
    blocks = (replace(layer, mixer=layer.mixer and replace(layer.mixer, rope=rope)) for layer, rope in pairs)
    return replace(spec, blocks=tuple(blocks))


def with_rope_in(spec: ModelSpec, rotary: Sequence[int]) -> ModelSpec:
    """Remove RoPE from the layers whose entry in `rotary` is false."""
    return with_ropes(spec, [layer.rope if rotary[index] else None for index, layer in enumerate(spec.blocks)])
