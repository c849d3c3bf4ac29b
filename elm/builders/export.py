"""From a config to an exported model. Whatever would refuse the export does so before the weights load."""

from pathlib import Path

from elm.builders.backend import start_backend
from elm.builders.card import export_card
from elm.builders.description import describe_model
from elm.builders.model import resolve_model
from elm.builders.saving import new_stop_ids, tokenizer_to_save, trained_spellings
from elm.builders.tokenizer import load_chat
from elm.builders.weights import open_checkpoint
from elm.checkpoint.export import export_model, require_plain_towers
from elm.checkpoint.names import is_spare
from elm.config import ModelConfig, RunConfig
from elm.config.checkpoints import run_config_of
from elm.console import notice, warn
from elm.data.portable import PortableTokenizer
from elm.data.tokenizer import TEMPLATE_FILE, load_stored_tokenizer, template_of
from elm.errors import CheckpointError, ConfigError
from elm.files import atomic_file, atomic_folder, require_vacant
from elm.hub import Repository
from elm.models.description import Description
from elm.models.pooling import Pooling
from elm.models.quantizer import without_simulation


def export_hf(config: RunConfig, folder: Path) -> Path:
    require_vacant(folder)
    description, checkpoint = describe_model(config.model), config.model.checkpoint
    require_plain_towers(description)
    if description.task == "embedding" and description.vision is None:
        Pooling.read(description)  # It refuses modules whose weights the export would lose.
    portable, stop_ids = tokenizer_to_save(config.model, description)
    card = export_card(config, description)
    start_backend(config.sharding)
    model, packed = resolve_model(config, description).build(), True
    if checkpoint and (run := run_config_of(checkpoint)).quantization == config.quantization:
        # Written as the run writes its model/: unpacked.
        model, packed = model if run.trainer.lora else without_simulation(model), False
    export_model(model, portable.tokenizer, folder, packed=packed, stop_ids=stop_ids, portable=portable, card=card)
    return folder


def export_gguf(config: RunConfig, out: Path, kind: str) -> Path:
    """`out` is the file if it ends in .gguf, and else the folder for it."""
    from elm.checkpoint.gguf.header import Header
    from elm.checkpoint.gguf.tokenizer import GgufTokenizer
    from elm.checkpoint.gguf.writer import write_gguf

    is_file = out.suffix.lower() == ".gguf"
    if is_file:
        _require_new(out)
    else:
        require_vacant(out)
    if config.quantization is not None and config.quantization.dtype != "none":
        warn("The weights are rounded twice, by `quantization` and by --gguf-type. quantization=none avoids it.")
    description = _describe_text_model(config.model)
    header = Header.of(description)
    chat = load_chat(config.model, description)
    portable = PortableTokenizer.of(chat, trained_spellings(config.model, chat))
    tokenizer = GgufTokenizer.of(portable.tokenizer, header.architecture.name)
    stop_ids = new_stop_ids(config.model, description, chat)
    if config.loader.param_dtype == "auto" and not config.model.from_scratch:
        exact = "fp32" if config.model.checkpoint else _exact_dtype(description)
        notice(f"Chose loader.param_dtype={exact}, which does not round the stored weights.")
        config = config.model_copy(update={"loader": config.loader.model_copy(update={"param_dtype": exact})})
    start_backend(config.sharding)
    model = resolve_model(config, description).build()
    if not is_file:
        with atomic_folder(out) as draft:
            write_gguf(model, header, tokenizer, draft / f"model-{kind}.gguf", kind, stop_ids)
        return out / f"model-{kind}.gguf"
    with atomic_file(out) as draft:
        write_gguf(model, header, tokenizer, draft, kind, stop_ids)
    return out


def export_gguf_lora(config: RunConfig, out: Path) -> Path:
    """The adapter alone. The base's weights are not read."""
    from elm.checkpoint.gguf.header import Header
    from elm.checkpoint.gguf.lora import write_lora

    _require_new(out)
    if config.model.adapter is None:
        raise ConfigError("is not set, and --format gguf-lora writes it. Name a run's adapter/.", "model.adapter")
    if config.model.checkpoint is not None:
        raise ConfigError("is a run's checkpoint, and --format gguf-lora takes its adapter/.", "model.name_or_path")
    description, adapter = _describe_text_model(config.model), Repository(config.model.adapter)
    architecture = Header.of(description).architecture
    has_own_template = _has_own_template(config.model, description, adapter)
    start_backend(config.sharding)
    model = resolve_model(config, description).abstract()
    with atomic_file(out) as draft:
        write_lora(model, adapter, architecture, draft)
    if has_own_template:
        warn(f"The adapter has its own chat template. Give llama.cpp its {TEMPLATE_FILE} as --chat-template-file.")
    return out


def _exact_dtype(description: Description) -> str:
    """The narrowest type that holds the weights. Unused buffers, such as Llama 2's fp32 `inv_freq`, do not count."""
    tensors = open_checkpoint(description).tensors.items()
    stored = {info.dtype.name for name, info in tensors if len(info.shape) == 2 or not is_spare(name, description)}
    return {"bfloat16": "bf16", "float16": "fp16"}.get(stored.pop(), "fp32") if len(stored) == 1 else "fp32"


def _has_own_template(model: ModelConfig, description: Description, adapter: Repository) -> bool:
    if model.chat_template or model.tokenizer or (template := template_of(adapter)) is None:
        return False
    base = load_stored_tokenizer(model.model_copy(update={"adapter": None}), description.repository)
    return template != base.chat_template


def _require_new(file: Path) -> None:
    if file.exists():
        raise CheckpointError(f"{file} already exists. Choose another name, or remove it.")


def _describe_text_model(config: ModelConfig) -> Description:
    description = describe_model(config)
    if description.vision is not None and config.task == "auto":
        return describe_model(config.model_copy(update={"task": "causal-lm"}))
    return description
