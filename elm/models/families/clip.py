"""CLIP: an encoder of texts and one of images, whose vectors can be compared."""

from typing import Any

from elm.data.media.images import SquareFormat
from elm.layers.norm import NormSpec
from elm.layers.spec import EmbeddingSpec, ModelSpec
from elm.models.family import Family
from elm.models.vision import Readout, Vision, common, within

TEXT_NAMES = {name: f"text_model.{path}" for name, path in common.CLIP_NAMES.items() if name.startswith("layers")}
TEXT_NAMES |= {
    "embedding": "text_model.embeddings.token_embedding",
    "position_embedding": "text_model.embeddings.position_embedding",
    "norm": "text_model.final_layer_norm",
    "similarity.scale": "logit_scale",
}


def text_model(config: dict[str, Any], *, causal: bool = True) -> ModelSpec:
    text = config["text_config"]
    return ModelSpec(
        vocab_size=text["vocab_size"],
        hidden_size=text["hidden_size"],
        max_positions=text["max_position_embeddings"],
        init_std=0.02,
        blocks=(common.plain_block(text, causal=causal),) * text["num_hidden_layers"],
        norm=NormSpec(text["layer_norm_eps"], "layer"),
        embedding=EmbeddingSpec(first_position=0),
    )


def with_tower(own: dict[str, Any], **settings: Any) -> Vision:
    return Vision(
        projectors=(),
        form=SquareFormat(image_id=-1, patch_size=own["patch_size"], merge=1, image_size=own["image_size"]),
        names=within("tower", "vision_model", common.CLIP_NAMES),
        rules={"tower.patch_embedding.weight": common.convolution_rule(own)},
        **settings,
    )


def vision(config: dict[str, Any]) -> Vision:
    own, end_id = config["vision_config"], config["text_config"]["eos_token_id"]
    # The first configs give 2 for the end token, which is the one with the largest id.
    end_id = config["text_config"]["vocab_size"] - 1 if end_id == 2 else end_id
    return with_tower(own, tower=common.clip_tower(own), readout=Readout(config["projection_dim"], end_id=end_id))


FAMILY = Family(
    model_type="clip",
    architecture=text_model,
    vision=vision,
    names=TEXT_NAMES | {"text_head": "text_projection", "image_head": "visual_projection"},
    classes={"embedding": "CLIPModel"},
    prefix="clip",
)
