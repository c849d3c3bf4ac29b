"""Write an adapter as the GGUF file that llama.cpp's `--lora` takes."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
from gguf import GGUFWriter

from elm.checkpoint.adapted_base import changes_to_base
from elm.checkpoint.adapter_folder import open_adapter_for
from elm.checkpoint.adapter_load import load_adapter
from elm.checkpoint.effective import fetch
from elm.checkpoint.gguf.architectures import Architecture
from elm.checkpoint.gguf.tensors import gguf_name, moves_columns, reordered
from elm.checkpoint.tensors import with_own_factors
from elm.errors import CheckpointError
from elm.hub import Repository
from elm.layers.linear import Embedding
from elm.models.base import Model
from elm.models.lora import adapted_parts


def write_lora(model: Model, adapter: Repository, architecture: Architecture, path: Path) -> None:
    """`model` is abstract, with the adapter declared."""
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
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def _unsupported(model: Model, adapter: Repository) -> str | None:
    description = model.description
    config, source = open_adapter_for(adapter, description)
    if config.get("use_dora"):
        return "uses DoRA"
    if description.tokens.rows or config.get("trainable_token_indices"):
        return "trains tokens"
    if whole := changes_to_base(source, description):
        return f"holds {whole[0]} whole"
    if description.head_copies_table or any(isinstance(part.module, Embedding) for part in adapted_parts(model)):
        return "adapts the token table, or a head that is tied to it"
    return None


def _factors(model: Model, architecture: Architecture) -> Iterator[tuple[str, np.ndarray]]:
    for part in adapted_parts(model):
        lora = part.module.lora
        for at, layer in enumerate(part.layers or [None]):
            name = str(gguf_name(f"{part.name}.weight", layer, architecture))
            a, b = (fetch(factor.get_value(), () if layer is None else (at,)) for factor in (lora.a, lora.b))
            block = None if layer is None else model.description.spec.blocks[layer]
            if moves_columns(name):
                a = reordered(name, a, block, architecture)
            else:
                b = reordered(name, b, block, architecture)
            yield f"{name}.lora_a", a
            yield f"{name}.lora_b", lora.scale * b
