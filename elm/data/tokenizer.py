"""Loading a checkpoint's tokenizer, with the chat template that the config asks for."""

import json
import logging
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from types import MappingProxyType, ModuleType
from typing import Any, NamedTuple

from pydantic import ValidationError

from elm.config.schema.model import TOKEN_ROLES, ModelConfig
from elm.console import warn
from elm.errors import CheckpointError, ConfigError
from elm.hub import Repository

TOKENS_FILE = "new_tokens.json"
"""In an adapter's folder: the `additions` that it was trained with, and its `vocab_size`."""


class Addition(NamedTuple):
    added_tokens: tuple[str, ...]
    special_tokens: Mapping[str, str | tuple[str, ...]]

    @property
    def tokens(self) -> list[str]:
        lists = ([value] if isinstance(value, str) else value for value in self.special_tokens.values())
        return [*(token for tokens in lists for token in tokens), *self.added_tokens]

    def apply(self, tokenizer: Any) -> None:
        """Special tokens are numbered first."""
        for role, value in self.special_tokens.items():
            own = {role: value} if role in TOKEN_ROLES else {"extra_special_tokens": list(value)}
            tokenizer.add_special_tokens(own, replace_extra_special_tokens=False)
        tokenizer.add_tokens([token for token in self.added_tokens if token not in tokenizer.get_added_vocab()])


class NewTokens(NamedTuple):
    """What a model's description knows of them."""

    additions: tuple[Addition, ...] = ()
    rows: tuple[int, ...] = ()
    """The rows of the token table that the checkpoint lacks, or has only as padding."""
    role_ids: Mapping[str, int] = MappingProxyType({})
    """The ids of the roles that were set, by keys such as `eos_token_id`."""


def additions_of(model: ModelConfig) -> tuple[Addition, ...]:
    """An adapter's, and then the config's."""
    stored = _stored_additions(Repository(model.adapter)) if model.adapter else ()
    own = Addition(model.added_tokens, model.special_tokens)
    return (*stored, own) if own.tokens and own not in stored[-1:] else stored


def stored_vocab_size(adapter: Repository) -> int:
    size = adapter.read_optional_json(TOKENS_FILE).get("vocab_size", 0)
    if not isinstance(size, int):
        raise CheckpointError(f"{adapter.name}/{TOKENS_FILE} needs a whole number for vocab_size.")
    return size


def _stored_additions(adapter: Repository) -> tuple[Addition, ...]:
    stored = adapter.read_optional_json(TOKENS_FILE)
    try:
        checked = [
            ModelConfig.model_validate({**each, "name_or_path": adapter.name}) for each in stored.get("additions", ())
        ]
    except (AttributeError, TypeError, ValidationError) as error:
        raise CheckpointError(f"{adapter.name}/{TOKENS_FILE} is damaged: {error}") from error
    return tuple(Addition(each.added_tokens, each.special_tokens) for each in checked)


Tokenizer = Any
"""A transformers tokenizer. Naming its class would import transformers."""

END_OF_TURN = {"chatml": "<|im_end|>", "llama3": "<|eot_id|>"}
TEMPLATE_FILE = "chat_template.jinja"
VOCABULARY_FILES = {"tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt", "tekken.json"}
_STEPS = ("normalizer", "pre_tokenizer", "decoder")
_MODEL_OPTIONS = ("byte_fallback", "ignore_merges", "fuse_unk", "continuing_subword_prefix", "end_of_word_suffix")
_ITS_FILES = re.compile(
    r"(config|tokenizer[^/]*|vocab|tekken|special_tokens_map|added_tokens|chat_template)\.json"
    r"|(vocab|merges)\.txt|[^/]*\.model|(chat_template|additional_chat_templates/[^/]*)\.jinja"
)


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
            import transformers
    finally:
        if hidden:
            del sys.modules["torch"]
    return transformers


@contextmanager
def without_torch_advice() -> Iterator[None]:
    """transformers gives it on import, and its image processors give more."""

    def is_news(record: logging.LogRecord) -> bool:
        return not any(advice in record.getMessage() for advice in ("PyTorch was not found", "Install torchvision"))

    loggers = [logging.getLogger(name) for name in ("transformers", "transformers.utils.import_utils")]
    for logger in loggers:
        logger.addFilter(is_news)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_news)


def load_tokenizer(model: ModelConfig, opened: Repository | None = None, from_file: bool = True) -> Tokenizer:
    """If `opened` is the tokenizer's repository, the hub is not asked about it again."""
    tokenizer = load_stored_tokenizer(model, opened, from_file)
    if additions := additions_of(model):
        tokenizer = with_additions(tokenizer, additions)
    if (end := END_OF_TURN.get((model.chat_template or "").lower())) and end not in tokenizer.get_added_vocab():
        name = model.tokenizer or model.name_or_path
        warn(f"{name} has no token {end}, so {model.chat_template}'s turn markers are spelled out as text.")
    return tokenizer


