"""ModernBERT: an encoder with rope and a gated MLP, where most layers see a window on both sides of a token."""

from dataclasses import replace
from typing import Any

from elm.layers.block import Norms
from elm.layers.ffn.mlp import check_activation
from elm.layers.norm import NormSpec
from elm.layers.spec import EmbeddingSpec, HeadSpec, ModelSpec
from elm.models import common
from elm.models.common import read_rope
from elm.models.families import bert
from elm.models.family import Family, by_layer_type

NAMES = {
    "embedding": "model.embeddings.tok_embeddings",
    "embedding_norm": "model.embeddings.norm",
    "norm": "model.final_norm",
    "pooler": "head.dense",
    "pooler_norm": "head.norm",
    "classifier": "classifier",
    "token_classifier": "classifier",
    "span_classifier": "classifier",
    "layers.{layer}.attention_norm": "model.layers.{layer}.attn_norm",
    "layers.{layer}.attention.qkv_proj": "model.layers.{layer}.attn.Wqkv",
    "layers.{layer}.attention.o_proj": "model.layers.{layer}.attn.Wo",
    "layers.{layer}.mlp_norm": "model.layers.{layer}.mlp_norm",
    "layers.{layer}.mlp.gate_up_proj": "model.layers.{layer}.mlp.Wi",
    "layers.{layer}.mlp.down_proj": "model.layers.{layer}.mlp.Wo",
}


def architecture(config: dict[str, Any]) -> ModelSpec:
    check_activation(config["classifier_activation"])
    config = config | {"num_key_value_heads": config["num_attention_heads"]}
    head_size = config["hidden_size"] // config["num_attention_heads"]
    norm = NormSpec(config["norm_eps"], "layer" if config["norm_bias"] else "layer_no_bias")
    mlp = common.mlp(config, activation=config["hidden_activation"], form="fused", bias=config["mlp_bias"])
    # `local_attention` spans both sides. A window counts one side, and the token itself.
    windows = by_layer_type(config, full_attention=None, sliding_attention=config["local_attention"] // 2 + 1)
    blocks = []
    for kind, window in zip(config["layer_types"], windows, strict=True):
        rope = read_rope(config, head_size, kind)
        attention = common.attention(config, rope=rope, window=window, causal=False, qkv="fused")
        blocks.append(common.block(attention, mlp, norm))
    blocks[0] = replace(blocks[0], mixer_norms=Norms())
    head = HeadSpec(
        pooler_activation=config["classifier_activation"],
        pooler_bias=config["classifier_bias"],
        pooler_norm=norm,
        pools_mean=config["classifier_pooling"] == "mean",
    )
    return replace(common.decoder(config, blocks, norm), embedding=EmbeddingSpec(norm=norm), head=head)


FAMILY = Family(
    model_type="modernbert",
    architecture=architecture,
    names=NAMES,
    classes=bert.classes("ModernBert"),
    spare=("head", "decoder"),
    dropout={
        "embedding": "embedding_dropout",
        "activation": "mlp_dropout",
        **dict.fromkeys(("attention", "mixer_output"), "attention_dropout"),
        **dict.fromkeys(("classifier", "token_classifier", "span_classifier"), "classifier_dropout"),
    },
)
