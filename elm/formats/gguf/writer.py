"""Write a model with its tokenizer, or a LoRA adapter, as one GGUF file."""

import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing
from itertools import chain
from pathlib import Path

import gguf
import numpy as np
from gguf import GGUFValueType, GGUFWriter

from elm.errors import CheckpointError
from elm.formats.gguf.architectures import GgufArchitecture
from elm.formats.gguf.blocks import encoded, stored_type
from elm.formats.gguf.checkpoint import GgufFile
from elm.formats.gguf.header import GgufHeader
from elm.formats.gguf.tensors import gguf_name, gguf_tensors, moves_columns, reordered
from elm.formats.gguf.tokenizer import GgufTokenizer
from elm.formats.hf.export import all_stop_ids, read_back_drift
from elm.formats.peft.folder import PeftAdapter
from elm.formats.peft.load import changes_to_base, load_adapter
from elm.formats.source import checked_cast
from elm.formats.tensors import fetch, with_own_factors
from elm.layers.linear import Embedding
from elm.models.base import Model
from elm.models.lora import adapted_parts


def write_gguf(
    model: Model,
    header: GgufHeader,
    tokenizer: GgufTokenizer,
    path: Path,
    kind: str,
    stop_ids: Collection[int],
    powers: Mapping[tuple[str, int | None], np.ndarray],
) -> None:
    """`powers` is an importance matrix, by a weight's path in elm and its layer. It may be empty."""
    description, spec, architecture = model.description, model.description.spec, header.architecture
    importance = {}
    for (weight, layer), power in powers.items():
        name = str(gguf_name(weight, layer, architecture))
        block = spec.blocks[layer] if layer is not None and moves_columns(name) else None
        importance[name] = reordered(name, power, block, architecture)
    writer = GGUFWriter(path, architecture.name, use_temp_file=True)
    # Tensor data is spooled until the header is known. The library would use /tmp, which is often in memory.
    with closing(writer), tempfile.TemporaryFile(dir=path.parent) as waiting:
        writer.temp_file = waiting  # type: ignore[assignment]
        writer.add_name(Path(description.checkpoint.name).name)
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind.upper()}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _add_keys(writer, architecture.name, header.keys)
        _add_keys(writer, "tokenizer.ggml", tokenizer.keys(spec.vocab_size, all_stop_ids(description, stop_ids)))
        if isinstance(template := tokenizer.tokenizer.chat_template, dict):
            template = [{"name": name, "template": text} for name, text in template.items()]
        if template:
            writer.add_chat_template(template)
        for name, tensor in chain(header.rope_tensors.items(), gguf_tensors(model, architecture)):
            stored = stored_type(name, tensor.shape, kind, spec)
            if stored == gguf.GGMLQuantizationType.F16:
                tensor = checked_cast(tensor, np.dtype(np.float16), name)
            writer.add_tensor(name, encoded(tensor, stored, importance.get(name, 1)), raw_dtype=stored)
        _finish(writer)


def _add_keys(writer: GGUFWriter, prefix: str, keys: Mapping[str, object]) -> None:
    for key, value in keys.items():
        if value != []:  # GGUF has no type for an empty array.
            value_type = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
            writer.add_key_value(f"{prefix}.{key}", value, value_type)


def _finish(writer: GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


def gguf_drift(model: Model, path: Path) -> float | None:
    """Return how far the logits of the file, as elm reads it, are from the model's."""
    return read_back_drift(model, GgufFile(str(path)))


def write_lora(model: Model, adapter: PeftAdapter, architecture: GgufArchitecture, path: Path) -> None:
    """Write the adapter in llama.cpp's format. `model` is abstract, with the adapter declared."""
    if cause := _unsupported(model, adapter):
        raise CheckpointError(f"{adapter.name} {cause}, which llama.cpp's adapters cannot. --format gguf merges it.")
    load_adapter(model, adapter)
    with closing(GGUFWriter(path, architecture.name)) as writer:
        writer.add_type("adapter")
        writer.add_string("adapter.type", "lora")
        # With this, llama.cpp does not scale by the rank. Each `lora_b` holds its own scale.
        writer.add_float32("adapter.lora.alpha", 0)
        for name, factor in _factors(with_own_factors(model), architecture):
            writer.add_tensor(name, np.ascontiguousarray(factor, np.float32))
        _finish(writer)


def _unsupported(model: Model, adapter: PeftAdapter) -> str | None:
    description = model.description
    config, source = adapter.config, adapter.weights_for(description)
    if config.get("use_dora"):
        return "uses DoRA"
    if description.tokens.rows or config.get("trainable_token_indices"):
        return "trains tokens"
    if whole := changes_to_base(source, description):
        return f"holds {whole[0]} whole"
    if description.head_copies_table or any(isinstance(part.module, Embedding) for part in adapted_parts(model)):
        return "adapts the embeddings, or an lm_head that is tied to them"
    return None


def _factors(model: Model, architecture: GgufArchitecture) -> Iterator[tuple[str, np.ndarray]]:
    for part in adapted_parts(model):
        lora = part.module.lora
        for index, layer in enumerate(part.layers or [None]):
            name = str(gguf_name(f"{part.name}.weight", layer, architecture))
            a, b = (fetch(factor.get_value(), () if layer is None else (index,)) for factor in (lora.a, lora.b))
            block = None if layer is None else model.description.spec.blocks[layer]
            if moves_columns(name):
                a = reordered(name, a, block, architecture)
            else:
                b = reordered(name, b, block, architecture)
            yield f"{name}.lora_a", a
            yield f"{name}.lora_b", lora.scale * b