def with_additions(tokenizer: Tokenizer, additions: Sequence[Addition]) -> Tokenizer:
    around = {role: getattr(tokenizer, role) for role in ("bos_token", "eos_token", "cls_token", "sep_token")}
    for addition in additions:
        addition.apply(tokenizer)
    replaced = {token for role, token in around.items() if token != getattr(tokenizer, role)}
    if replaced.isdisjoint(tokenizer.convert_ids_to_tokens(tokenizer.encode(""))):
        return tokenizer
    # What goes around each text is settled when a tokenizer loads, so an export would differ from this one.
    with TemporaryDirectory() as scratch:
        tokenizer.save_pretrained(scratch)
        return read_tokenizer(scratch)


def load_stored_tokenizer(model: ModelConfig, opened: Repository | None = None, from_file: bool = True) -> Tokenizer:
    """Before any tokens are added."""
    template = _read_template(model.chat_template) if model.chat_template else None
    if model.adapter and not (model.chat_template or model.tokenizer):
        template = template_of(Repository(model.adapter))
    from elm.formats.checkpoint import open_checkpoint

    repository: Repository = open_checkpoint(
        model.tokenizer or model.name_or_path, None if model.tokenizer else model.revision
    )
    if model.adapter and not model.tokenizer and _trained_its_tokens(adapter := Repository(model.adapter)):
        repository = adapter
    if opened == repository:
        repository = opened
    # A missing vocabulary would otherwise give a tokenizer that knows its special tokens alone.
    if not VOCABULARY_FILES & repository.files:
        raise CheckpointError(f"{repository.name} has no tokenizer.json. Set model.tokenizer to one that has.")
    folder = repository.name if repository.is_local else _download(repository)
    try:
        tokenizer = read_tokenizer(folder, from_file)
    except Exception as error:  # The tokenizers library raises bare exceptions.
        cause = "it needs code of its own, which elm never runs" if "trust_remote_code" in str(error) else error
        raise CheckpointError(
            f"The tokenizer of {repository.name} cannot be loaded: {cause}. Set model.tokenizer to another."
        ) from error
    if template is None and (tokenizer.chat_template is None or _has_template_for_images(repository)):
        # Some multimodal checkpoints keep theirs only in the processor's file.
        template = repository.read_optional_json("chat_template.json").get("chat_template")
    if template is not None:
        tokenizer.chat_template = template
    return tokenizer


def _trained_its_tokens(adapter: Repository) -> bool:
    """Only the tokenizer beside an adapter of PEFT's tells which tokens its trained rows are for."""
    config = adapter.read_optional_json("adapter_config.json")
    has_rows = isinstance(config, dict) and bool(config.get("trainable_token_indices"))
    return has_rows and TOKENS_FILE not in adapter.files and bool(VOCABULARY_FILES & adapter.files)


def _has_template_for_images(repository: Repository) -> bool:
    """The tokenizer's own may then be that of the text model."""
    is_older = "chat_template.json" in repository.files and TEMPLATE_FILE not in repository.files
    return is_older and "vision_config" in repository.read_optional_json("config.json")


def read_tokenizer(folder: str | Path, from_file: bool = True) -> Tokenizer:
    """With `from_file`, `tokenizer.json` decides. Many of transformers' classes take only its vocabulary."""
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
    """Give the backend the file's steps, and return whether it gave the file's ids without them."""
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


def _download(repository: Repository) -> str:
    """Given a hub id, transformers would ask the hub for each file that is not there, in every run."""
    paths = {file: repository.path(file) for file in repository.files if _ITS_FILES.fullmatch(file)}
    return str(paths[min(VOCABULARY_FILES & repository.files)].parent)


def template_of(adapter: Repository) -> Any:
    """The template that an adapter was saved with, if any, is the one that it was trained on."""
    if TEMPLATE_FILE in adapter.files:
        return _read_template(str(adapter.path(TEMPLATE_FILE)))
    template = adapter.read_optional_json("tokenizer_config.json").get("chat_template")
    return {each["name"]: each["template"] for each in template} if isinstance(template, list) else template


def _read_template(name: str) -> str:
    bundled = Path(__file__).parent / "chat" / "templates" / f"{name.lower()}.jinja"
    path = bundled if name.lower() in END_OF_TURN else Path(name)
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(
            f"{name} is not chatml, llama3 or a Jinja file in UTF-8 that can be read.", "model.chat_template"
        ) from error
