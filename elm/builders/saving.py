"""`save_pretrained`, for a model that is loaded."""

from pathlib import Path

from elm.builders.tokenizer import load_chat, resolve_portable
from elm.checkpoint.export import export_model
from elm.config import ModelConfig
from elm.console import warn
from elm.data.portable import PortableTokenizer
from elm.data.tokenizer import VOCABULARY_FILES
from elm.files import require_vacant
from elm.models.base import Model


def save_model(config: ModelConfig, model: Model, folder: Path) -> None:
    require_vacant(folder)
    description, portable, stop_ids = model.description, PortableTokenizer(None), frozenset[int]()
    if config.tokenizer or VOCABULARY_FILES & description.repository.files:
        chat = load_chat(config, description)
        portable = resolve_portable(config, description, chat)
        # Another template, or an adapter, may end replies with a token at which the checkpoint does not stop.
        if description.is_decoder and (config.chat_template or config.tokenizer or config.adapter):
            stop_ids = chat.stop_ids
    elif description.task != "image-classification":
        warn(f"{config.name_or_path} has no tokenizer, so {folder} gets none. model.tokenizer adds one.")
    export_model(model, portable.tokenizer, folder, packed=False, stop_ids=stop_ids, portable=portable)
