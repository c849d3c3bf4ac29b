"""BERT and the encoders that follow it."""

from dataclasses import replace
from functools import partial

from elm.layers.block import Norms
from elm.layers.ffn.mlp import check_activation
from elm.layers.norm import NormSpec
from elm.layers.spec import EmbeddingSpec, HeadSpec, ModelSpec, RelativeBiasSpec
from elm.models import common
from elm.models.common import Config, in_layers
from elm.models.families import family, require
from elm.models.family import by_layer_type, encoder_classes, refuse_unless

_BERT_BLOCK = {
    "attention.q_proj": "attention.self.query",
    "attention.k_proj": "attention.self.key",
    "attention.v_proj": "attention.self.value",
    "attention.o_proj": "attention.output.dense",
    "attention_output_norm": "attention.output.LayerNorm",
    "mlp.in_proj": "intermediate.dense",
    "mlp.down_proj": "output.dense",
    "mlp_output_norm": "output.LayerNorm",
}
_MPNET_BLOCK = _BERT_BLOCK | {f"attention.{name}_proj": f"attention.attn.{name}" for name in "qkvo"}
_MPNET_BLOCK["attention_output_norm"] = "attention.LayerNorm"
_DISTILBERT_BLOCK = {
    **{f"attention.{name}_proj": f"attention.{name}_lin" for name in "qkv"},
    "attention.o_proj": "attention.out_lin",
    "attention_output_norm": "sa_layer_norm",
    "mlp.in_proj": "ffn.lin1",
    "mlp.down_proj": "ffn.lin2",
    "mlp_output_norm": "output_layer_norm",
}
_MODERNBERT_BLOCK = {
    "attention_norm": "attn_norm",
    "attention.qkv_proj": "attn.Wqkv",
    "attention.o_proj": "attn.Wo",
    "mlp_norm": "mlp_norm",
    "mlp.gate_up_proj": "mlp.Wi",
    "mlp.down_proj": "mlp.Wo",
}
_HEADS = "classifier", "token_classifier", "span_classifier"
_MODERNBERT_NAMES = in_layers(_MODERNBERT_BLOCK) | {
    "embedding": "model.embeddings.tok_embeddings",
    "embedding_norm": "model.embeddings.norm",
    "norm": "model.final_norm",
    "pooler": "head.dense",
    "pooler_norm": "head.norm",
    **dict.fromkeys(_HEADS, "classifier"),
}
_ROBERTA_HEAD = {"pooler": "classifier.dense", "classifier": "classifier.out_proj"}
_ROBERTA_SPARE = "lm_head", "pooler", "classifier", "qa_outputs"
_HEAD_DROPOUT = "classifier_dropout", "hidden_dropout_prob"
_DROPOUT = common.BERT_DROPOUT | dict.fromkeys(("classifier", "token_classifier"), _HEAD_DROPOUT)


def _classes(stem: str) -> dict[str, str]:
    of_tokens = {"token-classification": "ForTokenClassification", "question-answering": "ForQuestionAnswering"}
    return encoder_classes(stem) | {task: stem + ending for task, ending in of_tokens.items()}


def _names(prefix: str, block: dict[str, str], stack: str = "encoder", *, types: bool = False) -> dict[str, str]:
    embeddings = {"embedding": "word_embeddings", "position_embedding": "position_embeddings", "norm": "LayerNorm"}
    embeddings |= {"type_embedding": "token_type_embeddings"} if types else {}
    names = {name: f"{prefix}.embeddings.{path}" for name, path in embeddings.items()}
    heads = {"classifier": "classifier", "token_classifier": "classifier", "span_classifier": "qa_outputs"}
    return names | heads | in_layers(block, f"{prefix}.{stack}.layer")


_roberta_family = partial(
    family,
    names=_names("roberta", _BERT_BLOCK, types=True) | _ROBERTA_HEAD,
    prefix="roberta",
    spare=_ROBERTA_SPARE,
    dropout=_DROPOUT | {"pooler": _HEAD_DROPOUT},
)


@family(
    "bert",
    _classes("Bert"),
    _names("bert", _BERT_BLOCK, types=True) | {"pooler": "bert.pooler.dense"},
    prefix="bert",
    spare=("cls", "qa_outputs"),
    dropout=_DROPOUT,
)
def bert(config: Config, first_position: int = 0, pooler_activation: str = "tanh") -> ModelSpec:
    """BERT, and the sentence embedders built on it."""
    refuse_unless(config, position_embedding_type="absolute", is_decoder=False, add_cross_attention=False)
    norm = common.layer_norm(config)
    block = common.plain_block(config, Norms(output=norm, after_sum=True))
    return ModelSpec(
        vocab_size=config["vocab_size"],
        hidden_size=config["hidden_size"],
        max_positions=config["max_position_embeddings"] - first_position,
        init_std=config["initializer_range"],
        blocks=(block,) * config["num_hidden_layers"],
        norm=norm,
        embedding=EmbeddingSpec(first_position=first_position, token_types=config["type_vocab_size"], normalized=True),
        head=HeadSpec(pooler_activation=pooler_activation),
    )


