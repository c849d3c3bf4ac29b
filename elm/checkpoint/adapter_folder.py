"""Open a LoRA adapter in PEFT's format, and read what it says of its model."""

import re
from dataclasses import replace
from typing import Any

from elm.checkpoint.adapter_config import read_adapter_config
from elm.checkpoint.adapter_tensors import PREFIX
from elm.checkpoint.source import SafetensorsSource, TensorSource, View, only_pickled
from elm.console import notice_once
from elm.errors import ConfigError
from elm.hub import Repository
from elm.models.description import Description
from elm.models.detection import HEAD_MODULES, numbered_labels
from elm.models.wrapper import with_text_paths

WEIGHTS_FILE = "adapter_model.safetensors"
LABELS_FILE = "labels.json"
HEAD_FILE = "head.json"
# Beside a resized table that it saved whole, PEFT writes its wrapper's two copies, and never reads them.
_COPY = re.compile(r"\.(modules_to_save|original_module)\.")
TASK_TYPES: dict[str, str | None] = {
    "causal-lm": "CAUSAL_LM",
    "sequence-classification": "SEQ_CLS",
    "seq2seq": "SEQ_2_SEQ_LM",
    "embedding": "FEATURE_EXTRACTION",
    "image-text-to-text": "CAUSAL_LM",
    "token-classification": "TOKEN_CLS",
    "question-answering": "QUESTION_ANS",
    # PEFT has no type for these.
    "speech-to-text": None,
    "image-classification": None,
}


def open_adapter(repository: Repository) -> tuple[dict[str, Any], TensorSource]:
    config = read_adapter_config(repository)
    if WEIGHTS_FILE not in repository.files and "adapter_model.bin" in repository.files:
        raise only_pickled(repository)
    return config, SafetensorsSource(repository.name, [repository.path(WEIGHTS_FILE)])


def open_adapter_for(repository: Repository, description: Description) -> tuple[dict[str, Any], TensorSource]:
    """What it holds for the text model, by the names that elm uses."""
    config, source = open_adapter(repository)
    names = {}
    for stored in source.tensors:
        path = stored.removeprefix(PREFIX)
        is_copy = (plain := _COPY.sub(".", stored)) != stored and plain in source.tensors
        if not is_copy and not description.is_in_idle_tower(path):
            usual = _with_published_head(description, description.usual_name(path))
            names[stored if usual == path else PREFIX + description.in_checkpoint(usual)] = stored
    if description.wrapper:
        for key in ("rank_pattern", "alpha_pattern"):
            patterns = with_text_paths(config.get(key) or {})
            config[key] = {description.in_checkpoint(pattern): value for pattern, value in patterns.items()}
    return config, View(source, names)


def _with_published_head(description: Description, name: str) -> str:
    head = description.family.names.get("head")
    module, dot, rest = name.partition(".")
    return head + dot + rest if head and description.family.aliases.get(module) == head else name


def with_adapted_tower(repository: Repository, description: Description) -> Description:
    """Training on text alone leaves a tower's B factors at zero, and then the adapter changes nothing there."""
    _, source = open_adapter(repository)
    in_towers = [name for name in sorted(source.tensors) if description.is_in_idle_tower(name.removeprefix(PREFIX))]
    changes = (name for name in in_towers if ".lora_A." not in name)
    changed = next((name for name in changes if ".lora_B." not in name or source.read(name).any()), None)
    if in_towers:
        effect = "They do not affect text" if changed else "They are untrained, and change nothing"
        notice_once(f"{repository.name} has {len(in_towers)} tensors for towers, which elm does not load. {effect}.")
    return replace(description, adapted_tower=changed and changed.removeprefix(PREFIX))


def adapter_labels(repository: Repository, description: Description) -> tuple[str, ...]:
    """The labels of the classifier's head that an adapter brings, or else the model's own."""
    _, source = open_adapter_for(repository, description)
    head = source.tensors.get(f"{PREFIX}{description.hugging_face_path(HEAD_MODULES[description.task][-1])}.weight")
    if names := repository.read_optional_json(LABELS_FILE):
        return tuple(names)
    return (
        description.labels
        if head is None or head.shape[0] == len(description.labels)
        else numbered_labels(head.shape[0])
    )


def require_trainable(repository: Repository, description: Description) -> None:
    """A run saves one rank and scale, and nothing of a tower that it did not load."""
    if description.adapted_tower:
        raise ConfigError(
            f"has {description.adapted_tower}, which a run could not save again. Merge it with `elm merge` first.",
            "model.adapter",
        )
    config, _ = open_adapter(repository)
    if patterns := [key for key in ("rank_pattern", "alpha_pattern") if config.get(key)]:
        raise cannot_train(patterns[0])


def cannot_train(what: str) -> ConfigError:
    message = f"has {what}, which a run could not save again. Merge it with `elm export`, and train the result."
    return ConfigError(message, "model.adapter")
