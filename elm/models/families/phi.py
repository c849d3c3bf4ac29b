"""Phi-1 and Phi-2: attention beside a plain MLP behind one layer norm, with biases everywhere."""

from typing import Any

from elm.layers.block import BlockSpec, Norms
from elm.layers.norm import NormSpec
from elm.layers.spec import ModelSpec
from elm.models import common
from elm.models.families import llama
from elm.models.family import Family, decoder_classes, refuse_unless

NAMES = llama.NAMES | {
    "norm": "model.final_layernorm",
    "layers.{layer}.attention.o_proj": "model.layers.{layer}.self_attn.dense",
    "layers.{layer}.attention.q_norm": "model.layers.{layer}.self_attn.q_layernorm",
    "layers.{layer}.attention.k_norm": "model.layers.{layer}.self_attn.k_layernorm",
    "layers.{layer}.mlp.in_proj": "model.layers.{layer}.mlp.fc1",
    "layers.{layer}.mlp.down_proj": "model.layers.{layer}.mlp.fc2",
}


def architecture(config: dict[str, Any]) -> ModelSpec:
    refuse_unless(config, tie_word_embeddings=False)
    norm = NormSpec(config["layer_norm_eps"], "layer")
    qk_norm = norm if config["qk_layernorm"] else None
    block = BlockSpec(
        mixer=common.attention(config, partial_rotary=True, qkv_bias=True, output_bias=True, qk_norm=qk_norm),
        mixer_norms=Norms(norm),
        feed_forward=common.mlp(config, form="plain", bias=True),
        parallel_residual=True,
    )
    return common.decoder(config, [block] * config["num_hidden_layers"], norm, bias=True)


FAMILY = Family(
    model_type="phi",
    architecture=architecture,
    names=NAMES,
    classes=decoder_classes("Phi"),
    dropout={
        "embedding": "embd_pdrop",
        "attention": "attention_dropout",
        **dict.fromkeys(("mixer_output", "feed_forward_output"), "resid_pdrop"),
    },
)
