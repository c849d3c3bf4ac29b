"""RoBERTa: BERT whose positions begin after the padding token's id."""

from dataclasses import replace
from typing import Any

from elm.layers.architecture import Architecture
from elm.models.families import bert, require
from elm.models.family import Family

NAMES = {own: path.replace("bert.", "roberta.") for own, path in bert.NAMES.items()}
NAMES |= {"pooler": "classifier.dense", "classifier": "classifier.out_proj"}


def architecture(config: dict[str, Any]) -> Architecture:
    require(config, "pad_token_id")
    first = config["pad_token_id"] + 1
    return replace(
        bert.architecture(config), first_position=first, max_positions=config["max_position_embeddings"] - first
    )


FAMILY = Family(
    model_type="roberta",
    architecture=architecture,
    names=NAMES,
    classes=bert.classes("Roberta"),
    prefix="roberta",
    spare=("lm_head", "pooler", "classifier", "qa_outputs"),
    dropout=bert.DROPOUT | {"pooler": bert.DROPOUT["classifier"]},
)
