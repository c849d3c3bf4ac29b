"""Command R7B and Command A: attention beside the MLP behind one norm, and a rope only in the sliding layers."""

from dataclasses import replace
from typing import Any

from elm.layers.block import BlockSpec, Norms
from elm.layers.norm import NormSpec
from elm.layers.spec import ModelSpec
from elm.models import common
from elm.models.families import llama
from elm.models.family import Family, generator_classes


def architecture(config: dict[str, Any]) -> ModelSpec:
    norm, attention = NormSpec(config["layer_norm_eps"], "layer_no_bias"), common.attention(config, interleaved=True)
    blocks = [
        BlockSpec(
            mixer=replace(attention, window=window, rope=attention.rope if window else None),
            mixer_norms=Norms(norm),
            feed_forward=common.mlp(config),
            parallel_residual=True,
        )
        for window in common.windows(config)
    ]
    return common.decoder(config, blocks, norm, scale=config["logit_scale"])


FAMILY = Family(
    model_type="cohere2", architecture=architecture, names=llama.NAMES, classes=generator_classes("Cohere2")
)
