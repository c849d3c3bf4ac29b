"""A tokenizer that is known to suit its model."""

from collections.abc import Collection
from pathlib import Path
from tempfile import TemporaryDirectory

from elm.config import ModelConfig
from elm.config.conventions import Conventions
from elm.data import Chat, load_tokenizer
from elm.data.chat.export import PortableTokenizer
from elm.data.labelled_images import NoText
from elm.data.media.images import ImageReader
from elm.errors import ConfigError
from elm.formats.hf.writer import write_json
from elm.models.description import Description


def load_chat(config: ModelConfig, description: Description, conventions: Conventions | None = None) -> Chat:
    """`conventions` are those of a stored run."""
    if description.task == "image-classification":
        assert description.vision is not None
        for key in ("tokenizer", "chat_template", "chat_template_kwargs"):
            if getattr(config, key):
                raise ConfigError("does nothing for a model that reads no text. Remove it.", f"model.{key}")
        reader = ImageReader(description.vision.form, None, description.repository, config.processor_overrides)
        return NoText(None, images=reader, max_positions=description.spec.max_positions)
    from_file = conventions is None or conventions.tokenizer_from_file
    tokenizer, rows = load_tokenizer(config, description.repository, from_file), description.spec.vocab_size
    # Added tokens may lie beyond the table, as Gemma 3's image token does, and do no harm until they are used.
    if set(range(rows, tokenizer.vocab_size)) - tokenizer.added_tokens_decoder.keys():
        raise ConfigError(f"has {tokenizer.vocab_size} tokens, and the model has only {rows}.", "model.tokenizer")
    images = None
    if description.vision is not None:
        images = ImageReader(description.vision.form, tokenizer, description.repository, config.processor_overrides)
    elif config.processor_overrides and not description.reads_media:
        raise ConfigError(f"does nothing for the task {description.task}. Remove it.", "model.processor_overrides")
    return Chat(tokenizer, config.chat_template_kwargs, rows, images, description.spec.max_positions)


def resolve_portable(
    config: ModelConfig, description: Description, chat: Chat, spelled: Collection[str] = ()
) -> PortableTokenizer:
    """The tokenizer to export. One that is not the checkpoint's own is saved and read back now, before any work."""
    portable = PortableTokenizer.of(chat, spelled)
    if config.tokenizer or description.tokens.additions or portable.tokenizer is not chat.tokenizer:
        with TemporaryDirectory() as scratch:
            write_json(Path(scratch, "config.json"), description.wrapper_config or description.config)
            portable.tokenizer.save_pretrained(scratch)
            portable.check_saved(Path(scratch))
    return portable
