"""Read a tokenizer's files with transformers, add tokens to it, and find its chat template."""

import json
import logging
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import MappingProxyType, ModuleType
from typing import Any, NamedTuple

from elm.config.schema.model import TOKEN_ROLES
from elm.data.transformers_index import cache_transformers_index
from elm.errors import ConfigError
from elm.hub import Repository
from elm.process import owns_process

Tokenizer = Any
"""A transformers tokenizer. Naming its class would import transformers."""
END_OF_TURN = {"chatml": "<|im_end|>", "llama3": "<|eot_id|>"}
TEMPLATE_FILE = "chat_template.jinja"
VOCABULARY_FILES = {"tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt", "tekken.json"}
_STEPS = ("normalizer", "pre_tokenizer", "decoder")
_MODEL_OPTIONS = ("byte_fallback", "ignore_merges", "fuse_unk", "continuing_subword_prefix", "end_of_word_suffix")
TOKENS_FILE = "new_tokens.json"
"""A file in an adapter's folder, with the `additions` that it was trained with and its `vocab_size`."""


class Addition(NamedTuple):
    """The tokens that one config adds to a tokenizer."""

    added_tokens: tuple[str, ...]
    special_tokens: Mapping[str, str | tuple[str, ...]]

    @property
    def tokens(self) -> list[str]:
        lists = ([value] if isinstance(value, str) else value for value in self.special_tokens.values())
        return [*(token for tokens in lists for token in tokens), *self.added_tokens]

    def apply(self, tokenizer: Tokenizer) -> None:
        """Add the tokens to `tokenizer`. Special tokens get their ids first."""
        for role, value in self.special_tokens.items():
            special = {role: value} if role in TOKEN_ROLES else {"extra_special_tokens": list(value)}
            tokenizer.add_special_tokens(special, replace_extra_special_tokens=False)
        tokenizer.add_tokens([token for token in self.added_tokens if token not in tokenizer.get_added_vocab()])


class NewTokens(NamedTuple):
    """The tokens that a model has beyond its checkpoint's."""

    additions: tuple[Addition, ...] = ()
    rows: tuple[int, ...] = ()
    """The rows of the embeddings that the checkpoint lacks, or has only as padding."""
    role_ids: Mapping[str, int] = MappingProxyType({})
    """The ids of the roles that were set, by keys such as `eos_token_id`."""


def import_transformers(*, without_torch: bool = False) -> ModuleType:
    """Import transformers without its advice to install PyTorch.

    Where PyTorch is installed, `without_torch` saves the seconds of importing it, but transformers then offers no
    models for the rest of the process. It is for commands, which own their process.
    """
    hidden = without_torch and not sys.modules.keys() & {"torch", "transformers"}
    if hidden:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        with without_torch_advice():
            if "transformers" not in sys.modules and (hidden or owns_process()):
                cache_transformers_index()
            import transformers
    finally:
        if hidden:
            del sys.modules["torch"]
    return transformers


@contextmanager
def without_torch_advice() -> Iterator[None]:
    """Silence the advice to install PyTorch, which transformers logs on import and in its image processors."""

    def is_other_message(record: logging.LogRecord) -> bool:
        return not any(advice in record.getMessage() for advice in ("PyTorch was not found", "Install torchvision"))

    loggers = [logging.getLogger(name) for name in ("transformers", "transformers.utils.import_utils")]
    for logger in loggers:
        logger.addFilter(is_other_message)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_other_message)


def read_tokenizer(folder: str | Path, from_file: bool = True) -> Tokenizer:
    """Load a tokenizer. `from_file` follows all of `tokenizer.json`, where many classes take only its vocabulary."""
    transformers, file = import_transformers(), Path(folder, "tokenizer.json")
    # Where mistral-common is installed, transformers would choose its tokenizer, which has no offsets or template.
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)
    if not (from_file and file.is_file()) or type(tokenizer) is transformers.TokenizersBackend:
        return tokenizer
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is not None and _adopt_steps(backend, file):
        return tokenizer
    # An export names this class, which makes transformers follow the file too.
    settings = {"model_input_names": tokenizer.model_input_names, "padding_side": tokenizer.padding_side}
    return transformers.TokenizersBackend.from_pretrained(folder, **tokenizer.special_tokens_map, **settings)


def _adopt_steps(backend: Any, file: Path) -> bool:
    """Give the backend the file's pipeline steps. Return whether it already tokenized as the file does."""
    content = json.loads(file.read_bytes())
    empty = {"type": "WordLevel", "vocab": {}, "unk_token": ""}
    stored = type(backend).from_str(json.dumps({name: content.get(name) for name in _STEPS} | {"model": empty}))

    def splitting(owner: Any) -> list[bytes]:
        states = (step.__getstate__() for step in (owner.normalizer, owner.pre_tokenizer) if step is not None)
        return [re.sub(rb'"trim_offsets":\w+', b"", state) for state in states]

    options = [name for name in _MODEL_OPTIONS if name in content["model"] and hasattr(backend.model, name)]
    has_same_options = all(
        (getattr(backend.model, name) or None) == (content["model"][name] or None) for name in options
    )
    has_same_kind = content["model"].get("type") in (None, type(backend.model).__name__)
    is_same = has_same_kind and has_same_options and splitting(backend) == splitting(stored)
    for name in _STEPS:
        setattr(backend, name, getattr(stored, name))
    return is_same


def template_of(adapter: Repository) -> str | dict[str, str] | None:
    """Return the chat template that was saved with an adapter, which is the one that it was trained on."""
    if TEMPLATE_FILE in adapter.files:
        return read_template(str(adapter.path(TEMPLATE_FILE)))
    template = adapter.read_optional_json("tokenizer_config.json").get("chat_template")
    return {entry["name"]: entry["template"] for entry in template} if isinstance(template, list) else template


def read_template(name: str) -> str:
    bundled = Path(__file__).parent / "chat" / "templates" / f"{name.lower()}.jinja"
    path = bundled if name.lower() in END_OF_TURN else Path(name)
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(
            f"{name} is not chatml, llama3 or a Jinja file in UTF-8 that can be read.", "model.chat_template"
        ) from error
