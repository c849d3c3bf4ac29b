"""Llama, and the models that differ from it in a setting or two."""

from elm.layers.architecture import Architecture, LayerKind
from elm.layers.spec import ModelSpec
from elm.models import common
from elm.models.common import Config, in_layers
from elm.models.families import family
from elm.models.family import decoder_classes, generator_classes
from elm.models.vision import idefics3, llava

NAMES = common.NAMES
_APERTUS = in_layers({"attention_norm": "attention_layernorm", "mlp_norm": "feedforward_layernorm"})


def shape(config: Config, *, window: int | None = None, partial_rotary: bool = False) -> Architecture:
    """Read a config with Llama's keys into an `Architecture` without biases, as the start of a custom family.

    `window` applies to the sliding layers of `layer_types`, or else to all layers. `partial_rotary` allows a
    `partial_rotary_factor` below 1.

        architecture = dataclasses.replace(llama.shape(config), qkv_bias=True)
    """
    layers = common.attention_layers(config, window=window, partial_rotary=partial_rotary)
    spec = common.decoder(config, layers)
    return Architecture(
        vocab_size=spec.vocab_size,
        hidden_size=spec.hidden_size,
        mlp_size=config["intermediate_size"],
        heads=layers[0].heads,
        kv_heads=layers[0].kv_heads,
        head_size=layers[0].head_size,
        layers=tuple(LayerKind(layer.rope, layer.window) for layer in layers),
        max_positions=spec.max_positions,
        norm_eps=spec.norm.eps,
        activation=config["hidden_act"],
        tied_head=spec.head.tied,
        init_std=spec.init_std,
    )


@family("llama", decoder_classes("Llama"), wrappers=(llava.WRAPPER, *idefics3.WRAPPERS))
def llama(config: Config) -> ModelSpec:
    """Llama 1 to 3, and the many models with its architecture."""
    attention = common.attention_layers(config, bias=config["attention_bias"])
    return common.decoder(config, attention, common.mlp(config, bias=config["mlp_bias"]))


@family("arcee", decoder_classes("Arcee"), common.PLAIN_MLP_NAMES)
def arcee(config: Config) -> ModelSpec:
    """Arcee's AFM: Llama with an ungated MLP."""
    attention = common.attention_layers(config, bias=config["attention_bias"])
    return common.decoder(config, attention, common.mlp(config, form="plain", bias=config["mlp_bias"]))


@family("apertus", generator_classes("Apertus"), common.PLAIN_MLP_NAMES | _APERTUS)
def apertus(config: Config) -> ModelSpec:
    """Apertus: QK norm, and an ungated MLP with a learned activation."""
    attention = common.attention_layers(config, bias=config["attention_bias"], qk_norm=common.rms_norm(config))
    return common.decoder(config, attention, common.mlp(config, form="plain"))


@family("seed_oss", decoder_classes("SeedOss"), dropout=common.dropout("attention_dropout", "residual_dropout"))
def seed_oss(config: Config) -> ModelSpec:
    """Seed-OSS: Llama with a separate setting for the bias of attention's output."""
    attention = common.attention_layers(config, bias=config["attention_bias"], output_bias=config["attention_out_bias"])
    return common.decoder(config, attention, common.mlp(config, bias=config["mlp_bias"]))


@family("smollm3", decoder_classes("SmolLM3"))
def smollm3(config: Config) -> ModelSpec:
    """SmolLM3: Llama without RoPE in every fourth layer."""
    attention = common.attention_layers(config, bias=config["attention_bias"], window=config["sliding_window"])
    spec = common.decoder(config, attention, common.mlp(config, bias=config["mlp_bias"]))
    # Despite its name, the list has a 1 for each layer with RoPE.
    return common.with_rope_in(spec, config["no_rope_layers"])
