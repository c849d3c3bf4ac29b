"""DistilBERT: BERT under other names, with no token types."""

from dataclasses import replace
from typing import Any

from elm.layers.architecture import Architecture
from elm.models.families import bert
from elm.models.family import Family

NAMES = {
    "embedding": "distilbert.embeddings.word_embeddings",
    "position_embedding": "distilbert.embeddings.position_embeddings",
    "norm": "distilbert.embeddings.LayerNorm",
    "pooler": "pre_classifier",
    "classifier": "classifier",
    "token_classifier": "classifier",
    "span_classifier": "qa_outputs",
    "layers.{layer}.attention.q_proj": "distilbert.transformer.layer.{layer}.attention.q_lin",
    "layers.{layer}.attention.k_proj": "distilbert.transformer.layer.{layer}.attention.k_lin",
    "layers.{layer}.attention.v_proj": "distilbert.transformer.layer.{layer}.attention.v_lin",
    "layers.{layer}.attention.o_proj": "distilbert.transformer.layer.{layer}.attention.out_lin",
    "layers.{layer}.attention_output_norm": "distilbert.transformer.layer.{layer}.sa_layer_norm",
    "layers.{layer}.mlp.in_proj": "distilbert.transformer.layer.{layer}.ffn.lin1",
    "layers.{layer}.mlp.down_proj": "distilbert.transformer.layer.{layer}.ffn.lin2",
    "layers.{layer}.mlp_output_norm": "distilbert.transformer.layer.{layer}.output_layer_norm",
}


def architecture(config: dict[str, Any]) -> Architecture:
    renamed = {
        "hidden_size": config["dim"],
        "intermediate_size": config["hidden_dim"],
        "num_attention_heads": config["n_heads"],
        "num_hidden_layers": config["n_layers"],
        "hidden_act": config["activation"],
        "layer_norm_eps": 1e-12,
        "type_vocab_size": 0,
    }
    return replace(bert.architecture(config | renamed), pooler_activation="relu")


FAMILY = Family(
    model_type="distilbert",
    architecture=architecture,
    names=NAMES,
    classes=bert.classes("DistilBert"),
    prefix="distilbert",
    spare=("vocab_(transform|layer_norm|projector)", "qa_outputs"),
    dropout={
        "attention": "attention_dropout",
        "classifier": "seq_classif_dropout",
        "span_classifier": "qa_dropout",
        **dict.fromkeys(("embedding", "feed_forward_output", "token_classifier"), "dropout"),
    },
)
