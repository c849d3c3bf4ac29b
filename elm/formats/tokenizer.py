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
from elm.formats.checkpoint import Checkpoint, open_checkpoint

_TOKENIZER_FILES = re.compile(
    r"(config|tokenizer[^/]*|vocab|tekken|special_tokens_map|added_tokens|chat_template)\.json"
    r"|(vocab|merges)\.txt|[^/]*\.model|(chat_template|additional_chat_templates/[^/]*)\.jinja"
)


def load_tokenizer(model: ModelConfig, opened: Checkpoint | None = None, from_file: bool = True) -> Tokenizer:
    """Load the tokenizer with its added tokens. `opened` is reused if it is the checkpoint that holds the tokenizer."""
    tokenizer = load_stored_tokenizer(model, opened, from_file)
    if additions := additions_of(model):
        tokenizer = _with_additions(tokenizer, additions)
    if (end := END_OF_TURN.get((model.chat_template or "").lower())) and end not in tokenizer.get_added_vocab():
        name = model.tokenizer or model.name_or_path
        warn(f"{name} has no token {end}, so {model.chat_template}'s turn markers are tokenized as plain text.")
    return tokenizer


def _with_additions(tokenizer: Tokenizer, additions: Sequence[Addition]) -> Tokenizer:
    around = {role: getattr(tokenizer, role) for role in ("bos_token", "eos_token", "cls_token", "sep_token")}
    for addition in additions:
        addition.apply(tokenizer)
    replaced = {token for role, token in around.items() if token != getattr(tokenizer, role)}
    if replaced.isdisjoint(tokenizer.convert_ids_to_tokens(tokenizer.encode(""))):
        return tokenizer
    # The special tokens around each text are fixed when a tokenizer loads, so reload it to match an export.
    with TemporaryDirectory() as scratch:
        tokenizer.save_pretrained(scratch)
        return read_tokenizer(scratch)


def load_stored_tokenizer(model: ModelConfig, opened: Checkpoint | None = None, from_file: bool = True) -> Tokenizer:
    """Load the tokenizer with its chat template, but without added tokens."""
    template: object = read_template(model.chat_template) if model.chat_template else None
    repository = open_checkpoint(model.tokenizer or model.name_or_path, None if model.tokenizer else model.revision)
    if model.adapter and not model.tokenizer:
        adapter = Checkpoint(model.adapter)  # Not a `PeftAdapter`, which would import JAX.
        template = template if model.chat_template else template_of(adapter)
        repository = adapter if _trained_its_tokens(adapter) else repository
    if opened == repository:
        repository = opened
    # A missing vocabulary would otherwise give a tokenizer that knows its special tokens alone.
    if not VOCABULARY_FILES & repository.files:
        raise CheckpointError(f"{repository.name} has no tokenizer.json. Set model.tokenizer to one that has.")
    folder = repository.name
    if not repository.is_local:  # Given a hub id, transformers would ask the hub for each absent file in every run.
        paths = {file: repository.path(file) for file in repository.files if _TOKENIZER_FILES.fullmatch(file)}
        folder = str(paths[min(VOCABULARY_FILES & repository.files)].parent)
    try:
        tokenizer = read_tokenizer(folder, from_file)
    except Exception as error:  # The tokenizers library raises bare exceptions.
        cause = "it needs code of its own, which elm never runs" if "trust_remote_code" in str(error) else error
        raise CheckpointError(
            f"The tokenizer of {repository.name} cannot be loaded: {cause}. Set model.tokenizer to another."
        ) from error
    if template is None and "chat_template.json" in repository.files:
        # Older multimodal checkpoints keep their template in the processor's file. The tokenizer's is the text model's.
        config = {} if TEMPLATE_FILE in repository.files else repository.read_optional_json("config.json")
        if tokenizer.chat_template is None or "vision_config" in config:
            template = repository.read_json("chat_template.json").get("chat_template")
    if template is not None:
        tokenizer.chat_template = template
    return tokenizer


def additions_of(model: ModelConfig) -> tuple[Addition, ...]:
    """Return the adapter's added tokens, followed by the config's."""
    stored = _stored_additions(Checkpoint(model.adapter)) if model.adapter else ()
    configured = Addition(model.added_tokens, model.special_tokens)
    return (*stored, configured) if configured.tokens and configured not in stored[-1:] else stored


def stored_vocab_size(adapter: Checkpoint) -> int:
    size = adapter.read_optional_json(TOKENS_FILE).get("vocab_size", 0)
    if not isinstance(size, int):
        raise CheckpointError(f"{adapter.name}/{TOKENS_FILE} needs a whole number for vocab_size.")
    return size


def _stored_additions(adapter: Checkpoint) -> tuple[Addition, ...]:
    stored = adapter.read_optional_json(TOKENS_FILE)
    try:
        additions = stored.get("additions", ())
        checked = [ModelConfig.model_validate({**entry, "name_or_path": adapter.name}) for entry in additions]
    except (AttributeError, TypeError, ValidationError) as error:
        raise CheckpointError(f"{adapter.name}/{TOKENS_FILE} is damaged: {error}") from error
    return tuple(Addition(section.added_tokens, section.special_tokens) for section in checked)


def _trained_its_tokens(adapter: Checkpoint) -> bool:
    """Whether PEFT saved it with trained rows. Only the tokenizer beside it then tells which tokens they are for."""
    config = adapter.read_optional_json("adapter_config.json")
    has_rows = isinstance(config, dict) and bool(config.get("trainable_token_indices"))
    return has_rows and TOKENS_FILE not in adapter.files and bool(VOCABULARY_FILES & adapter.files)
