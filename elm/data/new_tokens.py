"""Tokens that the config, or an adapter, adds to a checkpoint's tokenizer."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from pydantic import ValidationError

from elm.config.schema.model import TOKEN_ROLES, ModelConfig
from elm.errors import CheckpointError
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
