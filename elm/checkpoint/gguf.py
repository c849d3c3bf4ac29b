"""Write a Llama-shaped model as one GGUF file, for llama.cpp and Ollama."""

import tempfile
from collections.abc import Collection
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter

from elm.checkpoint.export import all_stop_ids
from elm.checkpoint.gguf_tokenizer import GgufTokenizer
from elm.checkpoint.tensors import model_tensors
from elm.console import notice_once
from elm.errors import CheckpointError
from elm.layers.spec import ModelSpec
from elm.models.base import Model
from elm.models.description import Description
from elm.ops.rope import Rope

_FAMILIES = ("llama", "mistral")
# These change nothing but the frequencies, which a file can carry as a tensor.
_ROPE_KINDS = ("default", "linear", "llama3")
_BLOCK_VALUES = 2**22


def check_gguf(description: Description) -> None:
    """Refuse a model that llama.cpp's Llama would compute differently."""
    mlp: Any = description.spec.blocks[0].feed_forward
    config = description.config
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope_kind = rope.get("rope_type", rope.get("type", "default"))
    if description.family.model_type not in _FAMILIES:
        cause = f"it is a {description.family.model_type} model, and elm writes only {' and '.join(_FAMILIES)}"
    elif description.task != "causal-lm":
        cause = f"its task is {description.task}"
    elif mlp.activation != "silu":
        cause = f"its activation is {mlp.activation}, and llama.cpp's Llama has silu"
    elif rope_kind not in _ROPE_KINDS:
        cause = f"its rope scaling is {rope_kind}, and elm writes only {', '.join(_ROPE_KINDS)}"
    else:
        return
    raise CheckpointError(f"{description.repository.name} cannot be written as GGUF: {cause}. Use --format hf.")


def write_gguf(model: Model, tokenizer: GgufTokenizer, path: Path, kind: str, stop_ids: Collection[int]) -> None:
    """`kind` is f16, bf16, q8_0 or q4_0."""
    description, spec = model.description, model.description.spec
    attention: Any = spec.blocks[0].mixer
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, len(spec.blocks))
    writer = GGUFWriter(path, "llama", use_temp_file=True)
    # The list of tensors precedes their data, which waits here. The library's own choice, /tmp, is often memory.
    with closing(writer), tempfile.TemporaryFile(dir=path.parent) as waiting:
        writer.temp_file = waiting  # type: ignore[assignment]
        writer.add_name(Path(description.repository.name).name)
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind.upper()}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _write_architecture(writer, spec)
        tokenizer.write(writer, spec.vocab_size, all_stop_ids(description, stop_ids))
        for source, value in model_tensors(model, rounded=False):
            name: Any = names.get_name(source, (".weight", ".bias"))
            if ".attn_q." in name or ".attn_k." in name:
                value = _interleaved(value, attention.head_size)
            stored = _stored_type(name, value.shape, kind, spec.head.tied)
            writer.add_tensor(name, _encoded(value, stored), raw_dtype=stored)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def _write_architecture(writer: GGUFWriter, spec: ModelSpec) -> None:
    attention: Any = spec.blocks[0].mixer
    mlp: Any = spec.blocks[0].feed_forward
    # llama.cpp's Llama has no sliding window, and within the window there is no difference.
    writer.add_context_length(min(spec.max_positions, attention.window or spec.max_positions))
    writer.add_block_count(len(spec.blocks))
    writer.add_vocab_size(spec.vocab_size)
    writer.add_embedding_length(spec.hidden_size)
    writer.add_feed_forward_length(mlp.size)
    writer.add_head_count(attention.heads)
    writer.add_head_count_kv(attention.kv_heads)
    writer.add_key_length(attention.head_size)
    writer.add_value_length(attention.head_size)
    writer.add_layer_norm_rms_eps(spec.norm.eps)
    writer.add_rope_dimension_count(attention.rope.size)
    writer.add_rope_freq_base(attention.rope.theta)
    slowing = Rope(attention.rope.size, attention.rope.theta).frequencies() / attention.rope.frequencies()
    if (slowing != 1).any():
        writer.add_tensor("rope_freqs.weight", slowing.astype(np.float32))


def _interleaved(value: np.ndarray, head_size: int) -> np.ndarray:
    """Hugging Face rotates feature i of a head with feature i + half. llama.cpp rotates neighbours."""
    return value.reshape(-1, 2, head_size // 2, *value.shape[1:]).swapaxes(1, 2).reshape(value.shape)


def _stored_type(name: str, shape: tuple[int, ...], kind: str, tied: bool) -> GGMLQuantizationType:
    if len(shape) == 1:
        return GGMLQuantizationType.F32
    # Four bits do far more harm in the head than anywhere else.
    is_head = name == ("token_embd.weight" if tied else "output.weight")
    wanted = GGMLQuantizationType["Q8_0" if kind == "q4_0" and is_head else kind.upper()]
    if shape[-1] % (block := gguf.GGML_QUANT_SIZES[wanted][0]):
        notice_once(f"Rows of {shape[-1]} values do not divide into blocks of {block}, so they are written as f16.")
        return GGMLQuantizationType.F16
    return wanted


def _encoded(value: np.ndarray, stored: GGMLQuantizationType) -> np.ndarray:
    pieces = np.array_split(value, 1 + value.size // _BLOCK_VALUES)
    return np.concatenate([gguf.quantize(piece.astype(np.float32), stored) for piece in pieces])
