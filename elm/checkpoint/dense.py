"""The weights of an embedder's `Dense` modules, which have a file each beside the checkpoint's own."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from elm.checkpoint.source import Index, SafetensorsSource, TensorSource
from elm.checkpoint.writer import write_json, write_safetensors
from elm.models.dense import WEIGHTS_FILE
from elm.models.description import Description

Tensors = Iterable[tuple[str, np.ndarray]]


class WithDense:
    """A source, and each module's tensors under the name of its folder."""

    def __init__(self, source: TensorSource, description: Description) -> None:
        self.name = source.name
        self._places: dict[str, tuple[TensorSource, str]] = {name: (source, name) for name in source.tensors}
        for spec in description.dense:
            own = SafetensorsSource(source.name, [description.repository.path(f"{spec.folder}/{WEIGHTS_FILE}")])
            self._places = {f"{spec.folder}.{name}": (own, name) for name in own.tensors} | self._places
        self.tensors = {name: holder.tensors[stored] for name, (holder, stored) in self._places.items()}

    def read(self, tensor: str, index: Index = ()) -> np.ndarray:
        holder, stored = self._places[tensor]
        return holder.read(stored, index)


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
