"""Checkpoints packed by each format's own library.

A packer takes a tree of linear layers with the checkpoint's names, so that experts are packed one by one, as the
libraries do. It returns `quantization_config`, the packed tensors, and the library's own values of each layer.
"""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

GROUP = 16


def bitsandbytes(tree, layers):
    import bitsandbytes as bnb

    values = {}
    for path, layer in layers.items():
        packed = bnb.nn.Linear4bit(layer.in_features, layer.out_features, False, quant_type="nf4")
        packed.weight = bnb.nn.Params4bit(layer.weight.data, False, quant_type="nf4", compress_statistics=True).to(
            "cpu"
        )
        assert packed.weight.quant_state.nested
        tree.set_submodule(path, packed)
        values[path] = bnb.functional.dequantize_4bit(packed.weight.data, packed.weight.quant_state)
    settings = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    return transformers.BitsAndBytesConfig(**settings).to_dict(), tree.state_dict(), values


def compressed_tensors(tree, layers, preset, **weights):
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = args = scheme.weights.model_copy(update=weights)
    quantization.apply_quantization_config(tree, quantization.QuantizationConfig(config_groups={"group_0": scheme}))
    for layer in layers.values():
        down, across = layer.weight_scale.shape if layer.weight_scale.ndim == 2 else (1, 1)
        tiles = layer.weight.data.reshape(down, -1, across, layer.in_features // across)
        scale, zero = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), args)
        layer.weight_scale.data = scale.reshape(layer.weight_scale.shape)
        layer.weight_zero_point.data = zero.reshape(layer.weight_scale.shape)
        if hasattr(layer, "input_scale"):
            layer.input_scale.data.fill_(0.1)
    compressor = ModelCompressor.from_pretrained_model(tree)
    compressor.compress_model(tree)
    settings = compressor.quantization_config.model_dump(mode="json")
    stored = {name: tensor.clone() for name, tensor in tree.state_dict().items()}
    compressor.decompress_model(tree)
    return settings, stored, {path: layer.weight.data for path, layer in layers.items()}


def fp8(_, layers, tile=(8, GROUP)):
    """transformers refuses to pack a whole model without a GPU, but its conversions run anywhere."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = transformers.FineGrainedFP8Config(weight_block_size=tile)
    quantizer, stored, values = SimpleNamespace(quantization_config=config), {}, {}
    for path, layer in layers.items():
        # All of a layer's experts in one tensor have no `.weight` in their name.
        tensors = Fp8Quantize(quantizer).convert(
            {f"{path}.weight" if layer.weight.ndim == 2 else path: layer.weight.data}
        )
        stored |= tensors
        values[path] = Fp8Dequantize(quantizer)._dequantize_one(*tensors.values(), torch.float32)
    return config.to_dict(), stored, values


def gptqmodel(_, layers, method, bits=4, sym=False, desc_act=False):
    """Its layers pack the nearest levels. The search for better ones has no bearing on the format."""
    library = pytest.importorskip("gptqmodel")
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.nn_modules.qlinear.torch_awq import AwqTorchLinear, dequantize_gemm
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    options = {"bits": bits, "group_size": GROUP, "sym": sym, "desc_act": desc_act}
    config = library.QuantizeConfig(quant_method=method, format="gptq" if method == "gptq" else "gemm", **options)
    stored, values = {}, {}
    for path, layer in layers.items():
        order = torch.randperm(layer.in_features) if desc_act else torch.arange(layer.in_features)
        scales, zeros = _steps(layer.weight.data[:, order].unflatten(1, (-1, GROUP)), bits, sym)
        sizes = {"in_features": layer.in_features, "out_features": layer.out_features, "register_buffers": True}
        if method == "gptq":
            packed = TorchLinear(**options, **sizes)
            packed.pack_original(layer, scales, zeros, (order.argsort() // GROUP).int())
            values[path] = packed.float().dequantize_weight().T
            convert_gptq_v2_to_v1_format_module(packed.half(), config)
        else:
            packed = AwqTorchLinear(**options, **sizes)
            packed.pack(layer, scales, zeros)
            values[path] = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), bits, GROUP).T
        stored |= packed.state_dict(prefix=f"{path}.")
    return config.to_dict(), stored, values


def _steps(groups, bits, sym):
    high, low = groups.amax(-1).clamp(min=0), groups.amin(-1).clamp(max=0)
    span = 2 * torch.maximum(high, -low) if sym else high - low
    scales = (span / (2**bits - 3)).half().float()
    return scales, torch.full_like(scales, 2 ** (bits - 1)) if sym else (-low / scales).round() + 1


def write_packed(original, folder, packer):
    """`folder/packed`, `folder/plain` with the library's values for it, and the paths of the packed layers."""
    weights, tree, layers = load_file(original / "model.safetensors"), torch.nn.Module(), {}
    torch.manual_seed(0)
    for name, weight in weights.items():
        if "_proj" in name and weight.ndim > 1 and weight.shape[-1] % 32 == 0 and weight.shape[-2] % 8 == 0:
            layers[name.removesuffix(".weight")] = _add_linear(tree, name.removesuffix(".weight"), weight)
    settings, stored, values = packer(tree, layers)
    values = {path if path in weights else f"{path}.weight": value for path, value in values.items()}
    rest = {name: weight for name, weight in weights.items() if name not in values}
    config = json.loads((original / "config.json").read_text())
    for name, tensors, more in (("plain", values, {}), ("packed", stored, {"quantization_config": settings})):
        shutil.copytree(original, folder / name)
        tensors = {name: tensor.contiguous().clone() for name, tensor in (rest | tensors).items()}
        save_file(tensors, folder / name / "model.safetensors", {"format": "pt"})
        (folder / name / "config.json").write_text(json.dumps(config | more))
    return folder / "packed", folder / "plain", list(layers)


def _add_linear(module, path, weight):
    *parents, name = path.split(".")
    for parent in parents:
        if not hasattr(module, parent):
            module.add_module(parent, torch.nn.Module())
        module = getattr(module, parent)
    layer = torch.nn.Linear(weight.shape[-1], weight.shape[-2], bias=False)
    layer.weight.data = weight.clone()
    module.add_module(name, layer)
    return layer
