"""Gemma 4."""

from dataclasses import replace
from functools import partial

from elm.errors import CheckpointError
from elm.layers.block import BlockSpec, Norms, PerLayerSpec
from elm.layers.ffn.mlp import FeedForwardSpec
from elm.layers.ffn.moe import MlpBesideMoESpec, RouterSpec
from elm.layers.spec import EmbeddingSpec, HeadSpec, ModelSpec
from elm.models import common
from elm.models.common import Config, in_layers
from elm.models.families import family, gemma, require
from elm.models.family import Wrapper, refuse_unless, wrapper_classes
from elm.models.rules import fused_experts
from elm.models.vision.gemma import GEMMA4

_IN_LAYER = {
    "output_scale": "layer_scalar",
    "per_layer.gate": "per_layer_input_gate",
    "per_layer.projection": "per_layer_projection",
    "per_layer.norm": "post_per_layer_input_norm",
    "mlp.dense": "mlp",
    "mlp.dense_norm": "pre_feedforward_layernorm",
    "mlp.dense_output_norm": "post_feedforward_layernorm_1",
    "mlp.moe_norm": "pre_feedforward_layernorm_2",
    "mlp.moe_output_norm": "post_feedforward_layernorm_2",
    "mlp.router_norm": "router.norm",
    "mlp.router_norm.weight": "router.scale",
    "mlp.moe.router": "router.proj",
    "mlp.moe.router.expert_scales": "router.per_expert_scale",
    **{f"mlp.moe.{name}_experts": f"experts.{{expert}}.{name}_proj" for name in ("gate", "up", "down")},
}
NAMES = gemma.NAMES | in_layers(_IN_LAYER)
NAMES |= {
    "per_layer.table": "model.embed_tokens_per_layer",
    "per_layer.projection": "model.per_layer_model_projection",
    "per_layer.norm": "model.per_layer_projection_norm",
}
_UNIFIED = Wrapper(
    model_type="gemma4_unified",
    text_type="gemma4_unified_text",
    classes=wrapper_classes("Gemma4Unified"),
    towers=("vision_embedder", "embed_vision", "embed_audio"),
    renames={
        r"vision_embedder\.": "embed_vision.",
        r"embed_vision\.(embedding_projection)": r"embed_vision.multimodal_embedder.\1",
    },
)
_family = partial(
    family,
    names=NAMES,
    overflows_fp16=True,
    rules=fused_experts("layers.{layer}.mlp.moe", "model.layers.{layer}.experts"),
    # Published checkpoints hold these tensors even for layers that reuse another layer's keys and values.
    carried=(r"layers\.\d+\.self_attn\.[kv]_(proj|norm)",),
)


@_family("gemma4_text", {"causal-lm": "Gemma4ForCausalLM", "embedding": "Gemma4TextModel"}, wrappers=(GEMMA4,))
def gemma4(config: Config) -> ModelSpec:
    """Gemma 4's text models: wider heads in the global layers, shared keys and values, and per-layer embeddings."""
    refuse_unless(config, use_bidirectional_attention="vision")
    if config["hidden_size_per_layer_input"]:
        refuse_unless(config, vocab_size_per_layer_input=config["vocab_size"])
    overrides = {int(layer): keys for layer, keys in (config.get("per_layer_config") or {}).items()}
    if others := {key for keys in overrides.values() for key in keys} - {"head_dim", "num_key_value_heads"}:
        raise CheckpointError(f"its per_layer_config sets {min(others)}, which elm does not compute.")
    windows = common.windows(config)
    blocks = [_block(config | overrides.get(layer, {}), layer, window) for layer, window in enumerate(windows)]
    embedding = EmbeddingSpec(scale=config["hidden_size"] ** 0.5)
    head = HeadSpec(soft_cap=config["final_logit_softcapping"])
    return common.model(config, blocks, common.rms_norm(config), embedding, head)


@_family(
    "gemma4_unified_text",
    {"causal-lm": "Gemma4UnifiedForCausalLM", "embedding": "Gemma4UnifiedTextModel"},
    wrappers=(_UNIFIED,),
)
def gemma4_unified(config: Config) -> ModelSpec:
    """The text model of Gemma 4 Unified: Gemma 4 without per-layer embeddings or experts."""
    return gemma4(config | {"hidden_size_per_layer_input": 0, "enable_moe_block": False})


def _block(config: Config, layer: int, window: int | None) -> BlockSpec:
    hidden, norm, kind = config["hidden_size"], common.rms_norm(config), config["layer_types"][layer]
    reuses = layer >= config["num_hidden_layers"] - config["num_kv_shared_layers"]
    rope = common.read_rope(config, config["head_dim"], kind)
    qkv = "keys_as_values" if config["attention_k_eq_v"] and kind == "full_attention" else "apart"
    attention = common.attention(
        config, rope=rope, window=window, scale=1, qkv=qkv, qk_norm=norm, value_norm_eps=norm.eps, reuses_state=reuses
    )
    mlp = common.mlp(config, activation=config["hidden_activation"])
    mlp = replace(mlp, size=2 * mlp.size) if reuses and config["use_double_wide_mlp"] else mlp
    feed_forward: FeedForwardSpec = mlp
    if config["enable_moe_block"]:
        require(config, "num_experts", "top_k_experts", "moe_intermediate_size")
        router = RouterSpec(num_experts=config["num_experts"], top_k=config["top_k_experts"], expert_scales=True)
        moe = common.moe(config, router, size=config["moe_intermediate_size"], activation=mlp.activation)
        feed_forward = MlpBesideMoESpec(hidden_size=hidden, mlp=mlp, experts=moe, norm=norm)
    size = config["hidden_size_per_layer_input"]
    return BlockSpec(
        mixer=attention,
        mixer_norms=Norms(norm, norm),
        feed_forward=feed_forward,
        feed_forward_norms=Norms(None if feed_forward.moe else norm, norm),
        per_layer=PerLayerSpec(hidden_size=hidden, size=size, activation=mlp.activation, norm=norm) if size else None,
        output_scale=True,
    )
