"""TII's Falcon-H1."""

from dataclasses import replace

from elm.layers.spec import EmbeddingSpec, HeadSpec, ModelSpec
from elm.models import common
from elm.models.common import Config, in_layers
from elm.models.families import family, granite
from elm.models.family import generator_classes

NAMES = common.NAMES | in_layers({"mamba": "mamba", "mlp_norm": "pre_ff_layernorm", "mlp": "feed_forward"})
NAMES["norm"] = "model.final_layernorm"


@family("falcon_h1", generator_classes("FalconH1"), NAMES, rules=common.MAMBA_RULES)
def falcon_h1(config: Config) -> ModelSpec:
    """Falcon-H1: Mamba2 beside attention in every layer, with a multiplier on almost every product."""
    attention = common.attention(
        config, input_scale=config["attention_in_multiplier"], output_scale=config["attention_out_multiplier"]
    )
    attention = replace(attention, scale=config["key_multiplier"] * attention.head_size**-0.5)
    mamba = granite.mamba(
        config,
        common.rms_norm(config) if config["mamba_rms_norm"] else None,
        norm_before_gate=config["mamba_norm_before_gate"],
        output_bias=config["projectors_bias"],
        input_scale=config["ssm_in_multiplier"],
        projection_scales=tuple(config["ssm_multipliers"]),
        output_scale=config["ssm_out_multiplier"],
    )
    gate_scale, output_scale = config["mlp_multipliers"]
    mlp = common.mlp(config, bias=config["mlp_bias"], gate_scale=gate_scale, output_scale=output_scale)
    embedding, head = EmbeddingSpec(scale=config["embedding_multiplier"]), HeadSpec(scale=config["lm_head_multiplier"])
    return common.decoder(config, attention, mlp, embedding=embedding, head=head, parallel_mixer=mamba)
