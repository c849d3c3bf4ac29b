"""Convert one merge input's tensors to another's names and layout, such as fused or separate experts."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from elm.formats.names import StoredNames, template_of
from elm.formats.source import Index, TensorInfo, TensorSource, check_tensors
from elm.merging.names import bare
from elm.models.description import Description
from elm.models.rules import Rule, Shape, Split, Squeeze


class _MovedPiece(NamedTuple):
    """One layer's or one expert's parameter, where it is stored, and how the other layout stores it."""

    stored: str
    shape: Shape
    rule: Rule
    other_rule: Rule


def common_name(description: Description, stored: str) -> str:
    """Return a name that is the same for every way of naming the tensor."""
    name = description.usual_name(stored)
    for pattern, current in description.wrapper.renames.items() if description.wrapper else ():
        name = re.sub(pattern, current, name)
    module, _, leaf = name.rpartition(".")
    return bare(f"{description.family.aliases.get(module, module)}.{leaf}")


class ConvertedSource:
    """`source`, which `given` describes, in the layout of `other`. It loses its towers if that has no wrapper."""

    def __init__(self, source: TensorSource, given: Description, other: Description) -> None:
        self.name, self._source = source.name, source
        names = {
            common_name(given, name): name for name in source.tensors if other.wrapper or not given.is_in_tower(name)
        }
        stored_name = _stored_names_of(other)
        self._pieces: dict[str, list[_MovedPiece]] = defaultdict(list)
        for parameter in given.family.alternatives():
            if given.rule(parameter) != other.rule(parameter):
                for tensor, piece in _pieces(source, names, parameter, given, other):
                    self._pieces[stored_name(tensor)].append(piece)
        moved = {piece.stored for pieces in self._pieces.values() for piece in pieces}
        self._stored = {stored_name(given.usual_name(name)): name for name in names.values() if name not in moved}
        self.tensors = {name: source.tensors[stored] for name, stored in self._stored.items()}
        for name, (first, *_) in self._pieces.items():
            self.tensors[name] = TensorInfo(first.other_rule.locate(first.shape)[0], source.tensors[first.stored].dtype)

    def read(self, tensor: str, index: Index = ()) -> np.ndarray:
        if tensor in self._stored:
            return self._source.read(self._stored[tensor], index)
        result = np.zeros(*self.tensors[tensor])
        for stored, shape, rule, other_rule in self._pieces[tensor]:
            values = rule.read(partial(self._source.read, stored), shape)
            result[other_rule.locate(shape)[1]] = other_rule.store(values)
        return result[index]


def _stored_names_of(description: Description) -> Callable[[str], str]:
    """Return a function from usual names to stored ones. It uses templates, as another model may have more layers."""
    assert description.storage is not None
    stored = description.storage.names.values()
    templates = {template_of(common_name(description, name)): template_of(name) for name in stored}
    otherwise = StoredNames(description)

    def stored_name(name: str) -> str:
        template = templates.get(template_of(common_name(description, name)))
        return template.format(*re.findall(r"(?<=\.)\d+(?=\.)", name)) if template else otherwise(name)

    return stored_name


def _pieces(
    source: TensorSource, names: dict[str, str], parameter: str, original: Description, other: Description
) -> Iterator[tuple[str, _MovedPiece]]:
    """Yield each piece of a parameter, with the name of its tensor in the other layout."""
    path = original.hugging_face_path(parameter)
    rule, other_rule = (description.rule(parameter) or Rule(()) for description in (original, other))
    for layer, block in enumerate(original.spec.blocks):
        moe = block.feed_forward and block.feed_forward.moe
        experts = moe.router.num_experts if moe and "{expert}" in path else 1
        stored = [bare((rule.tensor or path).format(layer=layer, expert=expert)) for expert in range(experts)]
        if not names.keys() & set(stored):
            continue
        check_tensors({names.get(name, name): None for name in stored}, source)
        for expert, name in enumerate(stored):
            shape = _parameter_shape(rule, source.tensors[names[name]].shape)
            of_expert = rule.for_expert(expert, experts), other_rule.for_expert(expert, experts)
            piece = _MovedPiece(names[name], shape, *of_expert)
            check_tensors({piece.stored: piece.rule.locate(shape)[0]}, source)
            yield (other_rule.tensor or path).format(layer=layer, expert=expert), piece


def _parameter_shape(rule: Rule, shape: Shape) -> Shape:
    for transform in rule.transforms:
        match transform:
            case Squeeze(axis=axis):
                shape = *shape[:axis], *shape[axis + 1 :]
            case Split(parts=parts):
                shape = shape[0] // parts, *shape[1:]
            case _:
                shape = shape[::-1]
    return shape
