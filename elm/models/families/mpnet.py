"""MPNet: RoBERTa with no token types, and a bias on attention by the bucket of each key's distance."""

from dataclasses import replace
from typing import Any

from elm.layers.spec import ModelSpec, RelativeBiasSpec
from elm.models.families import bert, roberta
from elm.models.family import Family, refuse_unless

NAMES = {own: path.replace("roberta.", "mpnet.") for own, path in roberta.NAMES.items() if own != "type_embedding"}
NAMES |= {f"layers.{{layer}}.attention.{x}_proj": f"mpnet.encoder.layer.{{layer}}.attention.attn.{x}" for x in "qkvo"}
NAMES |= {
    "layers.{layer}.attention_output_norm": "mpnet.encoder.layer.{layer}.attention.LayerNorm",
    "relative_bias": "mpnet.encoder.relative_attention_bias",
}


def architecture(config: dict[str, Any]) -> ModelSpec:
    # transformers fixes the buckets and the first position, whatever the config says.
    refuse_unless(config, relative_attention_num_buckets=32)
    spec = roberta.architecture(config | {"pad_token_id": 1, "type_vocab_size": 0}).spec()
    bias = RelativeBiasSpec(heads=config["num_attention_heads"], buckets=32, max_distance=128, causal=False)
    return replace(spec, relative_bias=bias)


FAMILY = Family(
    model_type="mpnet",
    architecture=architecture,
    names=NAMES,
    classes=bert.classes("MPNet"),
    prefix="mpnet",
    spare=roberta.FAMILY.spare,
    dropout=bert.DROPOUT | dict.fromkeys(("pooler", "classifier", "token_classifier"), "hidden_dropout_prob"),
)
