"""The weights of an embedder's `Dense` modules, which have a file each beside the checkpoint's own."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from elm.formats.hf.writer import write_json, write_safetensors
from elm.formats.source import Combined, Places, SafetensorsSource, TensorSource
from elm.models.dense import WEIGHTS_FILE
from elm.models.description import Description

Tensors = Iterable[tuple[str, np.ndarray]]


def with_dense(source: TensorSource, description: Description) -> TensorSource:
    """The source, and each module's tensors under the name of its folder."""
    places: Places = {name: (source, name) for name in source.tensors}
    for spec in description.dense:
        own = SafetensorsSource(source.name, [description.repository.path(f"{spec.folder}/{WEIGHTS_FILE}")])
        places = {f"{spec.folder}.{name}": (own, name) for name in own.tensors} | places
    return Combined(source.name, places)


def without_dense(tensors: Tensors, description: Description, folder: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Pass the other tensors on, and then write each module into its own place in `folder`."""
    modules: dict[str, dict[str, np.ndarray]] = {spec.folder: {} for spec in description.dense}
    for name, value in tensors:
        module, _, stored = name.partition(".")
        if module in modules:
            modules[module][stored] = value
        else:
            yield name, value
    for module, own in modules.items():
        (folder / module).mkdir()
        write_safetensors(folder / module / WEIGHTS_FILE, own)
        write_json(folder / module / "config.json", description.repository.read_json(f"{module}/config.json"))
