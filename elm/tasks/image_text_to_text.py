"""`image-text-to-text`: a decoder that also reads images, through the vision tower of its wrapper."""

from collections.abc import Mapping
from dataclasses import replace

from elm.errors import CheckpointError
from elm.models.config_json import with_defaults
from elm.models.description import Description
from elm.models.family import TEXT_CONFIG
from elm.models.image_models import VisionLanguageModel
from elm.tasks.base import LORA_TRAINING, Starter
from elm.tasks.causal_lm import CausalLanguageModeling


class ImageTextToText(CausalLanguageModeling):
    name = pipeline_tag = "image-text-to-text"
    model = VisionLanguageModel
    starter = Starter('Rows hold "messages", or "prompt" and "completion", and may have "images".', LORA_TRAINING)
    class_endings = ()

    def class_in(self, classes: Mapping[str, str]) -> str | None:
        return classes.get(CausalLanguageModeling.name)

    def supports(self, description: Description) -> bool:
        return description.wrapper is not None and description.wrapper.vision is not None

    def complete(self, description: Description) -> Description:
        checkpoint, wrapper = description.checkpoint, description.wrapper
        assert wrapper is not None and wrapper.vision is not None
        try:
            if checkpoint.config.get("vision_config") is None:
                raise CheckpointError("it has no vision_config.")
            vision = wrapper.vision(with_defaults(checkpoint.config) | {TEXT_CONFIG: with_defaults(description.config)})
        except CheckpointError as error:
            raise CheckpointError(f"{checkpoint.name} cannot read images: {error}") from error
        return replace(description, vision=vision, spec=vision.text_spec(description.spec))


TASK = ImageTextToText()
