"""Tiny BERT checkpoints and a tokenizer with BERT's special tokens, written without elm's own code."""

import json
import string

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
HEADS = {"BertForTokenClassification": "classifier", "BertForSequenceClassification": "classifier"}
HEADS |= {"BertForQuestionAnswering": "qa_outputs"}


def write_wordpiece(folder):
    """It spells each word letter by letter. The id 1 is left to padding, as MPNet needs."""
    letters = string.ascii_letters + string.digits
    tokens = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", *letters, *string.punctuation, *(f"##{each}" for each in letters)]
    tokenizer = Tokenizer(models.WordPiece({token: at for at, token in enumerate(tokens)}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "pad", "cls", "sep")}
    config |= {"tokenizer_class": "PreTrainedTokenizerFast"}
    config |= {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write_bert(folder, kind="BertModel", labels=(), **changes):
    config = {"model_type": "bert", "architectures": [kind], "vocab_size": 160, "hidden_size": 32, "pad_token_id": 1}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config |= {"max_position_embeddings": 64, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config |= ({"id2label": dict(enumerate(labels))} if labels else {}) | changes
    linears = [f"attention.self.{name}" for name in ("query", "key", "value")]
    linears += ["attention.output.dense", "intermediate.dense", "output.dense"]
    shapes = {f"encoder.layer.0.{name}": (32, 32) for name in linears} | {"pooler.dense": (32, 32)}
    norms = ("embeddings", "encoder.layer.0.attention.output", "encoder.layer.0.output")
    shapes |= {f"{name}.LayerNorm": (32,) for name in norms}
    tables = {"word": 160, "position": config["max_position_embeddings"], "token_type": 2}
    shapes |= {f"embeddings.{name}_embeddings": (rows, 32) for name, rows in tables.items()}
    if kind in HEADS:
        shapes = {f"bert.{name}": shape for name, shape in shapes.items()} | {HEADS[kind]: (len(labels) or 2, 32)}
    random = np.random.default_rng(0)
    tensors = {f"{name}.weight": random.normal(len(shape) == 1, 0.2, shape) for name, shape in shapes.items()}
    biased = {name: shape for name, shape in shapes.items() if not name.endswith("_embeddings")}
    tensors |= {f"{name}.bias": random.normal(0, 0.1, shape[0]) for name, shape in biased.items()}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(
        {name: x.astype(np.float32) for name, x in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    (folder / "config.json").write_text(json.dumps(config))
    write_wordpiece(folder)
    return folder


def write_embedder(folder, prompts=None):
    """Mean pooling, a Dense module with tanh, and normalisation. It returns that module's tensors."""
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Dense": "2_Dense", "Normalize": "3_Normalize"}
    modules = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for at, (kind, path) in enumerate(paths.items())
    ]
    dense = {"in_features": 32, "out_features": 8, "activation_function": "torch.nn.modules.activation.Tanh"}
    files = {"modules.json": modules, "2_Dense/config.json": dense, "sentence_bert_config.json": {"max_seq_length": 48}}
    files |= {"1_Pooling/config.json": {"word_embedding_dimension": 32, "pooling_mode_mean_tokens": True}}
    files |= {"config_sentence_transformers.json": {"prompts": prompts or {}}}
    write_bert(folder)
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    random = np.random.default_rng(1)
    tensors = {"linear.weight": random.normal(0, 0.3, (8, 32)), "linear.bias": random.normal(0, 0.1, 8)}
    save_file({name: x.astype(np.float32) for name, x in tensors.items()}, folder / "2_Dense/model.safetensors")
    return tensors


def write_stand_ins(folder):
    for name, kind, labels in [
        ("sentence-transformers/all-MiniLM-L6-v2", "BertModel", ()),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "BertForSequenceClassification", ["LABEL_0"]),
        ("dslim/bert-base-NER", "BertForTokenClassification", TAGS),
        ("distilbert/distilbert-base-cased-distilled-squad", "BertForQuestionAnswering", ()),
    ]:
        write_bert(folder / name, kind, labels, max_position_embeddings=256)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
