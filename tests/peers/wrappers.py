"""Tiny checkpoints of the multimodal wrappers, written by transformers."""

import json
from copy import deepcopy

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file, save_file

from elm.formats.tensors import model_tensors
from tests.tiny_configs import COMMON, DECODERS, HEADLESS, WRAPPED
from tests.tokenizer import write_tokenizer

TOWER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
IMAGES = {"image_size": 8, "patch_size": 2}
PIXTRAL = {"vision_config": TOWER | IMAGES | {"model_type": "pixtral", "head_dim": 8, "image_size": 16}}
QWEN = {"depth": 2, "hidden_size": 16, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32, "patch_size": 2}
QWEN2 = {"depth": 2, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 2}
QWEN3 = QWEN | {"num_position_embeddings": 25, "depth": 3, "deepstack_visual_indexes": [0, 1]}
GEMMA4 = TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 32, "patch_size": 2}
LLAMA4 = {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16}
# For each wrapper, its text model's tiny config and its own settings. A name after a dash is a variant.
WRAPPERS = {
    "gemma3": ("gemma3_text", {"vision_config": TOWER | IMAGES, "mm_tokens_per_image": 4}),
    "gemma4": (
        "gemma4_text-moe",
        {
            "vision_config": GEMMA4 | {"use_clipped_linears": True, "standardize": True},
            "audio_config": TOWER | {"subsampling_conv_channels": [8, 4], "output_proj_dims": 16},
        },
    ),
    "gemma4-whole": ("gemma4_text", {"vision_config": GEMMA4}),
    "idefics3": ("llama", {"vision_config": TOWER | IMAGES}),
    "smolvlm": ("llama", {"vision_config": TOWER | {"image_size": 55, "patch_size": 2}, "scale_factor": 9}),
    "llava": ("mistral", {"vision_config": TOWER | IMAGES | {"model_type": "clip_vision_model"}}),
    "qwen2_vl": ("qwen2_vl_text", {"vision_config": QWEN2}),
    "qwen2_5_vl": ("qwen2_5_vl_text", {"vision_config": QWEN | {"window_size": 8, "fullatt_block_indexes": [1]}}),
    "qwen3_vl": ("qwen3_vl_text", {"vision_config": QWEN3}),
    "qwen3_vl_moe": ("qwen3_vl_moe_text", {"vision_config": QWEN3}),
    "gemma4_unified": (
        "gemma4_unified_text",
        {
            "vision_config": {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 8, "output_proj_dims": 16},
            "audio_config": {"audio_embed_dim": 16},
        },
    ),
    "mistral3": ("ministral3", PIXTRAL | {"tie_word_embeddings": False}),
    "mistral3-experts": ("mistral4", PIXTRAL),
    "llama4": ("llama4_text", {"vision_config": TOWER | IMAGES | LLAMA4}),
    "qwen3_5": ("qwen3_5_text", {"vision_config": QWEN, "tie_word_embeddings": True}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {"vision_config": QWEN}),
    "muse_glimmer": (
        "muse_glimmer_text",
        {"vision_config": TOWER | {"patch_size": 2}, "out_hidden_size": 64, "projector_hidden_size": 16},
    ),
}
AUTO = transformers.AutoModelForImageTextToText
IDS = np.random.default_rng(0).integers(11, 320, (2, 16))


def write_wrapper(folder, name, seed=0, changes=None, **saving):
    """Return transformers' model."""
    family, settings = WRAPPERS[name]
    inner = COMMON | (DECODERS | HEADLESS | WRAPPED)[family] | {"model_type": family.partition("-")[0]}
    inner |= {"use_bidirectional_attention": "vision"} if name == "gemma4-whole" else {}
    if changes:
        inner, settings = (
            inner | changes["text_config"],
            settings | {k: v for k, v in changes.items() if k != "text_config"},
        )
    # Some config classes write into the rope's settings, which the tiny configs share.
    config = transformers.AutoConfig.for_model(
        name.partition("-")[0], text_config=deepcopy(inner), **deepcopy(settings)
    )
    torch.manual_seed(seed)
    model = AUTO.from_config(config, attn_implementation="eager").float().eval()
    for weight in model.parameters():
        weight.data = 0.2 * torch.randn_like(weight) + (weight.data if weight.ndim == 1 else 0)
    for path, buffer in model.named_buffers():
        if "vision" in path and path.endswith(("_min", "_max", "std_bias", "std_scale")):
            buffer.uniform_(0.5, 1.5).mul_(-1 if path.endswith("_min") else 1)
    model.save_pretrained(folder, **saving)
    write_tokenizer(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"do_resize": False}))
    return model


def reload(folder, auto=AUTO):
    model, report = auto.from_pretrained(folder, attn_implementation="eager", output_loading_info=True)
    assert not any(report.values()), report
    return model


def outputs_of(peer):
    with torch.no_grad():
        return peer(input_ids=torch.tensor(IDS))[0].numpy()


def add_tensors(folder, tensors):
    save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors", {"format": "pt"})


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_same_weights(first, second):
    """Two of elm's models."""
    np.testing.assert_equal(dict(model_tensors(first)), dict(model_tensors(second)))
