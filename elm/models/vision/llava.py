"""LLaVA: a late layer of CLIP's or SigLIP's tower, with a token for each patch."""

from dataclasses import replace

from elm.data.media.images import SquareFormat
from elm.layers.encoders import ProjectorSpec
from elm.models.common import Config, within
from elm.models.family import Wrapper, refuse_unless, wrapper_classes
from elm.models.vision import Vision, common

NAMES = within("tower", "model.vision_tower", common.CLIP_NAMES)
NAMES |= within("projectors.0.steps", "model.multi_modal_projector", {"0": "linear_1", "1": "linear_2"})


def vision(config: Config) -> Vision:
    keys, size, depth = (config["vision_config"], config["text_config"]["hidden_size"], common.feature_depth(config))
    common.require_type(keys, "clip_vision_model", "siglip_vision_model")
    tower = common.clip_tower(keys) if keys["model_type"] == "clip_vision_model" else common.square_tower(keys)
    # `default` leaves out the first output, which must then be a class token.
    refuse_unless(config, vision_feature_select_strategy="default" if tower.class_token else "full")
    projector = ProjectorSpec(
        hidden_size=keys["hidden_size"],
        sizes=(size, size),
        biases=(config["multimodal_projector_bias"],) * 2,
        activation=config["projector_hidden_act"],
    )
    return Vision(
        tower=replace(tower, blocks=tower.blocks[:depth], output_norm=None),
        projectors=(projector,),
        form=SquareFormat(image_id=config["image_token_index"], merge=1, **common.square_sizes(keys)),
        names=NAMES,
        rules=common.patch_rule(keys),
        unused=(r"vision_tower\.(post_layernorm|head)", *common.layers_from(depth, keys, r"vision_tower\.encoder")),
    )


WRAPPER = Wrapper(
    model_type="llava",
    text_type="llama",
    classes=wrapper_classes("Llava"),
    towers=("vision_tower", "multi_modal_projector"),
    renames={r"vision_tower\.vision_model\.": "vision_tower."},
    vision=vision,
)
