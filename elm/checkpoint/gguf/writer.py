"""Write a model and its tokenizer as one GGUF file."""

import tempfile
from collections.abc import Collection
from contextlib import closing
from itertools import chain
from pathlib import Path

import gguf
from gguf import GGUFValueType, GGUFWriter

from elm.checkpoint.export import all_stop_ids
from elm.checkpoint.gguf.encoding import encoded, stored_type
from elm.checkpoint.gguf.header import Header
from elm.checkpoint.gguf.tensors import gguf_tensors
from elm.checkpoint.gguf.tokenizer import GgufTokenizer
from elm.models.base import Model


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
            writer.add_tensor(name, encoded(tensor, stored), raw_dtype=stored)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
