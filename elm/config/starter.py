"""The commented file that `elm init` writes. Its comments are the schema's own descriptions."""

import shlex
from typing import Any

from elm.config.document import Key
from elm.config.dump import inline
from elm.config.schema.run import RunConfig
from elm.config.shapes import Shape

_CHATS = 'Rows hold "messages", or "prompt" and "completion", or "text"; as JSON Lines, JSON, CSV or Parquet.'
_TRAINING = {"num_train_epochs": 1, "total_batch_size": 8, "max_length": "auto"}
_LORA = {"learning_rate": "auto", **_TRAINING, "lora": {"rank": 16, "alpha": 32}}
_IN_BATCH = {"total_batch_size": 32}
_DATA = {"train": "train.jsonl", "eval": 0.05, "columns": {}}

# For each task: a word on its data, and the settings worth a first look.
_STARTERS: dict[str, tuple[str, dict[str, Any]]] = {
    "causal-lm": (_CHATS, {"data": _DATA, "trainer": {"trainer_type": "sft", **_LORA}}),
    "image-text-to-text": (
        'Rows hold "messages", or "prompt" and "completion", and may have "images".',
        {"data": _DATA, "trainer": {"trainer_type": "sft", **_LORA}},
    ),
    "image-classification": (
        'Name a folder with a folder of images for each class, or rows of "image" and "label".',
        {
            "data": {"train": "images", "eval": 0.05},
            "trainer": {"trainer_type": "classification", "learning_rate": 5e-5, "total_batch_size": 16},
        },
    ),
    "seq2seq": (
        'Rows hold "prompt" and "completion".',
        {"data": _DATA, "trainer": {"trainer_type": "sft", **_LORA}},
    ),
    "sequence-classification": (
        'Rows hold "text" or "messages", and "label": a class, a list of classes or a number.',
        {
            "data": _DATA,
            "trainer": {"trainer_type": "classification", "learning_rate": "auto", **_TRAINING},
        },
    ),
    "token-classification": (
        'Rows hold "tokens", a list of words, and "tags", a tag for each.',
        {"data": _DATA, "trainer": {"learning_rate": 5e-5, **_TRAINING, "max_length": 512}},
    ),
    "question-answering": (
        'Rows hold "question", "context" and "answers", as in SQuAD.',
        {"data": _DATA, "trainer": {"learning_rate": 3e-5, **_TRAINING, "max_length": 384}},
    ),
    "embedding": (
        'Rows hold "anchor", "positive" and an optional "negative". `elm serve` needs no data.',
        {
            "data": _DATA,
            "trainer": {"trainer_type": "contrastive", "learning_rate": "auto", **_TRAINING, **_IN_BATCH},
            "inference": {"max_num_seqs": 32},
        },
    ),
    "speech-to-text": (
        'Rows hold "audio", "text" and "language".',
        {"data": _DATA, "trainer": {"trainer_type": "sft", **_LORA}},
    ),
}


def starter_config(model: str, task: str, file_name: str) -> str:
    about, settings = _STARTERS[task]
    tree = {"model": {"name_or_path": model, "task": task}, "loader": {"dtype": "auto"}, **settings}
    command = f"elm train {shlex.quote(file_name)}"
    heading = f"# Set data.train, then run: {command}\n# {about}\n# `elm schema --markdown` lists all keys."
    return "\n\n".join([heading, *("\n".join(_lines((name,), value)) for name, value in tree.items())]) + "\n"


def _lines(key: Key, value: Any) -> list[str]:
    indent = "  " * (len(key) - 1)
    about = Shape.of(RunConfig).at(key[:-1]).fields[key[-1]].description
    comment = [f"{indent}# {line}" for line in (about or "").splitlines()]
    if isinstance(value, dict) and value:
        inner = [line for name, item in value.items() for line in _lines((*key, name), item)]
        return [*comment, f"{indent}{key[-1]}:", *inner]
    return [*comment, f"{indent}{key[-1]}: {inline(value)}"]
