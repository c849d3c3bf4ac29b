"""The settings that identify a run. A resumed run must agree on all of them."""

from collections.abc import Mapping
from typing import Any

from elm.config import RunConfig

_SOURCES = ("name_or_path", "revision", "tokenizer", "chat_template", "adapter", "checkpoint")
# These do not change what a step computes, or count through the fingerprint of what they point at.
_FREE_KEYS = (
    "actions",
    "data",
    "sharding",
    "inference",
    "eval",
    "loader.attention",
    *(
        f"{section}.{key}"
        for section in ("model", "reference_model", "teacher_model", "reward_model")
        for key in (*_SOURCES, "sharding", "loader.attention")
    ),
    "trainer.rewards",
    "trainer.sample_generations",
    "trainer.num_train_epochs",
    "trainer.max_training_steps",
    "trainer.gradient_checkpointing",
    "trainer.offload",
    "trainer.log_steps",
    "trainer.profile_steps",
    "trainer.peak_tflops",
    "trainer.evaluation_steps",
    "trainer.evaluations_per_epoch",
    "trainer.early_stopping_patience",
    "trainer.save_steps",
    "trainer.saves_per_epoch",
    "trainer.report_to",
    "trainer.save_total_limit",
    "trainer.save_merged",
    "trainer.save_directory",
    "trainer.use_wandb",
    "trainer.wandb",
)
_AUTO_KEYS = ("loader.dtype", "loader.param_dtype", "loader.attention", "trainer.gradient_checkpointing")


def run_identity(config: RunConfig, fingerprints: Mapping[str, str]) -> dict[str, Any]:
    settings = {
        key: value
        for key, value in _flatten(config.model_dump(mode="json")).items()
        if not any(f"{key}.".startswith(f"{free}.") for free in _FREE_KEYS)
    }
    if settings["trainer.loss_type"] == "dapo":  # GRPO's only loss in elm 0.1, whose runs record none.
        settings["trainer.loss_type"] = None
    return settings | {f"{name}.fingerprint": value for name, value in fingerprints.items()}


def choices_of(config: RunConfig) -> dict[str, Any]:
    settings = _flatten(config.model_dump(mode="json"))
    return {key: settings[key] for key in _AUTO_KEYS}


def with_choices(config: RunConfig, choices: Mapping[str, Any]) -> RunConfig:
    """Put `choices` wherever the config says `auto`."""
    for key, value in choices.items():
        name, field = key.split(".")
        if getattr(section := getattr(config, name), field) == "auto":
            config = config.model_copy(update={name: section.model_copy(update={field: value})})
    return config


def _flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Dotted keys. A section has one too, so that turning it on or off is a change."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        nested = isinstance(value, dict)
        flat |= {prefix + key: "set", **_flatten(value, f"{prefix}{key}.")} if nested else {prefix + key: value}
    return flat
