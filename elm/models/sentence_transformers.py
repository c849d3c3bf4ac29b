"""Read a checkpoint's sentence-transformers files: its prompts, its length limit and its modules."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

from tokenizers import normalizers

from elm.data.tokenizer import Tokenizer, template_of
from elm.errors import CheckpointError, RequestError
from elm.hub import Repository

_MODULE_FILE, _MODEL_FILE = "sentence_bert_config.json", "config_sentence_transformers.json"
_PLAIN_TEXT = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
# `_FREE` has each file's keys that may have any value. `_FIXED` has the one value that elm supports for others.
_FREE = {
    _MODULE_FILE: {"max_seq_length", "do_lower_case", "unpad_inputs"},
    _MODEL_FILE: {"__version__", "prompts", "default_prompt_name", "similarity_fn_name", "truncate_dim"},
}
WEIGHTS_FILE = "model.safetensors"
_ACTIVATIONS = {"Identity": None, "Tanh": "tanh", "ReLU": "relu", "GELU": "gelu", "SiLU": "silu"}
_DENSE_KEYS = {"in_features", "out_features", "bias", "activation_function"}
_DENSE_FIXED = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")
_PROCESSING = "processing_kwargs"
_CROSS_ENCODER_KEYS = {
    *_FREE[_MODULE_FILE],
    *_FREE[_MODEL_FILE],
    *("model_type", "activation_fn", "keep_in_fp32_modules"),
    *("transformer_task", "module_output_name", "modality_config", _PROCESSING),
}
_FIXED = {
    "model_type": "SentenceTransformer",
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "modality_config": _PLAIN_TEXT,
}


@dataclass(frozen=True)
class EmbeddingSettings:
    cuts: bool = False
    """Whether long texts are truncated rather than refused. Without a `max_length`, the tokenizer has the limit."""
    max_length: int | None = None
    lower_case: bool = False
    prompt: str = ""
    """The prefix of every text for which no prompt is named."""
    prompts: Mapping[str, str] = field(default_factory=dict)
    pools_prompt: bool = True
    dimensions: int | None = None
    """Embeddings are truncated to this size."""

    @classmethod
    def read(cls, repository: Repository) -> Self:
        module, model = (
            _checked(repository.read_optional_json(file), f"{repository.name}/{file}", keys, _FIXED)
            for file, keys in _FREE.items()
        )
        name, prompts = _prompts(repository, model)
        folders = [folder for kind, folder in listed_modules(repository) if kind == "Pooling"]
        poolings = [repository.read_json(f"{folder}/config.json") for folder in folders]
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

    def _first_prompt(self, *names: str) -> str:
        return self.prompt_named(next((name for name in names if self.prompts.get(name)), None))


@dataclass(frozen=True)
class PairSettings:
    """How a cross-encoder reads a query with a document."""

    prompt: str = ""
    max_length: int | None = None
    lower_case: bool = False
    is_saved: bool = False
    """Whether sentence-transformers saved the checkpoint."""
    uses_template: bool | None = None
    """With None, the chat template is used if it renders the roles `query` and `document`."""
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, repository: Repository) -> Self:
        model, modules = repository.read_optional_json(_MODEL_FILE), listed_modules(repository)
        if model.get("model_type", "CrossEncoder") != "CrossEncoder" or "Pooling" in dict(modules):
            return cls()  # An embedder's files, beside a classifier that was trained from it.
        module = repository.read_optional_json(_MODULE_FILE)
        processing = dict(module.get(_PROCESSING) or {})
        template_kwargs = processing.pop("chat_template", {})
        unknown = [key for key, value in (module | model).items() if value and key not in _CROSS_ENCODER_KEYS]
        unknown += [f"{_PROCESSING}.{key}" for key, value in processing.items() if value]
        unknown += [f"a {kind} module" for kind, _ in modules if kind not in ("Transformer", "LogitScore")]
        if unknown:
            raise CheckpointError(f"The cross-encoder {repository.name} has {unknown[0]}, which elm does not compute.")
        name, prompts = _prompts(repository, model)
        return cls(
            prompt=prompts.get(name) or "",
            max_length=module.get("max_seq_length"),
            lower_case=bool(module.get("do_lower_case")),
            is_saved=bool(modules),
            uses_template="message" in (module.get("modality_config") or {}) if modules else None,
            template_kwargs=template_kwargs,
        )


@dataclass(frozen=True)
class DenseSpec:
    folder: str
    in_features: int
    out_features: int
    bias: bool
    activation: str | None


def read_dense(repository: Repository) -> tuple[DenseSpec, ...]:
    return tuple(_read_dense(repository, folder) for kind, folder in listed_modules(repository) if kind == "Dense")


def readable_dense(repository: Repository) -> tuple[DenseSpec, ...]:
    """Return no modules if one is invalid. Hidden states do not need them, so only pooling reports the error."""
    with suppress(CheckpointError):
        return read_dense(repository)
    return ()


def _read_dense(repository: Repository, folder: str) -> DenseSpec:
    # An export writes to this folder too.
    if not re.fullmatch(r"[\w-]+", folder):
        raise CheckpointError(
            f"{repository.name}/modules.json has a Dense module at {folder!r}, which is not a folder name."
        )
    place = f"{repository.name}/{folder}"
    if f"{folder}/{WEIGHTS_FILE}" not in repository.files:
        raise CheckpointError(
            f"{place} has no {WEIGHTS_FILE} for its Dense module. Pickled weights can run code when opened: "
            "convert them to safetensors."
        )
    config = _checked(repository.read_json(f"{folder}/config.json"), f"{place}/config.json", _DENSE_KEYS, _DENSE_FIXED)
    function = str(config.get("activation_function", "torch.nn.Tanh"))
    if (name := function.rpartition(".")[2]) not in _ACTIVATIONS or not function.startswith("torch."):
        raise CheckpointError(f"{place} has the activation {function}. elm computes {', '.join(_ACTIVATIONS)}.")
    if missing := sorted({"in_features", "out_features"} - config.keys()):
        raise CheckpointError(f"{place}/config.json lacks the key {missing[0]}.")
    return DenseSpec(
        folder, config["in_features"], config["out_features"], config.get("bias", True), _ACTIVATIONS[name]
    )


def is_causal_reranker(repository: Repository) -> bool:
    """Whether a causal model scores pairs: its modules say so, or its chat template has their roles and no user."""
    if "LogitScore" in dict(listed_modules(repository)):
        return True
    roles = set(re.findall(r"""["'](query|document|user)["']""", template := str(template_of(repository))))
    return roles == {"query", "document"} and "role" in template


def reranker_files(repository: Repository, *, is_causal: bool) -> dict[str, Any]:
    """Return the JSON files that a reranker's export needs to give the same scores. Other models have none."""
    modules = dict(listed_modules(repository))
    if "Pooling" in modules or not modules or ("LogitScore" in modules) != is_causal:
        return {}
    names = {"modules.json", _MODULE_FILE, _MODEL_FILE, f"{modules.get('LogitScore')}/config.json"}
    return {name: repository.read_json(name) for name in names & repository.files}


def score_tokens(repository: Repository, tokenizer: Tokenizer) -> tuple[int, ...]:
    """Return one or two tokens. A causal reranker's score is the first's logit, minus that of any second."""
    tokens = tuple(tokenizer.backend_tokenizer.token_to_id(word) for word in ("yes", "no"))
    if (folder := dict(listed_modules(repository)).get("LogitScore")) is not None:
        config = repository.read_json(f"{folder}/config.json")
        true, false = config.get("true_token_id"), config.get("false_token_id")
        tokens = (true,) if false is None else (true, false)
    if not all(isinstance(token, int) and 0 <= token < len(tokenizer) for token in tokens):
        raise CheckpointError(
            f"The reranker {repository.name} needs a LogitScore module with a true_token_id, or the tokens yes and no."
        )
    return tokens


def add_lower_casing(tokenizer: Tokenizer) -> None:
    """Lower-case texts with a normalizer, which leaves special tokens such as `[SEP]` as they are."""
    backend = tokenizer.backend_tokenizer
    present, is_sequence = backend.normalizer, isinstance(backend.normalizer, normalizers.Sequence)
    others = [] if present is None else list(present) if is_sequence else [present]
    if not any(isinstance(normalizer, normalizers.Lowercase) for normalizer in others):
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *others])


