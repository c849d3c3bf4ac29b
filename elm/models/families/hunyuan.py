"""Tencent's Hunyuan."""

from elm.layers.spec import ModelSpec
from elm.models import common
from elm.models.common import Config, in_layers
from elm.models.families import family, require
from elm.models.family import decoder_classes, refuse_unless

_NORMS = in_layers({"attention.q_norm": "self_attn.query_layernorm", "attention.k_norm": "self_attn.key_layernorm"})


@family("hunyuan_v1_dense", decoder_classes("HunYuanDenseV1"), common.NAMES | _NORMS)
def hunyuan_v1_dense(config: Config) -> ModelSpec:
    """Hunyuan's dense models: QK norm after a RoPE with a raised base."""
    refuse_unless(config, use_qk_norm=True)
    rope = config["rope_parameters"]
    if rope["rope_type"] == "dynamic" and rope.get("alpha"):
        require(config, "head_dim")
        # With `alpha`, the scaling does not depend on the length.
        theta = rope["rope_theta"] * rope["alpha"] ** (config["head_dim"] / (config["head_dim"] - 2))
        config = config | {"rope_parameters": {"rope_type": "default", "rope_theta": theta}}
    return common.decoder(config, common.attention(config, qk_norm=common.rms_norm(config), qk_norm_after_rope=True))
