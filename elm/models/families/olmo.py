"""OLMo and EXAONE, which normalize after attention and the MLP instead of before them."""

from elm.layers.block import Norms
from elm.layers.spec import ModelSpec
from elm.models import common
from elm.models.common import Config, in_layers
from elm.models.families import family
from elm.models.family import decoder_classes

NAMES = common.NAMES | in_layers(
    {"attention_output_norm": "post_attention_layernorm", "mlp_output_norm": "post_feedforward_layernorm"}
)


@family("olmo2", decoder_classes("Olmo2"), NAMES)
def olmo2(config: Config) -> ModelSpec:
    """OLMo 2: norms after attention and the MLP, and one QK norm over all heads."""
    return olmo3(config | {"sliding_window": None})


@family("olmo3", decoder_classes("Olmo3"), NAMES)
def olmo3(config: Config) -> ModelSpec:
    """OLMo 3: OLMo 2 with a sliding window in three layers of four, whose RoPE is not scaled."""
    norm, window, bias = common.rms_norm(config), config["sliding_window"], config["attention_bias"]
    attention = common.attention_layers(config, bias=bias, window=window, qk_norm=norm, qk_norm_over="all_heads")
    return common.decoder(config, attention, norms=Norms(output=norm))


@family("exaone4", decoder_classes("Exaone4"), NAMES)
def exaone4(config: Config) -> ModelSpec:
    """EXAONE 4: norms after attention and the MLP. If some layers have a sliding window, the others have no RoPE."""
    norm, window = common.rms_norm(config), config["sliding_window"]
    attention = common.attention_layers(config, window=window, qk_norm=norm)
    spec = common.decoder(config, attention, norms=Norms(output=norm))
    return common.with_rope_in(spec, [layer.window == window for layer in attention])
