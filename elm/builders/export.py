"""From a config to an exported model. Whatever would refuse the export does so before the weights load."""

from pathlib import Path

from elm.builders.backend import start_backend
from elm.builders.description import describe_model
from elm.builders.model import open_checkpoint, resolve_model
from elm.builders.tokenizer import load_chat
from elm.checkpoint.export import export_model
from elm.config import ModelConfig, RunConfig
from elm.console import warn
from elm.data import Chat
from elm.data.tokenizer import VOCABULARY_FILES
from elm.errors import CheckpointError
from elm.files import atomic_file, atomic_folder, require_vacant
from elm.models.description import Description
from elm.models.pooling import Pooling


def export_hf(config: RunConfig, folder: Path) -> Path:
    require_vacant(folder)
    description = describe_model(config.model)
    if description.task == "embedding":
        Pooling.read(description)  # It refuses modules whose weights the export would lose.
    if config.model.tokenizer or config.model.chat_template or VOCABULARY_FILES & description.repository.files:
        chat = load_chat(config.model, description)
        tokenizer, stop_ids = chat.tokenizer, _new_stop_ids(config.model, description, chat)
    else:
        tokenizer, stop_ids = None, frozenset()
        warn(f"{config.model.name_or_path} has no tokenizer, so the export has none. model.tokenizer adds one.")
    start_backend(config.sharding)
    export_model(resolve_model(config, description).build(), tokenizer, folder, stop_ids=stop_ids)
    return folder


def export_gguf(config: RunConfig, out: Path, kind: str) -> Path:
    """`out` is the file if it ends in .gguf, and else the folder for it."""
    from elm.checkpoint.gguf import check_gguf, write_gguf
    from elm.checkpoint.gguf_tokenizer import GgufTokenizer

    is_file = out.suffix.lower() == ".gguf"
    if not is_file:
        require_vacant(out)
    elif out.exists():
        raise CheckpointError(f"{out} already exists. Choose another name, or remove it.")
    if config.quantization is not None and config.quantization.dtype != "none":
        warn("The weights are rounded twice, by `quantization` and by --gguf-type. quantization=none avoids it.")
    description = describe_model(config.model)
    check_gguf(description)
    chat = load_chat(config.model, description)
    tokenizer, stop_ids = GgufTokenizer.of(chat.tokenizer), _new_stop_ids(config.model, description, chat)
    if config.loader.param_dtype == "auto" and not config.model.from_scratch:
        # `auto` could round the weights to bf16 on their way to a finer type.
        stored = {info.dtype.name for info in open_checkpoint(description).tensors.values()}
        exact = "bf16" if stored == {"bfloat16"} else "fp32"
        config = config.model_copy(update={"loader": config.loader.model_copy(update={"param_dtype": exact})})
    start_backend(config.sharding)
    model = resolve_model(config, description).build()
    if not is_file:
        with atomic_folder(out) as draft:
            write_gguf(model, tokenizer, draft / f"model-{kind}.gguf", kind, stop_ids)
        return out / f"model-{kind}.gguf"
    with atomic_file(out) as draft:
        write_gguf(model, tokenizer, draft, kind, stop_ids)
    return out


def _new_stop_ids(model: ModelConfig, description: Description, chat: Chat) -> frozenset[int]:
    """Another template, or an adapter, may end replies with a token at which the checkpoint does not stop."""
    changed = model.chat_template or model.tokenizer or model.adapter
    return chat.stop_ids if changed and description.task == "causal-lm" else frozenset()
