"""The files with which sentence-transformers loads an embedder: its pooling, and its `Dense` modules."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from elm.formats.hf.writer import EMBEDDER_FILES, write_json, write_safetensors
from elm.formats.names import Renamed
from elm.formats.source import INDEX_FILE, WEIGHTS_FILE
from elm.models.base import Model
from elm.models.description import Description
from elm.models.embedder import pooling_config
from elm.models.sentence_transformers import listed_modules

Tensors = Iterable[tuple[str, np.ndarray]]


def without_dense(tensors: Tensors, description: Description, folder: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the other tensors, and then write each `Dense` module into its subfolder of `folder`."""
    modules: dict[str, dict[str, np.ndarray]] = {spec.folder: {} for spec in description.dense}
    for name, value in tensors:
        module, _, stored = name.partition(".")
        if module in modules:
            modules[module][stored] = value
        else:
            yield name, value
    for module, weights in modules.items():
        (folder / module).mkdir()
        write_safetensors(folder / module / WEIGHTS_FILE, weights)
        write_json(folder / module / "config.json", description.checkpoint.read_json(f"{module}/config.json"))


def unused_pooler(model: Model) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the checkpoint's pooler. Embeddings do not use it, but transformers would report it as missing."""
    description = model.description
    if {WEIGHTS_FILE, INDEX_FILE} & description.checkpoint.files:
        source = Renamed(description.checkpoint.weights, description, ["pooler.dense"])
        for name in sorted(source.tensors.keys() & {"pooler.dense.weight", "pooler.dense.bias"}):
            yield name, source.read(name).astype(model.runtime.param_dtype)


def copy_pooling(description: Description, folder: Path) -> None:
    repository = description.checkpoint
    listed = [f"{path}/config.json" for kind, path in listed_modules(repository) if kind == "Pooling"]
    for file in repository.files:
        if file in (*EMBEDDER_FILES, *listed) or file.endswith("_Pooling/config.json"):
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            write_json(folder / file, repository.read_json(file))
    if "modules.json" not in repository.files and description.spec.causal:
        # Without these files sentence-transformers would take the mean, which suits only an encoder.
        modules = [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (kind, path) in enumerate([("Transformer", ""), ("Pooling", "1_Pooling")])
        ]
        write_json(folder / "modules.json", modules)
        (folder / "1_Pooling").mkdir(exist_ok=True)
        write_json(folder / "1_Pooling/config.json", pooling_config(description))
