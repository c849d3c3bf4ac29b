"""`save_pretrained`, and the tokenizer and stop tokens that it shares with `elm export`."""

from pathlib import Path

from elm.builders.migration import as_run_began
from elm.builders.origin import origin_for
from elm.builders.reading import spelled_by
from elm.builders.tokenizer import load_chat, resolve_portable
from elm.config import ModelConfig
from elm.config.runs import run_config_of
from elm.console import warn
from elm.data import Chat
from elm.data.chat.export import PortableTokenizer, rewrites_in
from elm.data.tokenizer import TEMPLATE_FILE, VOCABULARY_FILES
from elm.formats.hf.export import export_model
from elm.hub import Repository
from elm.models.base import Model
from elm.models.description import Description
from elm.outputs import require_vacant
from elm.train.run_directory import RunDirectory


def save_model(config: ModelConfig, model: Model, folder: Path) -> None:
    require_vacant(folder)
    portable, stop_ids = tokenizer_to_save(config, model.description)
    origin = origin_for(config, model)
    export_model(model, portable.tokenizer, folder, packed=False, stop_ids=stop_ids, portable=portable, origin=origin)


def tokenizer_to_save(config: ModelConfig, description: Description) -> tuple[PortableTokenizer, frozenset[int]]:
    """The tokenizer, and the ids with which the model's texts end."""
    if not (config.tokenizer or config.chat_template or VOCABULARY_FILES & description.repository.files):
        if description.task != "image-classification":
            warn(f"{config.name_or_path} has no tokenizer, so the export has none. model.tokenizer adds one.")
        return PortableTokenizer(None), frozenset()
    chat = trained_chat(config, description)
    portable = resolve_portable(config, description, chat, trained_spellings(config, chat))
    if config.checkpoint and description.labels:  # A classifier must not pad with the token that ends its texts.
        return portable, frozenset(sample.ids[-1] for sample in portable.samples)
    return portable, new_stop_ids(config, description, chat)


def trained_chat(config: ModelConfig, description: Description) -> Chat:
    """A checkpoint's tokenizer is loaded as its run loaded it."""
    if config.checkpoint is None:
        return load_chat(config, description)
    run = as_run_began(run_config_of(config.checkpoint), RunDirectory.of_checkpoint(config.checkpoint))
    return load_chat(config, description, run.trainer.conventions)


def trained_spellings(config: ModelConfig, chat: Chat) -> list[str]:
    """What training added to the chat template, such as tools: from the run's record, or its adapter's template."""
    if config.checkpoint is not None:
        return spelled_by(RunDirectory.of_checkpoint(config.checkpoint))
    if config.adapter is None or TEMPLATE_FILE not in (adapter := Repository(config.adapter)).files:
        return []
    template = adapter.path(TEMPLATE_FILE).read_text(encoding="utf-8", errors="replace")
    return [] if template == chat.tokenizer.chat_template else rewrites_in(template)


def new_stop_ids(config: ModelConfig, description: Description, chat: Chat) -> frozenset[int]:
    """Another template, or an adapter, may end replies with a token at which the checkpoint does not stop."""
    changed = config.chat_template or config.tokenizer or config.adapter or config.checkpoint
    return chat.stop_ids if changed and description.is_decoder else frozenset()
