"""A checkpoint's tokenizer, with the chat template and the new tokens that the config or an adapter asks for."""

import re
from collections.abc import Sequence
from tempfile import TemporaryDirectory

from pydantic import ValidationError

from elm.config import ModelConfig
from elm.console import warn
from elm.data.tokenizer import (
    END_OF_TURN,
    TEMPLATE_FILE,
    TOKENS_FILE,
    VOCABULARY_FILES,
    Addition,
    Tokenizer,
    read_template,
    read_tokenizer,
    template_of,
)
from elm.errors import CheckpointError
from elm.formats.checkpoint import open_checkpoint
from elm.hub import Repository

_ITS_FILES = re.compile(
    r"(config|tokenizer[^/]*|vocab|tekken|special_tokens_map|added_tokens|chat_template)\.json"
    r"|(vocab|merges)\.txt|[^/]*\.model|(chat_template|additional_chat_templates/[^/]*)\.jinja"
)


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
    template = read_template(model.chat_template) if model.chat_template else None
    if model.adapter and not (model.chat_template or model.tokenizer):
        template = template_of(Repository(model.adapter))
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


def _trained_its_tokens(adapter: Repository) -> bool:
    """Only the tokenizer beside an adapter of PEFT's tells which tokens its trained rows are for."""
    config = adapter.read_optional_json("adapter_config.json")
    has_rows = isinstance(config, dict) and bool(config.get("trainable_token_indices"))
    return has_rows and TOKENS_FILE not in adapter.files and bool(VOCABULARY_FILES & adapter.files)


def _has_template_for_images(repository: Repository) -> bool:
    """The tokenizer's own may then be that of the text model."""
    is_older = "chat_template.json" in repository.files and TEMPLATE_FILE not in repository.files
    return is_older and "vision_config" in repository.read_optional_json("config.json")


def _download(repository: Repository) -> str:
    """Given a hub id, transformers would ask the hub for each file that is not there, in every run."""
    paths = {file: repository.path(file) for file in repository.files if _ITS_FILES.fullmatch(file)}
    return str(paths[min(VOCABULARY_FILES & repository.files)].parent)
