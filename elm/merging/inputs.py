"""The models that a merge reads, each with its LoRA adapter applied on the way in."""

import re
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from elm.checkpoint.adapter_config import rank_and_scale
from elm.checkpoint.source import TensorInfo, TensorSource, open_weights
from elm.config.values import find_path
from elm.errors import CheckpointError
from elm.hub import Repository
from elm.merging import names

_FLOATS = ("bfloat16", "float16", "float32", "float64")
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.weight)?")


class Checkpoint:
    def __init__(self, repository: Repository, adapter: Repository | None) -> None:
        self.repository, self.adapter = repository, adapter
        self.name = repository.name + (f"+{adapter.name}" if adapter else "")
        self.config: dict[str, Any] = repository.read_json("config.json")
        if not isinstance(self.config, dict):
            raise CheckpointError(f"{repository.name}/config.json must hold a mapping.")

    @cached_property
    def source(self) -> TensorSource:
        source = open_weights(self.repository)
        for name, info in source.tensors.items():
            if info.dtype.name not in _FLOATS and not names.is_buffer(name):
                raise CheckpointError(
                    f"{self.name} holds {name} as {info.dtype}. Merge the models before they are quantized."
                )
        return source

    @cached_property
    def tensors(self) -> dict[str, str]:
        """The stored name of each weight, by its bare name."""
        return {names.bare(name): name for name in sorted(self.source.tensors) if not names.is_buffer(name)}

    @cached_property
    def stacks(self) -> dict[str, list[list[names.InLayer]]]:
        """The tensors of each layer of each stack."""
        found: dict[str, dict[int, list[names.InLayer]]] = {}
        for place in filter(None, map(names.in_layer, self.tensors.values())):
            found.setdefault(names.bare(place.stack), {}).setdefault(place.layer, []).append(place)
        for stack, layers in found.items():
            if gap := next((f"{stack}.{at}" for at in range(len(layers)) if at not in layers), None):
                raise CheckpointError(f"{self.name} has no tensors for {gap}, though it has later layers.")
        return {stack: [layers[at] for at in range(len(layers))] for stack, layers in found.items()}

    def find(self, name: str) -> str:
        """The stored tensor that stands for `name`. A model that does not store its head ties it to the embedding."""
        if found := self.tensors.get(names.bare(name)):
            return found
        is_table = names.is_embedding(name) or (names.is_head(name) and name.endswith(".weight"))
        if is_table and (found := next(filter(names.is_embedding, self.tensors.values()), None)):
            return found
        raise CheckpointError(f"{self.name} has no {name}, which another model has. Are they of one architecture?")

    def info(self, name: str) -> TensorInfo:
        return self.source.tensors[name]

    def read(self, name: str) -> np.ndarray:
        value = self.source.read(name)
        return value if self.lora is None else self.lora.applied(name, value)

    @cached_property
    def lora(self) -> "Adapter | None":
        return Adapter(self.adapter, self) if self.adapter else None


class Adapter:
    """A PEFT LoRA adapter that is known to fit `model`."""

    def __init__(self, repository: Repository, model: Checkpoint) -> None:
        from elm.checkpoint.adapter import open_adapter

        config, self._source = open_adapter(repository)
        self._factors: dict[str, tuple[str, str, bool, float]] = {}
        self._replacements: dict[str, str] = {}
        for name, (shape, _) in self._source.tensors.items():
            plain = name.removeprefix("base_model.model.").replace(".base_layer.", ".")
            factor = _FACTOR.fullmatch(plain)
            target = model.tensors.get(names.bare(f"{factor[1]}.weight" if factor else plain), "")
            if factor is None:
                self._replacements[target] = name
            else:
                a, b = (re.sub(r"[AB](?=(\.weight)?$)", half, name) for half in "AB")
                transposed = bool(factor[2] or config.get("fan_in_fan_out"))
                self._factors[target] = (a, b, transposed, rank_and_scale(config, factor[1])[1])
                shape = self._product_shape(a, b)[:: -1 if transposed else 1]
            if not target or shape != model.info(target).shape:
                raise CheckpointError(f"{repository.name} holds {name}, which does not fit {model.repository.name}.")

    def applied(self, name: str, value: np.ndarray) -> np.ndarray:
        if name in self._replacements:
            value = self._source.read(self._replacements[name]).astype(value.dtype)
        if name not in self._factors:
            return value
        a, b, transposed, scale = self._factors[name]
        change = self._source.read(b).astype(np.float32) @ self._source.read(a).astype(np.float32)
        return (value + np.float32(scale) * (change.T if transposed else change)).astype(value.dtype)

    def _product_shape(self, a: str, b: str) -> tuple[int, ...]:
        tensors = self._source.tensors
        if a in tensors and b in tensors and tensors[b].shape[1:] == tensors[a].shape[:1]:
            return tensors[b].shape[:1] + tensors[a].shape[1:]
        return ()


class Checkpoints:
    """Opens `path[@revision][+lora]` once, however it is spelled. Paths are also sought in the folder `beside`."""

    def __init__(self, beside: Path | None) -> None:
        self._beside = beside
        self.opened: dict[tuple[Repository, Repository | None], Checkpoint] = {}

    def __getitem__(self, reference: str) -> Checkpoint:
        model, _, adapter = (reference, "", "") if self._is_folder(reference) else reference.partition("+")
        key = self._repository(model), self._repository(adapter) if adapter else None
        if key not in self.opened:
            self.opened[key] = Checkpoint(*key)
        return self.opened[key]

    def _is_folder(self, text: str) -> bool:
        return Path(find_path(text, self._beside)).is_absolute() and Repository(find_path(text, self._beside)).is_local

    def _repository(self, text: str) -> Repository:
        name, _, revision = (text, "", "") if self._is_folder(text) else text.partition("@")
        if self._is_folder(name):
            return Repository(str(Path(find_path(name, self._beside)).resolve()))
        return Repository(name, revision or None)
