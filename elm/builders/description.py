"""From the `model` section to a description of its checkpoint. No weights are read."""

from dataclasses import replace

from elm.checkpoint.adapted_base import untied_for
from elm.checkpoint.adapter import TASK_TYPES, adapter_labels, open_adapter, open_adapter_for, with_adapted_tower
from elm.config import ModelConfig
from elm.errors import ConfigError
from elm.hub import Repository
from elm.models.description import Description, describe
from elm.models.detection import numbered_labels

CLASSIFICATION = "sequence-classification"


def describe_model(config: ModelConfig, labels: tuple[str, ...] | None = None) -> Description:
    """Asking for labels, or an adapter that has a classifier's head, makes a classifier of any checkpoint."""
    adapter = None if config.adapter is None else Repository(config.adapter)
    count = len(labels) if labels else config.num_labels
    if config.num_labels not in (None, count):
        raise ConfigError(f"is {config.num_labels}, and the run needs {count}.", "model.num_labels")
    task = config.task
    if task == "auto" and (count or _is_classifier(adapter)):
        task = "sequence-classification"
    if count and task != CLASSIFICATION:
        raise ConfigError(f"is {task}, which has no labels. Use {CLASSIFICATION}.", "model.task")
    description = describe(Repository(config.name_or_path, config.revision), task, config.config_overrides)
    description = replace(description, processor_overrides=config.processor_overrides)
    if adapter is not None:
        description = with_adapted_tower(adapter, description)
    if description.task != CLASSIFICATION:
        return description if adapter is None else untied_for(open_adapter_for(adapter, description)[1], description)
    stored = description.labels if adapter is None else adapter_labels(adapter, description)
    if not labels:
        labels = numbered_labels(count) if count and count != len(stored) else stored
    return replace(description, labels=labels)


def _is_classifier(adapter: Repository | None) -> bool:
    return adapter is not None and open_adapter(adapter)[0].get("task_type") == TASK_TYPES[CLASSIFICATION]
