"""DeepSeek-V2 and its Lite and Coder models: latent attention, and a softmax router that may limit the groups."""

from typing import Any

from elm.layers.spec import ModelSpec
from elm.models.families import deepseek_v3, qwen3_moe, require
from elm.models.family import Family, decoder_classes, refuse_unless


def architecture(config: dict[str, Any]) -> ModelSpec:
    require(config, "num_experts_per_tok")
    # transformers never normalises the shares, whatever the config says.
    refuse_unless(config, norm_topk_prob=False)
    if config["topk_method"] != "group_limited_greedy":
        refuse_unless(config, topk_method="greedy")
        config = config | {"n_group": 1, "topk_group": 1}
    router = deepseek_v3.router(config, scoring="softmax", selection_bias=False, group_scorers=1)
    return deepseek_v3.decoder(config, deepseek_v3.latent_attention(config), router, config["mlp_bias"])


FAMILY = Family(
    model_type="deepseek_v2", architecture=architecture, names=qwen3_moe.NAMES, classes=decoder_classes("DeepseekV2")
)
