"""The task that a checkpoint was made for, and its labels."""

from typing import Any

from elm.errors import ConfigError
from elm.hub import Repository
from elm.models.family import Family
from elm.models.wrapper import Wrapper

# How the name of a transformers class ends, and the task that elm builds it for.
_ENDINGS = {
    "ForSequenceClassification": "sequence-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "ForConditionalGeneration": "seq2seq",
    "WithLMHeadModel": "seq2seq",
    "ForCausalLM": "causal-lm",
    "HeadModel": "causal-lm",
    "ForMaskedLM": "embedding",
    "ForPreTraining": "embedding",
    "Model": "embedding",
}
LABELLED_TASKS = ("sequence-classification", "token-classification", "image-classification")
# The modules that a task's head may have. The last gives the logits.
HEAD_MODULES = {
    "image-classification": ("classifier",),
    "sequence-classification": ("pooler", "pooler_norm", "classifier"),
    "token-classification": ("pooler", "pooler_norm", "token_classifier"),
    "question-answering": ("pooler", "pooler_norm", "span_classifier"),
}
# transformers' values of `problem_type`.
SINGLE_LABEL, MULTI_LABEL, REGRESSION = "single_label_classification", "multi_label_classification", "regression"


def detect_task(
    repository: Repository, config: dict[str, Any], family: Family, wrapper: Wrapper | None, wanted: str
) -> str:
    supported = f"{family.model_type} supports {', '.join(family.classes)}"
    if wanted != "auto":
        if wanted not in family.classes:
            raise ConfigError(f"is {wanted}, and {supported}.", "model.task")
        return wanted
    name = (config.get("architectures") or list(family.classes.values()))[0]
    task = next((task for ending, task in _ENDINGS.items() if name.endswith(ending)), None)
    task = next((own for own, of_task in (wrapper or family).classes.items() if of_task == name), task)
    if task == "causal-lm" and "1_Pooling/config.json" in repository.files:
        task = "embedding"
    if task == "embedding" and "image-classification" in family.classes:
        task = "image-classification"  # An image encoder with no head gets a new classifier.
    if task is None or task not in family.classes:
        raise ConfigError(f"cannot be detected: {repository.name} is a {name}, and {supported}. Set one.", "model.task")
    return task


def stored_labels(config: dict[str, Any]) -> tuple[str, ...]:
    names = {int(number): str(name) for number, name in (config.get("id2label") or {}).items()}
    return tuple(names[number] for number in sorted(names)) or numbered_labels(config.get("num_labels", 2))


def labels_for(task: str, config: dict[str, Any]) -> tuple[str, ...]:
    """`config` has its defaults filled in."""
    if task not in LABELLED_TASKS:
        return ()
    return numbered_labels(2) if head_of_another_task(config, task) else stored_labels(config)


def head_of_another_task(config: dict[str, Any], task: str) -> str | None:
    """The checkpoint's class, if its head may have the name of this task's and another meaning."""
    name = (config.get("architectures") or [""])[0]
    others = [ending for ending, own in _ENDINGS.items() if own in HEAD_MODULES and own != task]
    return name if name.endswith((*others, "ForMultipleChoice")) else None


def numbered_labels(count: int) -> tuple[str, ...]:
    return tuple(f"LABEL_{number}" for number in range(count))
