"""Write a model and its tokenizer as one GGUF file."""

import tempfile
from collections.abc import Collection
from contextlib import closing
from itertools import chain
from pathlib import Path

import gguf
import numpy as np
from gguf import GGUFValueType, GGUFWriter

from elm.checkpoint.export import all_stop_ids
from elm.checkpoint.finite import checked_cast
from elm.checkpoint.gguf.encoding import encoded, stored_type
from elm.checkpoint.gguf.header import Header
from elm.checkpoint.gguf.source import GgufSource, StoredBytes, gguf_plan
from elm.checkpoint.gguf.tensors import gguf_tensors
from elm.checkpoint.gguf.tokenizer import GgufTokenizer
from elm.checkpoint.names import as_stored
from elm.checkpoint.read_back import drift_from
from elm.hub import Repository
from elm.models.base import Model
from elm.models.description import describe
from elm.models.quantizer import apply_plan


def write_gguf(
    model: Model, header: Header, tokenizer: GgufTokenizer, path: Path, kind: str, stop_ids: Collection[int]
) -> None:
    description, spec, architecture = model.description, model.description.spec, header.architecture
    writer = GGUFWriter(path, architecture.name, use_temp_file=True)
    # Tensor data is spooled until the header is known. The library would use /tmp, which is often in memory.
    with closing(writer), tempfile.TemporaryFile(dir=path.parent) as waiting:
        writer.temp_file = waiting  # type: ignore[assignment]
        writer.add_name(Path(description.repository.name).name)
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind.upper()}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in header.keys.items():
            value_type = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
            writer.add_key_value(f"{architecture.name}.{key}", value, value_type)
        tokenizer.write(writer, spec.vocab_size, all_stop_ids(description, stop_ids))
        for name, tensor in chain(header.rope_tensors.items(), gguf_tensors(model, architecture)):
            stored = stored_type(name, tensor.shape, kind, spec)
            if stored == gguf.GGMLQuantizationType.F16:
                tensor = checked_cast(tensor, np.dtype(np.float16), name)
            writer.add_tensor(name, encoded(tensor, stored), raw_dtype=stored)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def gguf_drift(model: Model, path: Path) -> float | None:
    """How far the file's logits are from the model's, as elm reads it."""
    repository = Repository(str(path))
    stored = StoredBytes(repository)
    written = type(model)(as_stored(describe(repository), stored), model.runtime)
    apply_plan(written, gguf_plan(written))
    return drift_from(model, written, GgufSource(written, stored))