def listed_modules(repository: Repository) -> list[tuple[str, str]]:
    """Return the class and the folder of each module, in order."""
    try:
        modules = repository.read_optional_json("modules.json")
        return [(module["type"].rpartition(".")[2], module["path"]) for module in modules]
    except (AttributeError, KeyError, TypeError) as error:
        raise CheckpointError(f"{repository.name}/modules.json must list modules with a type and a path.") from error


def score_activation(repository: Repository, config: Mapping[str, Any]) -> str | None:
    """Return the activation class that a cross-encoder names for its scores. Its key depends on the version."""
    named = repository.read_optional_json(_MODEL_FILE) | (config.get("sentence_transformers") or {})
    return named.get("activation_fn") or config.get("sbert_ce_default_activation_function")


def _prompts(repository: Repository, model: Mapping[str, Any]) -> tuple[Any, dict[str, str]]:
    """Return the default prompt's name, and all prompts."""
    name, prompts = model.get("default_prompt_name"), model.get("prompts") or {}
    if name is not None and name not in prompts:
        raise CheckpointError(
            f"{repository.name}/{_MODEL_FILE} has the default_prompt_name {name}, but no such prompt."
        )
    return name, prompts


def _checked(settings: dict[str, Any], file: str, free: set[str], fixed: Mapping[str, object]) -> dict[str, Any]:
    """Return `settings`, unless a key outside `free` is set to another value than its `fixed` one."""
    for key, value in settings.items():
        if value and key not in free and value != fixed.get(key):
            raise CheckpointError(f"{file} sets {key} to {json.dumps(value):.200}, which elm does not compute.")
    return settings
