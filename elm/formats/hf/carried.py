"""Tensors that elm does not load, but that an export carries over: towers and multi-token prediction heads."""

import json
import math
import re
from collections.abc import Collection, Iterator
from typing import Any

import jax
import numpy as np

from elm.console import notice_once, warn
from elm.formats.names import Renamed, StoredNames, keeps_wrapper
from elm.formats.packed import importer_of
from elm.formats.packed.base import ForeignImporter, Weight
from elm.formats.quantized import stored_parts
from elm.formats.source import TensorSource
from elm.models.base import Model
from elm.models.description import Description
from elm.ops.matmul.stored import dense
from elm.quant.packed import Scheme, abstract_packed

_LAYER = re.compile(r"^(?:model\.)?layers\.(\d+)\.")
_PACKED_TYPES = ("float8_e4m3fn", "uint8", "int8", "int32")


def announce_towers(description: Description) -> None:
    names = description.storage.names if description.storage else ()
    # No notice for a loaded tower whose last layers are unused.
    loaded = {_component(path) for path in description.vision.names.values()} if description.vision else set()
    if towers := sorted({_component(name) for name in names if description.is_in_idle_tower(name)} - loaded):
        read = "the text and images" if description.vision else "the text model"
        notice_once(f"elm runs {read} of {description.checkpoint.name}, and does not load {', '.join(towers)}.")


def carried_tensors(model: Model) -> Iterator[tuple[str, np.ndarray]]:
    """Yield them as they are stored. Those that another tool packed are dequantized, like the rest of an export."""
    description = model.description
    if description.storage is None or not (names := _carried_names(model)):
        return
    source: TensorSource = Renamed(description.checkpoint.weights, description, ())
    stored, packed = description.storage.names, {}
    if isinstance(importer := importer_of(description), ForeignImporter):
        others = source.tensors.keys() - set(names)
        weights = _packed_weights(importer, source, names)
        packed = {f"{weight.path}.weight": abstract_packed(weight[1:3], scheme) for weight, scheme in weights}
        source = importer.translate_weights(source, weights)
        others |= {name + ending for name, weight in packed.items() for ending in stored_parts(weight)}
        names = _without_unreadable(source, [*sorted(source.tensors.keys() - others), *packed])
    stored_name = StoredNames(description)
    for name in names:
        if name in packed:
            parts = [source.read(name + ending) for ending in stored_parts(packed[name])]
            weight = jax.tree.unflatten(jax.tree.structure(packed[name]), parts)
            value = np.asarray(dense(weight), model.runtime.param_dtype)
        else:
            value = source.read(name)
        if layer := _LAYER.match(name):
            # Multi-token prediction layers follow the last layer, which config overrides may have moved.
            number = int(layer[1])
            if number >= description.stored_depth:
                number += len(description.spec.blocks) - description.stored_depth
            yield stored_name(f"{description.family.prefix}.layers.{number}.{name[layer.end() :]}"), value
        else:
            yield stored.get(name, name), value


def _component(name: str) -> str:
    layer = _LAYER.match(name)
    return f"layers.{layer[1]}" if layer else name.removeprefix("model.").partition(".")[0]


def _carried_names(model: Model) -> list[str]:
    description = model.description
    assert description.storage is not None
    used = {name.rpartition(".")[0] for parameter in model.parameters() for name in parameter.names}
    removed = range(len(description.spec.blocks), description.stored_depth)

    def is_carried(name: str) -> bool:
        if description.is_in_tower(name):
            return keeps_wrapper(description) and description.is_in_idle_tower(name)
        if not description.is_decoder or not description.is_carried(name):
            return False
        layer = _LAYER.match(name)
        module = re.sub(r"\.(weight\..*|\w+)$", "", name)
        is_used = module in used or f"{description.family.prefix}.{module}" in used
        return not is_used and not (layer and int(layer[1]) in removed)

    return list(filter(is_carried, description.storage.names))


def _packed_weights(
    importer: ForeignImporter, source: TensorSource, names: Collection[str]
) -> list[tuple[Weight, Scheme]]:
    found = []
    for name in names:
        path, _, leaf = name.rpartition(".")
        if leaf not in ("weight", "weight_packed", "qweight") or source.tensors[name].dtype.name not in _PACKED_TYPES:
            continue
        if len(shape := _matrix_shape(importer, source, path)) != 2:
            continue
        has_bias = f"{path}.bias" in source.tensors
        weight = Weight(path, shape[0], shape[1], None, is_linear=True, in_block=True, has_bias=has_bias)
        if (scheme := importer.scheme(weight)) and importer.tensors(weight).keys() <= source.tensors.keys():
            found.append((weight, scheme))
    return found


def _matrix_shape(importer: Any, source: TensorSource, path: str) -> tuple[int, ...]:
    """Infer a layer's shape from its packed tensors, since elm reads no config for it."""
    tensors = source.tensors
    if f"{path}.weight_shape" in tensors:
        return tuple(source.read(f"{path}.weight_shape").tolist())
    if (state := f"{path}.weight.quant_state.bitsandbytes__nf4") in tensors:
        return tuple(json.loads(source.read(state).tobytes())["shape"])
    if f"{path}.qweight" in tensors and f"{path}.scales" in tensors:
        rows = tensors[f"{path}.scales"].shape[1]
        return rows, math.prod(tensors[f"{path}.qweight"].shape) * 32 // importer.bits // rows
    return tensors[f"{path}.weight"].shape if f"{path}.weight" in tensors else ()


def _without_unreadable(source: TensorSource, names: list[str]) -> list[str]:
    """Drop components that are still packed. Without a `quantization_config`, codes would be taken for weights."""
    left = (name for name in names if name in source.tensors and source.tensors[name].dtype.name in _PACKED_TYPES)
    if lost := sorted({_component(name) for name in left}):
        warn(f"{source.name} packs {', '.join(lost)} in a way that elm cannot unpack, so the export lacks that.")
    return [name for name in names if _component(name) not in lost]
