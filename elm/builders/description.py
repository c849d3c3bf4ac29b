"""From the `model` section to a description of its checkpoint. No weights are read."""

from dataclasses import replace

from elm.builders.new_tokens import with_new_tokens
from elm.config import ModelConfig
from elm.errors import ConfigError
from elm.formats.peft.folder import (
    HEAD_FILE,
    TASK_TYPES,
    adapter_labels,
    open_adapter,
    open_adapter_for,
    with_adapted_tower,
)
from elm.formats.peft.load import untied_for
from elm.hub import Repository
from elm.models.description import Description, describe
from elm.models.detection import HEAD_MODULES, LABELLED_TASKS, numbered_labels
from elm.models.family import families
from elm.train.run_directory import RunDirectory

CLASSIFICATION = "sequence-classification"
IMAGE_CLASSIFICATION = "image-classification"


def describe_model(config: ModelConfig, labels: tuple[str, ...] | None = None) -> Description:
    """Asking for labels, or an adapter that has a classifier's head, makes a classifier of any checkpoint."""
    adapter = None if config.adapter is None else Repository(config.adapter)
    if config.checkpoint is not None:
        labels = labels or RunDirectory.of_checkpoint(config.checkpoint).labels
    count = len(labels) if labels else config.num_labels
    if config.num_labels not in (None, count):
        raise ConfigError(f"is {config.num_labels}, and the run needs {count}.", "model.num_labels")
    task: str = config.task
    if task == "auto":
        task = _task_of_head(adapter) or (classifier_task(config) if count else task)
    if count and task not in LABELLED_TASKS:
        raise ConfigError(f"is {task}, which has no labels. Use {CLASSIFICATION}.", "model.task")
    overrides = _problem_type(adapter) | config.config_overrides
    repository = Repository(config.name_or_path, config.revision)
    description = describe(repository, task, overrides)
    description = with_new_tokens(config, description, lambda more: describe(repository, task, overrides | more))
    description = replace(description, processor_overrides=config.processor_overrides)
    if adapter is not None:
        description = with_adapted_tower(adapter, description)
    if description.task not in LABELLED_TASKS:
        return description if adapter is None else untied_for(open_adapter_for(adapter, description)[1], description)
    stored = description.labels if adapter is None else adapter_labels(adapter, description)
    if not labels:
        labels = numbered_labels(count) if count and count != len(stored) else stored
    return replace(description, labels=labels)


def classifier_task(config: ModelConfig) -> str:
    """What labels ask for: the class of a text, unless the model reads only images."""
    written = Repository(config.name_or_path, config.revision).read_json("config.json")
    family = families().get(str(written.get("model_type"))) if isinstance(written, dict) else None
    return IMAGE_CLASSIFICATION if family and IMAGE_CLASSIFICATION in family.classes else CLASSIFICATION


def _task_of_head(adapter: Repository | None) -> str | None:
    kind = adapter and open_adapter(adapter)[0].get("task_type")
    return next((task for task in HEAD_MODULES if kind and TASK_TYPES[task] == kind), None)


def _problem_type(adapter: Repository | None) -> dict[str, str]:
    stored = {} if adapter is None else adapter.read_optional_json(HEAD_FILE)
    return {key: stored[key] for key in ("problem_type",) if key in stored}
