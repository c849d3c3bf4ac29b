"""Cohere's Command models."""

from dataclasses import replace

from elm.layers.block import Norms
from elm.layers.norm import NormSpec
from elm.layers.spec import HeadSpec, ModelSpec
from elm.models import common
from elm.models.common import Config
from elm.models.families import family
from elm.models.family import generator_classes


@family("cohere2", generator_classes("Cohere2"))
def cohere2(config: Config) -> ModelSpec:
    """Command R7B and Command A: parallel attention and MLP after one norm, and RoPE only in the sliding layers."""
    norm, attention = NormSpec(config["layer_norm_eps"], "layer_no_bias"), common.attention(config, interleaved=True)
    layers = [replace(attention, window=size, rope=attention.rope if size else None) for size in common.windows(config)]
    head = HeadSpec(scale=config["logit_scale"])
    return common.decoder(config, layers, norm=norm, head=head, parallel_residual=True, feed_forward_norms=Norms())
