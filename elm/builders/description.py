"""From the `model` section to a description of its checkpoint, with any adapter and new tokens. No weights are read."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from elm.config import ModelConfig
from elm.data.tokenizer import Addition, NewTokens, Tokenizer
from elm.errors import ConfigError
from elm.formats.checkpoint import Checkpoint, open_checkpoint
from elm.formats.peft.folder import HEAD_FILE, PeftAdapter, table_rows_in, token_indices
from elm.formats.peft.load import untied_for
from elm.formats.tokenizer import additions_of, load_stored_tokenizer, stored_vocab_size
from elm.models.config_json import with_defaults
from elm.models.description import Description, numbered_labels
from elm.runs.checkpoint import RunStep
from elm.tasks import classifier_task, describe, task_of_adapter, tasks

_ROLES_IN_CONFIG = ("bos_token", "eos_token", "pad_token")


def describe_model(config: ModelConfig, checkpoint: Checkpoint | None = None) -> Description:
    """Describe the configured model. Labels, or an adapter with a classification head, make it a classifier."""
    checkpoint = checkpoint or open_checkpoint(config.name_or_path, config.revision)
    adapter = None if config.adapter is None else PeftAdapter(config.adapter)
    step = None if config.checkpoint is None else RunStep(config.checkpoint)
    labels = step.labels if step else ()
    count = len(labels) or config.num_labels
    task: str = config.task
    if task == "auto":
        task = (adapter and task_of_adapter(adapter)) or (classifier_task(checkpoint) if count else task)
    if count and not tasks()[task].has_labels:
        raise ConfigError(f"is {task}, which has no labels. Use sequence-classification.", "model.task")
    head = adapter.read_optional_json(HEAD_FILE) if adapter else {}
    overrides = {key: head[key] for key in ("problem_type",) if key in head} | config.config_overrides

    def described(more: dict[str, Any]) -> Description:
        return replace(describe(checkpoint, task, overrides | more), adapter=adapter, step=step)

    description = _with_new_tokens(config, described({}), described)
    if adapter is not None:
        adapter.changed_tower(description)  # It names the tensors that elm leaves out.
    if not description.task.has_labels:
        return description if adapter is None else untied_for(adapter.weights_for(description), description)
    stored = description.labels if adapter is None else adapter.labels_for(description)
    labels = labels or (numbered_labels(count) if count and count != len(stored) else stored)
    return with_labels(config, description, labels)


def with_labels(config: ModelConfig, description: Description, labels: tuple[str, ...]) -> Description:
    if config.num_labels not in (None, len(labels)):
        raise ConfigError(f"is {config.num_labels}, but the run needs {len(labels)}.", "model.num_labels")
    return replace(description, labels=labels)


def _with_new_tokens(
    config: ModelConfig, description: Description, describe: Callable[[dict[str, Any]], Description]
) -> Description:
    """Grow the vocabulary for added tokens. `describe` reads the checkpoint again, with more overrides."""
    additions = additions_of(config)
    least = _rows_of_adapter(description.adapter, description) if description.adapter else 0
    if not additions and not least:
        return description
    key = "model.added_tokens" if config.added_tokens else "model.special_tokens"
    if not description.task.reads_text:
        raise ConfigError("does nothing for a model that reads no text. Remove it.", key)
    stored = with_defaults(description.stored_config).get("vocab_size", description.spec.vocab_size)
    ids, role_ids = _number_tokens(config, description, additions, stored) if additions else (set(), {})
    if ids and not description.task.can_add_tokens:
        raise ConfigError("cannot add to this vocabulary, whose last ids all stand for timestamps.", key)
    size = max(description.spec.vocab_size, least, *(token + 1 for token in ids))
    if size != description.spec.vocab_size:
        per_layer = {} if description.spec.blocks[0].per_layer is None else {"vocab_size_per_layer_input": size}
        description = describe({"vocab_size": size} | per_layer)
    tokens = NewTokens(additions, tuple(sorted({*ids, *range(stored, size)})), role_ids)
    # Other models compute with these ids: RoBERTa counts its positions from the pad token's.
    is_decoder_only = description.spec.causal and description.spec.encoder is None
    return replace(description, tokens=tokens, config=description.config | (role_ids if is_decoder_only else {}))


def require_whole_characters(config: ModelConfig, tokenizer: Tokenizer) -> None:
    """Refuse an added token such as `é` that a byte-level vocabulary uses for a byte, as it would get that id."""
    for token in config.added_tokens:
        token_id = tokenizer.backend_tokenizer.model.token_to_id(token)
        if token_id is not None and "\ufffd" in tokenizer.decode([token_id]) and "\ufffd" not in token:
            raise ConfigError(
                f"has {token!r}, which this vocabulary uses for raw bytes. Remove it.", "model.added_tokens"
            )


def _number_tokens(
    config: ModelConfig, description: Description, additions: tuple[Addition, ...], stored_rows: int
) -> tuple[set[int], dict[str, int]]:
    """Return the ids of the tokens that are new to the model, and the ids of the special tokens that were set."""
    tokenizer = load_stored_tokenizer(config, description.checkpoint)
    known = tokenizer.get_vocab()
    for addition in additions:
        addition.apply(tokenizer)
    numbered = {token: tokenizer.convert_tokens_to_ids(token) for added in additions for token in added.tokens}
    new = {token_id for token, token_id in numbered.items() if token not in known or token_id >= stored_rows}
    roles = [role for role in _ROLES_IN_CONFIG if any(role in added.special_tokens for added in additions)]
    return new, {f"{role}_id": getattr(tokenizer, f"{role}_id") for role in roles}


def _rows_of_adapter(adapter: PeftAdapter, description: Description) -> int:
    """Return the fewest embedding rows that the adapter needs, or 0 if it has no new tokens."""
    if "embedding" not in description.family.names:
        return 0
    whole = table_rows_in(adapter.weights_for(description), description)
    if indices := [index for rows in token_indices(adapter.config).values() for index in rows]:
        return max(stored_vocab_size(adapter), whole, max(indices) + 1)
    # Larger embeddings are used only if the user sets vocab_size, as they must also name the tokenizer.
    return stored_vocab_size(adapter) or (whole if whole == description.spec.vocab_size else 0)
