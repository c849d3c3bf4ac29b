"""What an export holds for its task: the config's keys, the pad token, and an embedder's files."""

from collections.abc import Collection, Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np

from elm.formats.hf.writer import EMBEDDER_FILES, write_json
from elm.formats.names import Renamed
from elm.formats.source import INDEX_FILE, WEIGHTS_FILE, open_weights
from elm.models.base import Model
from elm.models.description import Description
from elm.models.detection import MULTI_LABEL, REGRESSION
from elm.models.pooling import pooling_config
from elm.models.sentence_transformers import listed_modules, score_activation


def task_config(description: Description) -> dict[str, Any]:
    config: dict[str, Any] = {"architectures": [description.class_name]}
    if description.is_decoder:
        # A stored head may have overruled the config, and other loaders go by the config alone.
        config["tie_word_embeddings"] = description.spec.head.tied
    if labels := description.labels:
        config |= {"id2label": dict(enumerate(labels)), "label2id": {name: at for at, name in enumerate(labels)}}
        config |= dict.fromkeys(description.config.keys() & {"num_labels", "_num_labels"}, len(labels))
        suits_head = description.config.get("problem_type") == (REGRESSION if len(labels) == 1 else MULTI_LABEL)
        if len(labels) != len(description.config.get("id2label") or labels) and not suits_head:
            config["problem_type"] = None
        if len(labels) == 1 and (activation := score_activation(description.repository, description.config)):
            named = description.config.get("sentence_transformers") or {}
            config["sentence_transformers"] = named | {"activation_fn": activation}
    return config


def with_padding(tokenizer: Any, ends: Collection[int], vocab_size: int) -> Any:
    """transformers scores a decoder at the last token that is not the pad token, so no text may end with that."""
    special = [token for token, added in tokenizer.added_tokens_decoder.items() if added.special]
    candidates = (tokenizer.pad_token_id, tokenizer.eos_token_id, *special)
    usable = [token for token in candidates if token is not None and token < vocab_size]
    tokenizer = deepcopy(tokenizer)
    tokenizer.pad_token_id = min(usable, key=lambda token: token in ends, default=None)
    return tokenizer


def unused_pooler(model: Model) -> Iterator[tuple[str, np.ndarray]]:
    """No embedding depends on it, but transformers would report it as missing."""
    description = model.description
    if model.task == "embedding" and {WEIGHTS_FILE, INDEX_FILE} & description.repository.files:
        source = Renamed(open_weights(description.repository), description, ["pooler.dense"])
        for name in sorted(source.tensors.keys() & {"pooler.dense.weight", "pooler.dense.bias"}):
            yield name, source.read(name).astype(model.runtime.param_dtype)


def copy_pooling(description: Description, folder: Path) -> None:
    repository = description.repository
    listed = [f"{path}/config.json" for kind, path in listed_modules(repository) if kind == "Pooling"]
    for file in repository.files:
        if file in (*EMBEDDER_FILES, *listed) or file.endswith("_Pooling/config.json"):
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            write_json(folder / file, repository.read_json(file))
    if "modules.json" not in repository.files and description.spec.causal:
        # Without these files sentence-transformers would take the mean, which suits only an encoder.
        modules = [
            {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for at, (kind, path) in enumerate([("Transformer", ""), ("Pooling", "1_Pooling")])
        ]
        write_json(folder / "modules.json", modules)
        (folder / "1_Pooling").mkdir(exist_ok=True)
        write_json(folder / "1_Pooling/config.json", pooling_config(description))
