"""What an adapter changes in the base itself: the modules that it saved whole, and the token table."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from elm.checkpoint.adapter_config import rank_and_scale
from elm.checkpoint.names import renamed_for
from elm.checkpoint.source import Index, TensorSource, check_tensors
from elm.errors import CheckpointError
from elm.models.base import Model
from elm.models.description import Description
from elm.models.detection import HEAD_MODULES

PREFIX = "base_model.model."
_LINEAR_FACTOR = re.compile(r".*\.lora_[AB]\.weight")
_TABLE_FACTOR = re.compile(r"(.*)\.lora_embedding_[AB]")


def changes_to_base(adapter: TensorSource, description: Description) -> list[str]:
    """The adapter's tensors, apart from the factors of linear layers and a classifier's head."""
    heads = [name for name in HEAD_MODULES.get(description.task, ()) if name in description.family.names]
    in_head = tuple(f"{PREFIX}{description.hugging_face_path(name)}." for name in heads)
    return sorted(name for name in adapter.tensors if not (_LINEAR_FACTOR.fullmatch(name) or name.startswith(in_head)))


def untied_for(adapter: TensorSource, description: Description) -> Description:
    """PEFT changes a tied head and its table apart, so the model then needs both."""
    spec = description.spec
    if not description.generates or not spec.head.tied:
        return description
    paths = tuple(f"{PREFIX}{description.hugging_face_path(name)}." for name in ("head", "embedding"))
    if not any(name.startswith(paths) for name in adapter.tensors):
        return description
    return replace(description, spec=replace(spec, head=replace(spec.head, tied=False)), head_copies_table=True)


class AdaptedBase:
    """The base's tensors with those changes, by the model's names. They are packed and sharded as any others."""

    def __init__(self, model: Model, base: TensorSource, config: dict[str, Any], adapter: TensorSource) -> None:
        description, base = model.description, renamed_for(model, base)
        self.name, self._config, self._adapter = base.name, config, adapter
        self._places: dict[str, tuple[TensorSource, str]] = {name: (base, name) for name in base.tensors}
        self._factored: set[str] = set()
        shapes = {name: each.variable.get_value().shape for each in model.parameters() for name in each.tensors}
        changes = changes_to_base(adapter, description)
        # Beside its factors PEFT may save a layer's own weight, which a tied head then shares.
        for name in (name for name in changes if ".base_layer." in name):
            self._replace(name, shapes)
        if description.head_copies_table:
            head, table = (f"{description.hugging_face_path(name)}.weight" for name in ("head", "embedding"))
            if table in self._places:
                self._places.setdefault(head, self._places[table])
        for name in (name for name in changes if ".base_layer." not in name):
            if (factor := _TABLE_FACTOR.fullmatch(name)) and f"{factor[1].removeprefix(PREFIX)}.weight" in shapes:
                self._factored.add(f"{factor[1].removeprefix(PREFIX)}.weight")
            else:
                self._replace(name, shapes)
        self.tensors = {name: source.tensors[stored] for name, (source, stored) in self._places.items()}
        self._check(description, shapes)

    def read(self, tensor: str, index: Index = ()) -> np.ndarray:
        source, stored = self._places[tensor]
        values = source.read(stored, index)
        if tensor not in self._factored:
            return values
        rows, columns = (*index, slice(None), slice(None))[:2]
        a, b = _table_factors(tensor)
        rank, scale = rank_and_scale(self._config, tensor.removesuffix(".weight"))
        of_rows = self._adapter.read(a, (slice(0, rank), rows)).astype(np.float32)
        return values + scale * (self._adapter.read(b, (columns,)).astype(np.float32) @ of_rows).T

    def _replace(self, stored: str, shapes: dict[str, tuple[int, ...]]) -> None:
        name = stored.removeprefix(PREFIX).replace(".base_layer.", ".")
        if name not in shapes:
            raise CheckpointError(f"{self._adapter.name} holds {stored}, which has no place in {self.name}.")
        self._places[name] = self._adapter, stored

    def _check(self, description: Description, shapes: dict[str, tuple[int, ...]]) -> None:
        table = f"{description.hugging_face_path('embedding')}.weight"
        if table in self._places and self._places[table][0] is self._adapter:
            rows = self.tensors[table].shape[0]
            if rows != description.spec.vocab_size:
                raise CheckpointError(
                    f"{self._adapter.name} has a token table of {rows:,} rows, and the model has "
                    f"{description.spec.vocab_size:,}. Set model.config_overrides.vocab_size={rows}, "
                    "and model.tokenizer to the tokenizer that it was trained with."
                )
        for name in self._factored:
            if name not in self._places or len(shapes[name]) != 2:
                raise CheckpointError(f"{self._adapter.name} adapts {name}, which {self.name} has in no plain form.")
            rank, _ = rank_and_scale(self._config, name.removesuffix(".weight"))
            a, b = _table_factors(name)
            check_tensors({a: (rank, shapes[name][0]), b: (shapes[name][1], rank)}, self._adapter)


def _table_factors(weight: str) -> tuple[str, str]:
    path = PREFIX + weight.removesuffix(".weight")
    return f"{path}.lora_embedding_A", f"{path}.lora_embedding_B"
