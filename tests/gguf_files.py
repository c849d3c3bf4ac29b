"""GGUF files as other tools write them, made from one of elm's exports with the `gguf` library alone."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from elm.cli import main

# Where a type's blocks have their fp16 scales.
HALVES = {"Q4_1": (0, 2), "Q5_1": (0, 2), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,), "Q2_K": (80, 82)}


def exported(model, file, *words):
    assert main(["export", str(model), "--out", str(file), *words]) == 0
    return file


def rewritten(file, out, keys=None, change=None, **options):
    """A key that is set to None is left out. `change` edits the tensors, which are pairs of an array and a type."""
    reader, keys = gguf.GGUFReader(file), keys or {}
    architecture = keys.get("general.architecture", reader.fields["general.architecture"].contents())
    writer = gguf.GGUFWriter(out, architecture, **options)
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name not in (*keys, "general.architecture"):
            writer.add_key_value(name, field.contents(), *field.types[:2])
    for name, value in keys.items():
        if name == "general.alignment":
            writer.add_custom_alignment(value)
        elif value is not None and name != "general.architecture":
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    tensors = {each.name: (np.array(each.data), each.tensor_type) for each in reader.tensors}
    if change:
        change(tensors)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return out


def random_blocks(name, shape, random):
    """Every bit is random but the scales', which keep the weights small."""
    values, size = gguf.GGML_QUANT_SIZES[Type[name]]
    blocks = random.integers(0, 256, (*shape[:-1], shape[-1] // values, size), np.uint8)
    for at in HALVES.get(name, (0,)):
        blocks[..., at : at + 2] = random.uniform(-1, 1, (*blocks.shape[:-1], 1)).astype(np.float16).view(np.uint8)
    spread = gguf.dequantize(blocks, Type[name]).std()
    for at in HALVES.get(name, (0,)):
        halves = blocks[..., at : at + 2].view(np.float16)
        halves *= 0.1 / spread
    blocks[..., 0, 0, :2] = 0  # With an offset, such a block is not all zeros.
    return blocks.reshape(*shape[:-1], -1), Type[name]


def unpack_all(tensors):
    tensors |= {name: (gguf.dequantize(*stored), Type.F32) for name, stored in tensors.items()}
