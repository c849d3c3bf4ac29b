"""Muse Glimmer's text model: gated attention on unit queries and keys, with no rope in the global layers."""

from dataclasses import replace
from typing import Any

from elm.errors import CheckpointError
from elm.layers.block import BlockSpec, Norms
from elm.layers.norm import NormSpec
from elm.layers.spec import EmbeddingSpec, ModelSpec
from elm.models import common
from elm.models.families import gemma2
from elm.models.family import Family
from elm.models.wrapper import Wrapper, wrapper_classes


def architecture(config: dict[str, Any]) -> ModelSpec:
    eps = config["rms_norm_eps"]
    norms = Norms(NormSpec(eps, "rms_plus_one"), NormSpec(config["post_norm_eps"], "rms_plus_one"))
    scale = config["qk_scale_factor"] * config["head_dim"] ** -0.5
    attention = common.attention(config, scale=scale, qk_norm=NormSpec(eps, "rms_no_weight"), output_gate="apart")
    if set(config["layer_rope_theta"]) - {0, config["rope_parameters"]["rope_theta"]}:
        raise CheckpointError("its layer_rope_theta holds another base than rope_theta, which elm does not compute.")
    windows, thetas = common.windows(config), config["layer_rope_theta"]
    if len(thetas) < len(windows):
        raise CheckpointError(f"its layer_rope_theta has {len(thetas)} entries for {len(windows)} layers.")
    blocks = [
        BlockSpec(
            mixer=replace(attention, window=window, rope=attention.rope if theta else None),
            mixer_norms=norms,
            feed_forward=common.mlp(config, activation=config["hidden_activation"]),
            feed_forward_norms=norms,
        )
        for window, theta in zip(windows, thetas, strict=False)
    ]
    head = {"scale": config["output_multiplier"], "soft_cap": config["final_logit_softcapping"]}
    return replace(common.decoder(config, blocks, NormSpec(eps), **head), embedding=EmbeddingSpec(unit_rms_eps=eps))


# transformers has a head for it only in the multimodal wrapper.
CLASSES = {"causal-lm": "MuseGlimmerForConditionalGeneration", "embedding": "MuseGlimmerTextModel"}
WRAPPER = Wrapper(
    model_type="muse_glimmer",
    text_type="muse_glimmer_text",
    classes=wrapper_classes("MuseGlimmer"),
    towers=("vision_tower", "vision_adapter", "vision_projection"),
)
FAMILY = Family(
    model_type="muse_glimmer_text",
    architecture=architecture,
    names=gemma2.NAMES,
    classes=CLASSES,
    wrappers=(WRAPPER,),
)
