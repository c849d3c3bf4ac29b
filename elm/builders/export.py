"""From a config to an exported model. Whatever would refuse the export does so before the weights load."""

from dataclasses import replace
from pathlib import Path

from elm.builders.model import ModelBuilder
from elm.builders.tokenizer import load_chat
from elm.checkpoint.export import export_model
from elm.config import RunConfig
from elm.console import notice, warn
from elm.data.tokenizer import VOCABULARY_FILES
from elm.errors import CheckpointError
from elm.files import atomic_file, atomic_folder, require_vacant


def export_hf(config: RunConfig, folder: Path) -> Path:
    require_vacant(folder)
    models = ModelBuilder.of(config)
    if config.model.tokenizer or config.model.chat_template or VOCABULARY_FILES & models.description.repository.files:
        tokenizer = load_chat(config.model, models.description).tokenizer
    else:
        tokenizer = None
        warn(f"{config.model.name_or_path} has no tokenizer, so the export has none. model.tokenizer adds one.")
    drift = export_model(models.build(), tokenizer, folder)
    notice(f"Saved {folder}. Read back, its logits are within {drift:.1e} of the model's.")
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
    if config.quantization is not None:
        warn("The weights are rounded twice, by `quantization` and by --gguf-type. quantization=none avoids it.")
    models = ModelBuilder.of(config)
    check_gguf(models.description)
    tokenizer = GgufTokenizer.of(load_chat(config.model, models.description).tokenizer)
    if config.loader.param_dtype == "auto" and not config.model.from_scratch:
        # `auto` could round the weights to bf16 on their way to a finer type.
        stored = {info.dtype.name for info in models.source.tensors.values()}
        exact = "bf16" if stored == {"bfloat16"} else "fp32"
        models = replace(models, loader=config.loader.model_copy(update={"param_dtype": exact}))
    model = models.build()
    if not is_file:
        with atomic_folder(out) as draft:
            write_gguf(model, tokenizer, draft / f"model-{kind}.gguf", kind)
        return out / f"model-{kind}.gguf"
    with atomic_file(out) as draft:
        write_gguf(model, tokenizer, draft, kind)
    return out
