"""How a checkpoint's sentence-transformers files ask for its texts and its vectors to be treated."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from elm.data.retrieval import TextStyle
from elm.errors import CheckpointError, RequestError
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
    """Put before every text for which no other is named."""
    prompts: Mapping[str, str] = field(default_factory=dict)
    pools_prompt: bool = True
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
        poolings = [
            repository.read_json(f"{path}/config.json")
            for kind, path in listed_modules(repository)
            if kind == "Pooling"
        ]
        settings = cls(
            cuts=bool(module) or "modules.json" in repository.files,
            max_length=module.get("max_seq_length"),
            lower_case=bool(module.get("do_lower_case")),
            prompt=prompts.get(name) or "",
            prompts=prompts,
            pools_prompt=all(pooling.get("include_prompt", True) for pooling in poolings),
            dimensions=model.get("truncate_dim"),
        )
        settings.prompt_named(name)  # Refuses a default that cannot be computed.
        return settings

    def prompt_named(self, name: str | None) -> str:
        if name is not None and name not in self.prompts:
            known = f"It has {', '.join(self.prompts)}" if self.prompts else "It has none"
            raise RequestError(f"The checkpoint has no prompt named {name!r:.40}. {known}.", "prompt_name")
        prompt = self.prompt if name is None else self.prompts[name] or ""
        if prompt and not self.pools_prompt:
            raise CheckpointError("The checkpoint's pooling sets include_prompt to false, which elm does not compute.")
        return prompt

    @property
    def query_prompt(self) -> str:
        return self._first_prompt("query")

    @property
    def document_prompt(self) -> str:
        return self._first_prompt("document", "passage", "corpus")

    @property
    def style(self) -> TextStyle:
        return TextStyle(self.query_prompt, self.document_prompt, self.lower_case, self.max_length)

    def _first_prompt(self, *names: str) -> str:
        return self.prompt_named(next((name for name in names if self.prompts.get(name)), None))


def listed_modules(repository: Repository) -> list[tuple[str, str]]:
    """The class and the folder of each module, in order."""
    try:
        return [
            (each["type"].rpartition(".")[2], each["path"]) for each in repository.read_optional_json("modules.json")
        ]
    except (AttributeError, KeyError, TypeError) as error:
        raise CheckpointError(f"{repository.name}/modules.json must list modules with a type and a path.") from error


def score_activation(repository: Repository, config: Mapping[str, Any]) -> str | None:
    """The class that a cross-encoder names for its scores. Its place has changed with the library's versions."""
    named = repository.read_optional_json(_MODEL_FILE) | (config.get("sentence_transformers") or {})
    return named.get("activation_fn") or config.get("sbert_ce_default_activation_function")


def _read(repository: Repository, file: str) -> dict[str, Any]:
    settings = repository.read_optional_json(file)
    for key, value in settings.items():
        if value and key not in _FREE[file] and value != _FIXED.get(key):
            raise CheckpointError(
                f"{repository.name}/{file} sets {key} to {json.dumps(value):.200}, which elm does not compute."
            )
    return settings
