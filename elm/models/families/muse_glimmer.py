"""Muse Glimmer."""

from dataclasses import replace

from elm.errors import CheckpointError
from elm.layers.block import Norms
from elm.layers.norm import NormSpec
from elm.layers.spec import EmbeddingSpec, HeadSpec, ModelSpec
from elm.models import common
from elm.models.common import Config
from elm.models.families import family, gemma
from elm.models.family import Wrapper, wrapper_classes

# transformers has an lm_head for it only in the multimodal wrapper.
_CLASSES = {"causal-lm": "MuseGlimmerForConditionalGeneration", "embedding": "MuseGlimmerTextModel"}
_WRAPPER = Wrapper(
    model_type="muse_glimmer",
    text_type="muse_glimmer_text",
    classes=wrapper_classes("MuseGlimmer"),
    towers=("vision_tower", "vision_adapter", "vision_projection"),
)


@family("muse_glimmer_text", _CLASSES, gemma.NAMES, wrappers=(_WRAPPER,))
def muse_glimmer(config: Config) -> ModelSpec:
    """Muse Glimmer's text model: gated attention with a weightless QK norm, and no RoPE in the global layers."""
    eps, scale = config["rms_norm_eps"], config["qk_scale_factor"] * config["head_dim"] ** -0.5
    attention = common.attention(config, scale=scale, qk_norm=NormSpec(eps, "rms_no_weight"), output_gate="apart")
    windows, thetas = common.windows(config), config["layer_rope_theta"]
    if set(thetas) - {0, config["rope_parameters"]["rope_theta"]}:
        raise CheckpointError("its layer_rope_theta holds another base than rope_theta, which elm does not compute.")
    if len(thetas) < len(windows):
        raise CheckpointError(f"its layer_rope_theta has {len(thetas)} entries for {len(windows)} layers.")
    pairs = zip(windows, thetas, strict=False)
    return common.decoder(
        config,
        [replace(attention, window=window, rope=attention.rope if theta else None) for window, theta in pairs],
        common.mlp(config, activation=config["hidden_activation"]),
        norms=Norms(NormSpec(eps, "rms_plus_one"), NormSpec(config["post_norm_eps"], "rms_plus_one")),
        embedding=EmbeddingSpec(unit_rms_eps=eps),
        head=HeadSpec(scale=config["output_multiplier"], soft_cap=config["final_logit_softcapping"]),
    )
