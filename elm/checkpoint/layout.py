"""Which of a family's layouts a checkpoint has, so that elm reads it and exports it in the same one."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

from elm.checkpoint.quantized import ADAPTER_PARTS, CODES, SCALES, ZEROS
from elm.checkpoint.source import TensorSource
from elm.models.description import Description, Storage
from elm.models.rules import Rule

_NUMBER = re.compile(r"(?<=\.)(\d+|\{layer\}|\{expert\})(?=\.)")
_OWN_PACKED = (*(f".weight{ending}" for ending in (CODES, SCALES, ZEROS)), *ADAPTER_PARTS)


def template_of(name: str) -> str:
    """With `{}` for the number of each layer and expert."""
    return _NUMBER.sub("{}", name)


def with_stored_layout(description: Description, source: TensorSource) -> Description:
    family = description.family
    names = {description.usual_name(stored): stored for stored in source.tensors}
    # elm stores packed experts one by one, whatever the layout.
    templates = {template_of(name) for name in names if not name.endswith(_OWN_PACKED)}
    shapes = {template_of(name): source.tensors[stored].shape for name, stored in names.items()}
    relaid = frozenset(
        parameter
        for parameter, other in family.alternatives().items()
        if _is_stored(description, parameter, other, templates)
        and not (
            _is_stored(description, parameter, family.rules.get(parameter), templates)
            and _has_shape(description, parameter, shapes)
        )
    )
    return replace(description, storage=Storage(names, relaid))


def _is_stored(description: Description, parameter: str, rule: Rule | None, templates: Collection[str]) -> bool:
    """Packing tools change the end of a name, so only the rest is compared."""
    tensor = rule.tensor if rule and rule.tensor else description.hugging_face_path(parameter)
    prefix = f"{description.family.prefix}."
    start = template_of(tensor.removesuffix("weight")).removeprefix(prefix)
    return any(template.removeprefix(prefix).startswith(start) for template in templates)


def _has_shape(description: Description, parameter: str, shapes: Mapping[str, tuple[int, ...]]) -> bool:
    """Where both layouts of the experts have one name, only the shape tells the family's own from the other."""
    own, other = description.family.rules.get(parameter), description.family.other_rules.get(parameter)
    moe = next((block.moe for block in description.spec.blocks if block.moe), None)
    if not (own and other and moe and own.tensor == other.tensor):
        return True
    shape = (moe.hidden_size, moe.size) if ".down_" in parameter else (moe.size, moe.hidden_size)
    stored = shapes.get(template_of(str(own.tensor)))
    # transformers takes a square matrix as it holds it.
    return stored is None or stored[1:] != other.locate(shape)[0][1:]


def for_export(description: Description) -> Description:
    """Where a family is published with fused experts, transformers reads them in no other way."""
    if (storage := description.storage) is None:
        return description
    alternatives = description.family.alternatives()
    relaid = frozenset(parameter for parameter in storage.relaid if alternatives[parameter])
    return replace(description, storage=storage._replace(relaid=relaid))


def keeps_wrapper(description: Description) -> bool:
    """A text model with random weights has no towers, and some wrappers have no class for the task."""
    return bool(description.task_wrapper and (description.storage or description.vision))


class Spelling:
    """From the usual names of a model's tensors to those that its checkpoint gave them."""

    def __init__(self, description: Description) -> None:
        storage, self._description = description.storage, description
        is_unwrapped = description.wrapper is not None and not keeps_wrapper(description)
        self._stored = {} if storage is None or is_unwrapped else storage.names
        self._prefix = f"{description.family.prefix}."
        self._text_prefix = None
        if keeps_wrapper(description):
            assert description.wrapper is not None
            module = description.wrapper.text_module
            inside = (re.match(rf".*{module}\.(model\.)?(?=layers\.)", name) for name in self._stored.values())
            fresh = self._prefix if storage else f"{self._prefix}{module}."
            self._text_prefix = next((match[0] for match in inside if match), fresh)

    def __call__(self, name: str) -> str:
        if self._text_prefix is None or self._description.is_in_tower(name):
            return self._stored.get(name, name)
        if self._description.task == "embedding" or name.startswith(self._prefix):
            return self._text_prefix + name.removeprefix(self._prefix)
        has_head_inside = self._text_prefix == "language_model.model." and name.startswith("lm_head.")
        return self._stored.get(name, f"language_model.{name}" if has_head_inside else name)
