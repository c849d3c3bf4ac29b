"""Llama 4's text model: attention within chunks, global layers with no rope, and experts that take a scaled input."""

from dataclasses import replace
from typing import Any

from elm.layers.ffn.moe import MoESpec, RouterSpec
from elm.layers.mixers.attention import AttentionSpec
from elm.layers.norm import NormSpec
from elm.layers.spec import ModelSpec
from elm.models import common
from elm.models.families import llama
from elm.models.family import Family, by_layer_type
from elm.models.rules import fused_experts
from elm.models.wrapper import Wrapper
from elm.ops.rope import QueryScale

_MOE = "model.layers.{layer}.feed_forward"
NAMES = llama.NAMES | {
    "layers.{layer}.mlp": _MOE,
    "layers.{layer}.mlp.shared_experts": f"{_MOE}.shared_expert",
    "layers.{layer}.mlp.gate_experts": _MOE + ".experts.{expert}.gate_proj",
    "layers.{layer}.mlp.up_experts": _MOE + ".experts.{expert}.up_proj",
    "layers.{layer}.mlp.down_experts": _MOE + ".experts.{expert}.down_proj",
}


def _attention(config: dict[str, Any], rotary: bool, chunk: int | None) -> AttentionSpec:
    attention = common.attention(config, window=chunk, chunked=chunk is not None, interleaved=True)
    if rotary:
        qk_norm = NormSpec(config["rms_norm_eps"], "rms_no_weight") if config["use_qk_norm"] else None
        return replace(attention, qk_norm=qk_norm, qk_norm_after_rope=True)
    growth = QueryScale(config["attn_scale"], config["floor_scale"], offset=1)
    return replace(attention, rope=None, query_scale=growth if config["attn_temperature_tuning"] else None)


def architecture(config: dict[str, Any]) -> ModelSpec:
    norm, shared = NormSpec(config["rms_norm_eps"]), common.mlp(config)
    experts, top_k = config["num_local_experts"], config["num_experts_per_tok"]
    moe = MoESpec(
        hidden_size=config["hidden_size"],
        size=shared.size,
        activation=shared.activation,
        router=RouterSpec(num_experts=experts, top_k=top_k, scoring="sigmoid", normalized=False),
        shared=shared,
        scales_inputs=True,
    )
    mlp = replace(shared, size=config["intermediate_size_mlp"])
    chunks = by_layer_type(config, full_attention=None, chunked_attention=config["attention_chunk_size"])
    # Despite its name, `no_rope_layers` has a 1 for each layer with a rope.
    mixers = [_attention(config, config["no_rope_layers"][layer], chunk) for layer, chunk in enumerate(chunks)]
    blocks = [common.block(mixer, moe if at in config["moe_layers"] else mlp, norm) for at, mixer in enumerate(mixers)]
    return common.decoder(config, blocks, norm)


WRAPPER = Wrapper(
    model_type="llama4",
    text_type="llama4_text",
    classes={"causal-lm": "Llama4ForConditionalGeneration"},
    towers=("vision_model", "multi_modal_projector"),
    holds_causal_lm=True,
)
FAMILY = Family(
    model_type="llama4_text",
    architecture=architecture,
    names=NAMES,
    rules=fused_experts("layers.{layer}.mlp", f"{_MOE}.experts", transposed=True),
    classes={"causal-lm": "Llama4ForCausalLM", "embedding": "Llama4TextModel"},
    wrappers=(WRAPPER,),
    swaps_expert_factors=True,
)