@_roberta_family("roberta", _classes("Roberta"))
def roberta(config: Config) -> ModelSpec:
    """RoBERTa: BERT whose positions begin after the padding token's id."""
    require(config, "pad_token_id")
    return bert(config, first_position=config["pad_token_id"] + 1)


@_roberta_family("xlm-roberta", _classes("XLMRoberta"))
def xlm_roberta(config: Config) -> ModelSpec:
    """XLM-RoBERTa: RoBERTa with a multilingual vocabulary."""
    return roberta(config)


@family(
    "mpnet",
    _classes("MPNet"),
    _names("mpnet", _MPNET_BLOCK) | _ROBERTA_HEAD | {"relative_bias": "mpnet.encoder.relative_attention_bias"},
    prefix="mpnet",
    spare=_ROBERTA_SPARE,
    dropout=common.BERT_DROPOUT | dict.fromkeys(("pooler", "classifier", "token_classifier"), "hidden_dropout_prob"),
)
def mpnet(config: Config) -> ModelSpec:
    """MPNet: RoBERTa without token types, and with a relative position bias."""
    # transformers fixes the buckets and the first position, whatever the config says.
    refuse_unless(config, relative_attention_num_buckets=32)
    bias = RelativeBiasSpec(heads=config["num_attention_heads"], buckets=32, max_distance=128, causal=False)
    return replace(bert(config | {"type_vocab_size": 0}, first_position=2), relative_bias=bias)


@family(
    "distilbert",
    _classes("DistilBert"),
    _names("distilbert", _DISTILBERT_BLOCK, "transformer") | {"pooler": "pre_classifier"},
    prefix="distilbert",
    spare=("vocab_(transform|layer_norm|projector)", "qa_outputs"),
    dropout={"attention": "attention_dropout", "classifier": "seq_classif_dropout", "span_classifier": "qa_dropout"}
    | dict.fromkeys(("embedding", "feed_forward_output", "token_classifier"), "dropout"),
)
def distilbert(config: Config) -> ModelSpec:
    """DistilBERT: BERT under other names, without token types."""
    renamed = {
        "hidden_size": config["dim"],
        "intermediate_size": config["hidden_dim"],
        "num_attention_heads": config["n_heads"],
        "num_hidden_layers": config["n_layers"],
        "hidden_act": config["activation"],
        "layer_norm_eps": 1e-12,
        "type_vocab_size": 0,
    }
    return bert(config | renamed, pooler_activation="relu")


@family(
    "modernbert",
    _classes("ModernBert"),
    _MODERNBERT_NAMES,
    spare=("head", "decoder"),
    dropout={"embedding": "embedding_dropout", "activation": "mlp_dropout"}
    | dict.fromkeys(("attention", "mixer_output"), "attention_dropout")
    | dict.fromkeys(_HEADS, "classifier_dropout"),
)
def modernbert(config: Config) -> ModelSpec:
    """ModernBERT: an encoder with RoPE and a gated MLP, where most layers see a window on both sides of a token."""
    check_activation(config["classifier_activation"])
    config = config | {"num_key_value_heads": config["num_attention_heads"], "tie_word_embeddings": False}
    head_size = config["hidden_size"] // config["num_attention_heads"]
    norm = NormSpec(config["norm_eps"], "layer" if config["norm_bias"] else "layer_no_bias")
    mlp = common.mlp(config, activation=config["hidden_activation"], form="fused", bias=config["mlp_bias"])
    # `local_attention` spans both sides. A window counts one side, and the token itself.
    windows = by_layer_type(config, full_attention=None, sliding_attention=config["local_attention"] // 2 + 1)
    blocks = []
    for kind, window in zip(config["layer_types"], windows, strict=True):
        rope = common.read_rope(config, head_size, kind)
        attention = common.attention(config, rope=rope, window=window, causal=False, qkv="fused")
        blocks.append(common.block(attention, mlp, Norms(norm)))
    blocks[0] = replace(blocks[0], mixer_norms=Norms())
    head = HeadSpec(
        pooler_activation=config["classifier_activation"],
        pooler_bias=config["classifier_bias"],
        pooler_norm=norm,
        pools_mean=config["classifier_pooling"] == "mean",
    )
    return common.model(config, blocks, norm, EmbeddingSpec(norm=norm), head)
