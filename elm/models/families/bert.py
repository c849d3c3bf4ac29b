"""BERT, and the sentence embedders built on it."""

from typing import Any

from elm.layers.architecture import Architecture, LayerKind
from elm.models.family import Family, encoder_classes, refuse_unless

NAMES = {
    "embedding": "bert.embeddings.word_embeddings",
    "position_embedding": "bert.embeddings.position_embeddings",
    "type_embedding": "bert.embeddings.token_type_embeddings",
    "norm": "bert.embeddings.LayerNorm",
    "pooler": "bert.pooler.dense",
    "classifier": "classifier",
    "token_classifier": "classifier",
    "span_classifier": "qa_outputs",
    "layers.{layer}.attention.q_proj": "bert.encoder.layer.{layer}.attention.self.query",
    "layers.{layer}.attention.k_proj": "bert.encoder.layer.{layer}.attention.self.key",
    "layers.{layer}.attention.v_proj": "bert.encoder.layer.{layer}.attention.self.value",
    "layers.{layer}.attention.o_proj": "bert.encoder.layer.{layer}.attention.output.dense",
    "layers.{layer}.attention_output_norm": "bert.encoder.layer.{layer}.attention.output.LayerNorm",
    "layers.{layer}.mlp.in_proj": "bert.encoder.layer.{layer}.intermediate.dense",
    "layers.{layer}.mlp.down_proj": "bert.encoder.layer.{layer}.output.dense",
    "layers.{layer}.mlp_output_norm": "bert.encoder.layer.{layer}.output.LayerNorm",
}


def classes(stem: str) -> dict[str, str]:
    of_tokens = {"token-classification": "ForTokenClassification", "question-answering": "ForQuestionAnswering"}
    return encoder_classes(stem) | {task: stem + ending for task, ending in of_tokens.items()}


def architecture(config: dict[str, Any]) -> Architecture:
    refuse_unless(config, position_embedding_type="absolute", is_decoder=False, add_cross_attention=False)
    return Architecture(
        vocab_size=config["vocab_size"],
        hidden_size=config["hidden_size"],
        mlp_size=config["intermediate_size"],
        heads=config["num_attention_heads"],
        kv_heads=config["num_attention_heads"],
        head_size=config["hidden_size"] // config["num_attention_heads"],
        layers=(LayerKind(),) * config["num_hidden_layers"],
        max_positions=config["max_position_embeddings"],
        norm_eps=config["layer_norm_eps"],
        activation=config["hidden_act"],
        tied_head=False,
        init_std=config["initializer_range"],
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
        norm="layer",
        mlp="plain",
        causal=False,
        norm_place="sum",
        first_position=0,
        token_types=config["type_vocab_size"],
        pooler_activation="tanh",
    )


DROPOUT: dict[str, Any] = {
    "attention": "attention_probs_dropout_prob",
    **dict.fromkeys(("embedding", "mixer_output", "feed_forward_output"), "hidden_dropout_prob"),
    **dict.fromkeys(("classifier", "token_classifier"), ("classifier_dropout", "hidden_dropout_prob")),
}
FAMILY = Family(
    model_type="bert",
    architecture=architecture,
    names=NAMES,
    classes=classes("Bert"),
    prefix="bert",
    spare=("cls", "qa_outputs"),
    dropout=DROPOUT,
)
