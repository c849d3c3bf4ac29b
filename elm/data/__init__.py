"""Datasets as batches of tokens: readers, chat templates, row encoders, the token cache and packing."""

from elm.data.batches import Batch, Batches
from elm.data.chat.template import Chat
from elm.data.encoders import SFT, Example, RowEncoder
from elm.data.loading import Datasets, load_datasets, perplexity_windows
from elm.data.tokenizer import import_transformers
from elm.data.tokens import Tokens

__all__ = [
    "SFT",
    "Batch",
    "Batches",
    "Chat",
    "Datasets",
    "Example",
    "RowEncoder",
    "Tokens",
    "import_transformers",
    "load_datasets",
    "perplexity_windows",
]
