"""One `Task` for each thing that a model can be built for, and the detection of a checkpoint's task.

Only this package knows tasks by name. Other code asks `Description.task` for what it needs.
"""

from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING, Any, get_args

from elm.config.schema.model import REGISTERED_TASKS, TaskName
from elm.console import notice_once
from elm.errors import CheckpointError, ConfigError
from elm.formats.checkpoint import Checkpoint
from elm.formats.peft.folder import PeftAdapter
from elm.models.description import Description, read_description
from elm.models.family import families

if TYPE_CHECKING:
    from elm.tasks.base import Task

DEFAULT_TASK = "causal-lm"
"""The task of a text model by itself, as GGUF files and EasyDeL's auto class mean it."""
_tasks: dict[str, "Task"] = {}


def register_task(task: "Task") -> "Task":
    """Make `task` available as `model.task`, and detect it in checkpoints. It replaces any task of the same name.

    Example:
        elm.register_task(WordCount())
        elm.build_trainer({"model": {"name_or_path": "base", "task": "word-count"}, "data": {"train": "rows.jsonl"}})
    """
    tasks()[task.name] = task
    REGISTERED_TASKS.add(task.name)
    return task


def tasks() -> dict[str, "Task"]:
    """Return every task by its name. A built-in one is the `TASK` of the module with that name."""
    if not _tasks:
        modules = (import_module(f"{__name__}.{name.replace('-', '_')}") for name in get_args(TaskName))
        _tasks.update({module.TASK.name: module.TASK for module in modules})
    return _tasks


def describe(checkpoint: Checkpoint, task: str = "auto", overrides: dict[str, Any] | None = None) -> Description:
    """Describe the checkpoint for the task of that name, or with `auto` for the task that it was made for."""
    description = read_description(checkpoint, tasks()["embedding" if task == "auto" else task], overrides)
    if task != "auto":
        if not description.task.supports(description):
            raise ConfigError(f"is {task}, but {_supported(description)}.", "model.task")
        return description.task.complete(description)
    detected = _detect(description)
    if detected.continues_prompt and (with_images := tasks()["image-text-to-text"]).supports(description):
        try:
            return with_images.complete(replace(description, task=with_images))
        except CheckpointError as error:
            notice_once(f"{checkpoint.name} is loaded for text alone, as {error.__cause__}")
    return detected.complete(replace(description, task=detected))


def classifier_task(checkpoint: Checkpoint) -> str:
    """Return the task that labels ask for: the class of a text, unless the model reads only images."""
    family = families().get(str(checkpoint.config.get("model_type")))
    return "image-classification" if family and "image-classification" in family.classes else "sequence-classification"


def task_for_objective(checkpoint: Checkpoint, trainer_type: str) -> str:
    """Return the task that an objective implies, or `auto` if the checkpoint decides."""
    if trainer_type in tasks()["sequence-classification"].objectives:
        return classifier_task(checkpoint)
    return "embedding" if trainer_type in tasks()["embedding"].objectives else "auto"


def task_of_adapter(adapter: PeftAdapter) -> str | None:
    """Return the task whose head the adapter holds, if it holds one."""
    kind = adapter.config.get("task_type")
    return next((task.name for task in tasks().values() if task.head and kind and task.peft_type == kind), None)


def _detect(description: Description) -> "Task":
    family, checkpoint = description.family, description.checkpoint
    class_name = (description.config.get("architectures") or list(family.classes.values()))[0]
    endings = {ending: task.name for task in tasks().values() for ending in task.class_endings}
    name = endings.get(max(filter(class_name.endswith, endings), key=len, default=""))
    name = next((task for task, known in (description.wrapper or family).classes.items() if known == class_name), name)
    if name == "causal-lm" and "1_Pooling/config.json" in checkpoint.files:
        name = "embedding"
    if name == "embedding" and "image-classification" in family.classes:
        name = "image-classification"  # An image encoder with no head gets a new classifier.
    if name is None or not tasks()[name].supports(description):
        cause = f"{checkpoint.name} is a {class_name}, and {_supported(description)}"
        raise ConfigError(f"cannot be detected: {cause}. Set one.", "model.task")
    return tasks()[name]


def _supported(description: Description) -> str:
    return f"{description.family.model_type} supports {', '.join(description.family.classes)}"
