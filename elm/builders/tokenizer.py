"""A tokenizer that is known to suit its model."""

from collections.abc import Collection
from pathlib import Path
from tempfile import TemporaryDirectory

from elm.checkpoint.writer import write_json
from elm.config import ModelConfig
from elm.data import Chat, load_tokenizer
from elm.data.portable import PortableTokenizer
from elm.errors import ConfigError
from elm.models.description import Description


def load_chat(config: ModelConfig, description: Description) -> Chat:
    tokenizer, rows = load_tokenizer(config, description.repository), description.spec.vocab_size
    # Added tokens may lie beyond the table, as Gemma 3's image token does, and do no harm until they are used.
    if set(range(rows, tokenizer.vocab_size)) - tokenizer.added_tokens_decoder.keys():
        raise ConfigError(f"has {tokenizer.vocab_size} tokens, and the model has only {rows}.", "model.tokenizer")
    return Chat(tokenizer, config.chat_template_kwargs, rows)


def resolve_portable(
    config: ModelConfig, description: Description, chat: Chat, spelled: Collection[str] = ()
) -> PortableTokenizer:
    """The tokenizer to export. One that is not the checkpoint's own is saved and read back now, before any work."""
    portable = PortableTokenizer.of(chat, spelled)
    if config.tokenizer or portable.tokenizer is not chat.tokenizer:
        with TemporaryDirectory() as scratch:
            write_json(Path(scratch, "config.json"), description.wrapper_config or description.config)
            portable.tokenizer.save_pretrained(scratch)
            portable.check_saved(Path(scratch))
    return portable
