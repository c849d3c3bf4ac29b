"""How a checkpoint's sentence-transformers files ask for its texts and its vectors to be treated."""

import json
from dataclasses import dataclass
from typing import Any, Self

from elm.errors import CheckpointError
from elm.hub import Repository

_MODULE_FILE, _MODEL_FILE = "sentence_bert_config.json", "config_sentence_transformers.json"
_PLAIN_TEXT = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
# For each file: the keys that are read or that change no vector, and the one value that elm computes for others.
_FREE = {
    _MODULE_FILE: {"max_seq_length", "do_lower_case", "unpad_inputs"},
    _MODEL_FILE: {"__version__", "prompts", "default_prompt_name", "similarity_fn_name", "truncate_dim"},
}
_FIXED: dict[str, Any] = {
    "model_type": "SentenceTransformer",
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "modality_config": _PLAIN_TEXT,
}


@dataclass(frozen=True)
class EmbeddingSettings:
    cuts: bool = False
    """Whether long texts are cut, and not refused. Without a `max_length`, the tokenizer has the limit."""
    max_length: int | None = None
    lower_case: bool = False
    prompt: str = ""
    """Put before every text."""
    dimensions: int | None = None
    """How many of each vector's first values are kept."""

    @classmethod
    def read(cls, repository: Repository) -> Self:
        module, model = (_read(repository, file) for file in (_MODULE_FILE, _MODEL_FILE))
        name, prompts = model.get("default_prompt_name"), model.get("prompts") or {}
        if name is not None and name not in prompts:
            raise CheckpointError(
                f"{repository.name}/{_MODEL_FILE} has the default_prompt_name {name}, and no such prompt."
            )
        return cls(
            cuts=bool(module) or "modules.json" in repository.files,
            max_length=module.get("max_seq_length"),
            lower_case=bool(module.get("do_lower_case")),
            prompt=prompts.get(name) or "",
            dimensions=model.get("truncate_dim"),
        )


def _read(repository: Repository, file: str) -> dict[str, Any]:
    settings = repository.read_optional_json(file)
    for key, value in settings.items():
        if value and key not in _FREE[file] and value != _FIXED.get(key):
            raise CheckpointError(
                f"{repository.name}/{file} sets {key} to {json.dumps(value):.200}, which elm does not compute."
            )
    return settings
