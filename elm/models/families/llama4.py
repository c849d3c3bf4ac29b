"""Llama 4."""

from dataclasses import replace

from elm.layers.ffn.moe import RouterSpec
from elm.layers.mixers.attention import AttentionSpec
from elm.layers.spec import ModelSpec
from elm.models import common
from elm.models.common import Config, in_layers
from elm.models.families import family
from elm.models.family import Wrapper, by_layer_type
from elm.models.rules import fused_experts
from elm.ops.rope import QueryScale

NAMES = common.NAMES | common.expert_names("feed_forward")
NAMES |= in_layers({"mlp": "feed_forward", "mlp.shared_experts": "feed_forward.shared_expert"})
_WRAPPER = Wrapper(
    model_type="llama4",
    text_type="llama4_text",
    classes={"causal-lm": "Llama4ForConditionalGeneration"},
    towers=("vision_model", "multi_modal_projector"),
    holds_causal_lm=True,
)


@family(
    "llama4_text",
    {"causal-lm": "Llama4ForCausalLM", "embedding": "Llama4TextModel"},
    NAMES,
    rules=fused_experts("layers.{layer}.mlp", "model.layers.{layer}.feed_forward.experts", transposed=True),
    wrappers=(_WRAPPER,),
    swaps_expert_factors=True,
)
def llama4(config: Config) -> ModelSpec:
    """Llama 4's text model: chunked attention, global layers without RoPE, and experts that take a scaled input."""
    experts, top_k = config["num_local_experts"], config["num_experts_per_tok"]
    router = RouterSpec(num_experts=experts, top_k=top_k, scoring="sigmoid", normalized=False)
    moe = common.moe(config, router, shared=common.mlp(config), scales_inputs=True)
    mlp = common.mlp(config, size=config["intermediate_size_mlp"])
    chunks = by_layer_type(config, full_attention=None, chunked_attention=config["attention_chunk_size"])
    # Despite its name, `no_rope_layers` has a 1 for each layer with RoPE.
    mixers = [_attention(config, config["no_rope_layers"][layer], chunk) for layer, chunk in enumerate(chunks)]
    feed_forwards = [moe if layer in config["moe_layers"] else mlp for layer in range(len(mixers))]
    return common.decoder(config, mixers, feed_forwards)


def _attention(config: Config, rotary: bool, chunk: int | None) -> AttentionSpec:
    attention = common.attention(config, window=chunk, chunked=chunk is not None, interleaved=True)
    if rotary:
        qk_norm = common.rms_norm(config, "rms_no_weight") if config["use_qk_norm"] else None
        return replace(attention, qk_norm=qk_norm, qk_norm_after_rope=True)
    growth = QueryScale(config["attn_scale"], config["floor_scale"], offset=1)
    return replace(attention, rope=None, query_scale=growth if config["attn_temperature_tuning"] else None)
