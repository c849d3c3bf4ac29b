"""What a run with a vision-language model decides and checks."""

from dataclasses import replace

from elm.config import TrainerConfig
from elm.data import Datasets
from elm.errors import ConfigError
from elm.models.description import Description


def with_trained_vision(description: Description, trainer: TrainerConfig) -> Description:
    if trainer.train_vision and description.task != "image-text-to-text":
        raise ConfigError(f"is for image-text-to-text, and the task is {description.task}.", "trainer.train_vision")
    return replace(description, train_vision=trainer.train_vision)


def check_images(trainer: TrainerConfig, description: Description, datasets: Datasets) -> None:
    if trainer.train_vision and not datasets.train.has_media:
        raise ConfigError("is set, and data.train has no images.", "trainer.train_vision")
    if description.vision and trainer.sample_generations and datasets.train.has_media:
        raise ConfigError("answers only prompts of text. Use `elm generate --input`.", "trainer.sample_generations")
