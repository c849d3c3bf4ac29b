"""MiniMax's models."""

from elm.layers.spec import ModelSpec
from elm.models import common
from elm.models.common import Config, in_layers
from elm.models.families import family
from elm.models.families.mistral import MIXTRAL_HELD, MIXTRAL_NAMES, MIXTRAL_RENAMES
from elm.models.family import generator_classes, refuse_unless

NAMES = MIXTRAL_NAMES | in_layers({"mlp.router.selection_bias": "block_sparse_moe.e_score_correction_bias"})


@family("minimax_m2", generator_classes("MiniMaxM2"), NAMES, renames=MIXTRAL_RENAMES, held=MIXTRAL_HELD)
def minimax_m2(config: Config) -> ModelSpec:
    """MiniMax-M2: Mixtral's layout, with a sigmoid router and one QK norm over all heads."""
    refuse_unless(config, scoring_func="sigmoid", use_qk_norm=True, use_routing_bias=True)
    moe = common.moe(config, common.router(config, scoring="sigmoid", selection_bias=True))
    attention = common.attention(config, partial_rotary=True, qk_norm=common.rms_norm(config), qk_norm_over="all_heads")
    return common.decoder(config, attention, moe)
