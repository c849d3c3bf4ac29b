"""Microsoft's Phi models."""

from elm.layers.block import Norms
from elm.layers.spec import HeadSpec, ModelSpec
from elm.models import common
from elm.models.common import Config, in_layers
from elm.models.families import family
from elm.models.family import decoder_classes, refuse_unless

_IN_LAYER = {
    "attention.o_proj": "self_attn.dense",
    "attention.q_norm": "self_attn.q_layernorm",
    "attention.k_norm": "self_attn.k_layernorm",
    "mlp.in_proj": "mlp.fc1",
    "mlp.down_proj": "mlp.fc2",
}
NAMES = common.NAMES | in_layers(_IN_LAYER) | {"norm": "model.final_layernorm"}
_DROPOUT = common.dropout("attention_dropout", "resid_pdrop")


@family("phi", decoder_classes("Phi"), NAMES, dropout=_DROPOUT | {"embedding": "embd_pdrop"})
def phi(config: Config) -> ModelSpec:
    """Phi-1 and Phi-2: attention in parallel with an ungated MLP after one layer norm, and biases everywhere."""
    refuse_unless(config, tie_word_embeddings=False)
    norm, mlp = common.layer_norm(config), common.mlp(config, form="plain", bias=True)
    qk_norm = norm if config["qk_layernorm"] else None
    attention = common.attention(config, partial_rotary=True, qkv_bias=True, output_bias=True, qk_norm=qk_norm)
    return common.decoder(
        config, attention, mlp, norm, head=HeadSpec(bias=True), parallel_residual=True, feed_forward_norms=Norms()
    )


@family("phi3", decoder_classes("Phi3"), dropout=_DROPOUT)
def phi3(config: Config) -> ModelSpec:
    """Phi-3 and Phi-4: Llama with fused projections."""
    attention = common.attention_layers(config, window=config["sliding_window"], partial_rotary=True, qkv="fused")
    return common.decoder(config, attention, common.mlp(config, form="fused"))
