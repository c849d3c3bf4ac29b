"""A tokenizer that is known to suit its model."""

from elm.config import ModelConfig
from elm.data import Chat, load_tokenizer
from elm.errors import ConfigError
from elm.models.description import Description


def load_chat(config: ModelConfig, description: Description) -> Chat:
    tokenizer, rows = load_tokenizer(config, description.repository), description.spec.vocab_size
    # Added tokens may lie beyond the table, as Gemma 3's image token does, and do no harm until they are used.
    if tokenizer.vocab_size > rows:
        raise ConfigError(f"has {tokenizer.vocab_size} tokens, and the model has only {rows}.", "model.tokenizer")
    return Chat(tokenizer, config.chat_template_kwargs)
