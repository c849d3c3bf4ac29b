"""Drawn images, and a tokenizer with the tokens that vision-language models write for them."""

import json

import numpy as np
from PIL import Image
from tokenizers import Tokenizer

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
