"""Other tools' packed forms, written in NumPy from their definitions.

Each writer draws random codes for a weight's shape, and returns its tensors by ending and the values they stand for.
"""

import json

import ml_dtypes
import numpy as np

from elm.formats.hf.writer import write_safetensors
from elm.quant.format import NF4_LEVELS
from tests.training_runs import tensors


def words(codes, bits, order=None):
    """Along the last axis, the first code in the lowest bits."""
    groups = codes.astype(np.uint32).reshape(*codes.shape[:-1], -1, 32 // bits)
    groups = groups if order is None else groups[..., order]
    return sum(groups[..., at] << np.uint32(bits * at) for at in range(32 // bits)).view(np.int32)


def spread(scales, shape, tile):
    return np.kron(scales.astype(np.float64), np.ones(tile))[: shape[0], : shape[1]]


def integers(random, shape, bits, group, symmetric):
    group = shape[1] if group == -1 else group
    blocks = shape[0], -(-shape[1] // group)
    codes = random.integers(2**bits, size=shape)
    zeros = np.full(blocks, 2 ** (bits - 1)) if symmetric else random.integers(1, 2**bits, size=blocks)
    scales = (random.uniform(0.2, 0.4, blocks) / 2**bits).astype(np.float16)
    return codes, zeros, scales, (codes - spread(zeros, shape, (1, group))) * spread(scales, shape, (1, group))


def gptq(random, shape, settings):
    bits, group = settings["bits"], settings["group_size"]
    codes, zeros, scales, values = integers(random, shape, bits, group, settings["sym"])
    stored_zeros = zeros if settings.get("checkpoint_format") == "gptq_v2" else zeros - 1
    stored = {"qweight": words(codes, bits).T, "qzeros": words(stored_zeros.T, bits), "scales": scales.T}
    groups = np.arange(shape[1], dtype=np.int32) // (shape[1] if group == -1 else group)
    if settings["desc_act"]:
        order = random.permutation(shape[1])
        stored["qweight"], groups, values = words(codes[:, order], bits).T, groups[order], values[:, order]
    return stored | {"g_idx": groups, "bias": np.zeros(shape[0], np.float16)}, values


def awq(random, shape, settings):
    codes, zeros, scales, values = integers(random, shape, 4, settings["group_size"], False)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {"qweight": words(codes.T, 4, order), "qzeros": words(zeros.T, 4, order), "scales": scales.T}, values


def floats(random, shape, tile, dtype=np.float32):
    codes = (100 * random.normal(size=shape)).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
    scales = random.uniform(1e-3, 2e-3, (-(-shape[0] // tile[0]), -(-shape[1] // tile[1]))).astype(dtype)
    return codes, scales, codes.astype(np.float64) * spread(scales, shape, tile)


def fp8(random, shape, settings):
    codes, scales, values = floats(random, shape, settings["weight_block_size"] or shape)
    stored = {"weight": codes, "weight_scale_inv": scales if settings["weight_block_size"] else scales.reshape(())}
    return stored | ({"activation_scale": np.ones(())} if settings["activation_scheme"] == "static" else {}), values


def bitsandbytes(random, shape, settings):
    codes, blocks = random.integers(16, size=np.prod(shape), dtype=np.uint8), np.prod(shape) // 64
    state = {"quant_type": "nf4", "blocksize": 64, "dtype": "float32", "shape": shape}
    scales = random.uniform(0.2, 0.4, blocks).astype(np.float32)
    stored = {"weight": (codes[::2] << 4 | codes[1::2])[:, None], "weight.absmax": scales}
    if settings["bnb_4bit_use_double_quant"]:
        inner, table = random.integers(256, size=blocks, dtype=np.uint8), np.linspace(-1, 1, 256, dtype=np.float32)
        outer = random.uniform(0.05, 0.1, -(-blocks // 256)).astype(np.float32)
        scales = table[inner] * outer.repeat(256)[:blocks] + 0.25
        stored |= {"weight.absmax": inner, "weight.nested_absmax": outer, "weight.nested_quant_map": table}
        state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": 0.25}
    stored["weight.quant_map"] = np.float32(NF4_LEVELS)
    stored["weight.quant_state.bitsandbytes__nf4"] = np.frombuffer(json.dumps(state).encode(), np.uint8)
    return stored, (np.array(NF4_LEVELS)[codes] * scales.repeat(64)).reshape(shape)


def compressed_tensors(random, shape, settings):
    args = settings["config_groups"]["group_0"]["weights"]
    if args["type"] == "float":
        tile = shape if args["strategy"] == "tensor" else (1, shape[1])
        codes, scales, values = floats(random, shape, tile, ml_dtypes.bfloat16)
        return {"weight": codes, "weight_scale": scales[0] if args["strategy"] == "tensor" else scales}, values
    bits = args["num_bits"]
    codes, zeros, scales, values = integers(random, shape, bits, args.get("group_size", -1), args["symmetric"])
    if settings["format"] == "int-quantized":
        return {"weight": (codes - 128).astype(np.int8), "weight_scale": scales}, values
    stored = {"weight_packed": words(codes, bits), "weight_scale": scales, "weight_shape": np.array(shape)}
    if args.get("actorder") == "group":
        order = random.permutation(shape[1]).astype(np.int32)
        stored |= {"weight_packed": words(codes[:, order], bits), "weight_g_idx": order // args["group_size"]}
        values = values[:, order]
    return stored | ({} if args["symmetric"] else {"weight_zero_point": words(zeros.T, bits).T}), values


def mxfp4(random, shape):
    """For all of a layer's experts, whose plain form is [experts, in, out]."""
    experts, columns, rows = shape
    codes = random.integers(16, size=(experts, rows, columns // 32, 32), dtype=np.uint8)
    scales = random.integers(121, 125, size=codes.shape[:-1], dtype=np.uint8)
    values = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float64) * 2.0 ** (scales[..., None] - 127.0)
    stored = {"_blocks": codes[..., ::2] | codes[..., 1::2] << 4, "_scales": scales}
    return stored, values.reshape(experts, rows, columns).swapaxes(1, 2)


WRITERS = {"gptq": gptq, "awq": awq, "fp8": fp8, "bitsandbytes": bitsandbytes, "compressed-tensors": compressed_tensors}


def write_pair(original, folder, settings, change=lambda stored: None):
    """`folder/packed`, and `folder/plain` with the values that it stands for."""
    random, method, plain, packed = np.random.default_rng(0), settings["quant_method"], tensors(original), {}
    for name, weight in plain.items():
        if method == "mxfp4" and name.endswith("_proj"):
            stored, values = mxfp4(random, weight.shape)
            packed |= {name + ending: part for ending, part in stored.items()}
        elif method != "mxfp4" and "_proj" in name and name.endswith(".weight"):
            stored, values = WRITERS[method](random, weight.shape, settings)
            packed |= {name.removesuffix("weight") + ending: part for ending, part in stored.items()}
        else:
            packed[name] = values = weight
        plain[name] = values.astype(np.float32)
    change(packed)
    config = json.loads((original / "config.json").read_text())
    for name, content, more in (("plain", plain, {}), ("packed", packed, {"quantization_config": settings})):
        (folder / name).mkdir(parents=True)
        for file in original.glob("*"):
            (folder / name / file.name).write_bytes(file.read_bytes())
        write_safetensors(folder / name / "model.safetensors", content)
        (folder / name / "config.json").write_text(json.dumps(config | more))
    return folder / "packed", folder / "plain"
