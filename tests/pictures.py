"""Drawn images, and a tokenizer with the tokens that vision-language models write for them."""

import base64
import io
import json
from unittest.mock import patch

import numpy as np
from PIL import Image
from tokenizers import Tokenizer

from elm.cli import main
from tests.checkpoints import LLAMA
from tests.tokenizer import write_tokenizer

CROPS = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
IMAGE_TOKENS = ["<image>", "<boi>", "<eoi>", "[IMG_BREAK]", "[IMG_END]", "<fake_token_around_image>", "<global-img>"]
IMAGE_TOKENS += [*CROPS, "<end_of_utterance>"]
IMAGE_ID, START_ID, END_ID = 300, 301, 302
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}{{ '\\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ 'PLACEHOLDER' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng([seed, width]).integers(256, size=(height, width, 3), dtype=np.uint8))


def write_image_tokenizer(folder, placeholder="<image>"):
    write_tokenizer(folder, IMAGE_ID)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(IMAGE_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config["chat_template"] = TEMPLATE.replace("PLACEHOLDER", placeholder)
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write_vision_model(folder, model_type="idefics3"):
    """Random weights, a tokenizer and an image processor."""
    text = {key: value for key, value in LLAMA.items() if key not in ("architectures", "model_type")}
    text |= {"max_position_embeddings": 256, "initializer_range": 0.2}
    tower = {"hidden_size": 16, "intermediate_size": 32, "patch_size": 2}
    if model_type == "idefics3":
        tower |= {"image_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
        processor = {"image_processor_type": "Idefics3ImageProcessor", "max_image_size": {"longest_edge": 8}}
        processor |= {"size": {"longest_edge": 16}}
    else:
        tower |= {"depth": 2, "num_heads": 2, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
        text |= {"head_dim": 16}
        processor = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 2}
        processor |= {"size": {"shortest_edge": 16, "longest_edge": 400}}
    shape = folder.with_name(f"{folder.name}-shape")
    write_image_tokenizer(shape)
    config = {"model_type": model_type, "text_config": text, "vision_config": tower, "image_token_id": IMAGE_ID}
    (shape / "config.json").write_text(json.dumps(config | {"architectures": ["AnyForCausalLM"]}))
    (shape / "preprocessor_config.json").write_text(json.dumps(processor))
    return _with_random_weights(shape, folder)


def write_vit(folder):
    (shape := folder.with_name(f"{folder.name}-shape")).mkdir(parents=True)
    config = {"model_type": "vit", "architectures": ["ViTModel"], "image_size": 8, "patch_size": 2, "hidden_size": 16}
    config |= {"intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.2}
    (shape / "config.json").write_text(json.dumps(config))
    (shape / "preprocessor_config.json").write_text('{"size": 8}')
    return _with_random_weights(shape, folder)


def _with_random_weights(shape, folder):
    import jax

    one_device = patch("elm.parallel.mesh.all_devices", lambda: jax.devices()[:1])
    with one_device, patch("elm.formats.hf.export._READ_BACK_SHARE", 0):
        assert main(["export", str(shape), "model.from_scratch=true", "loader.dtype=fp32", "--out", str(folder)]) == 0
    return folder


def data_url(image):
    image.save(file := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
