"""What a tensor's name says in any family: its layer, and whether it has a row for each token."""

import re
from typing import NamedTuple

# A checkpoint of the bare model lacks the prefix that one with a head has.
_WRAPPER = re.compile(r"^(model|transformer|gpt_neox|bert|roberta|distilbert|backbone)\.")
_LAYER = re.compile(r"((?:.*?\.)??(?:layers?|blocks?|h))\.(\d+)\.(.+)")
# Older checkpoints store these, though the config alone determines them.
_BUFFER = re.compile(r"(\.inv_freq|\.(attn|attention)\.(masked_)?bias|\.position_ids)$")
_EMBEDDING = re.compile(
    r"(^|\.)(embed_tokens|embed_in|wte|word_embeddings|shared)\.weight$|^(\w+\.)?embeddings\.weight$"
)
_OTHER_TOKEN_ROWS = re.compile(r"(embed_tokens_per_layer|shared_head\.head)\.weight$")
_HEAD = re.compile(r"(^|\.)(lm_head|embed_out|cls\.predictions)(\.decoder)?\.(weight|bias)$")
_FRONT = re.compile(r"embed(?!_out|ding_norm)|(^|\.)(wte|wpe|shared)\.|\.per_layer_")
_MULTI_TOKEN_HEAD = re.compile(r"(^|\.)mtp[._]")
_CLASSIFIER = re.compile(r"(^|\.)(classifier|score|classification_head)(\.out_proj)?\.(weight|bias)$")
_TEXT = re.compile(r"(^|\.)(language_model|lm_head|score)\.")


class InLayer(NamedTuple):
    stack: str
    layer: int
    rest: str


def bare(name: str) -> str:
    return _WRAPPER.sub("", name)


def in_layer(name: str) -> InLayer | None:
    match = _LAYER.fullmatch(name)
    return InLayer(match[1], int(match[2]), match[3]) if match else None


def module_of(name: str) -> str:
    """Return the top module, such as `encoder` or `vision_tower`, in a model with several stacks of layers."""
    first = bare(name).partition(".")[0]
    return "text_decoder" if first == "language_model" else first


def is_buffer(name: str) -> bool:
    return bool(_BUFFER.search(name))


def is_embedding(name: str) -> bool:
    return bool(_EMBEDDING.search(name))


def is_head(name: str) -> bool:
    return bool(_HEAD.search(name))


def has_token_rows(name: str) -> bool:
    return is_embedding(name) or is_head(name) or bool(_OTHER_TOKEN_ROWS.search(name))


def has_label_rows(name: str) -> bool:
    return bool(_CLASSIFIER.search(name)) and not in_layer(name)


def is_multi_token_head(name: str) -> bool:
    return bool(_MULTI_TOKEN_HEAD.search(name))


def is_text(name: str) -> bool:
    """Whether a multimodal model's tensor is outside its towers."""
    return bool(_TEXT.search(name))


def is_before_layers(name: str) -> bool:
    return bool(_FRONT.search(name))
