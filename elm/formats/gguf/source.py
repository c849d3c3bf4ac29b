"""A GGUF file's tensors, shown as a Hugging Face checkpoint's. Packed matrices stay packed."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import gguf
import numpy as np

from elm.console import notice_once
from elm.errors import CheckpointError
from elm.formats.gguf.architectures import ARCHITECTURES
from elm.formats.gguf.blocks import BLOCK, FLOATS, LAYOUTS, blocks_in, layout_of, scales_and_zeros
from elm.formats.gguf.checkpoint import GgufFile
from elm.formats.gguf.container import Container, Tensor
from elm.formats.gguf.tensors import gguf_name, has_one_added, moves_columns, reordered
from elm.formats.quantized import CODES, SCALES, stored_parts
from elm.formats.source import Index, TensorInfo, require_finite
from elm.layers.linear import Embedding, Matrix
from elm.models.base import Model
from elm.models.description import Description
from elm.models.parameters import Parameter
from elm.models.quantizer import QuantPlan
from elm.models.rules import Rule
from elm.quant.packed import abstract_packed

_VALUES_AT_ONCE = 2**20


class StoredBytes:
    """The file's tensors under their GGUF names, as rows of bytes."""

    def __init__(self, file: GgufFile) -> None:
        self.name, self._stored = file.name, file.container.tensors
        self.tensors = {
            name: TensorInfo((math.prod(stored.shape[:-1]), stored.row_bytes), np.dtype(np.uint8))
            for name, stored in self._stored.items()
        }

    def read(self, tensor: str, index: Index = ()) -> np.ndarray:
        return np.array(self._stored[tensor].rows()[index])


@dataclass(frozen=True)
class _Weight:
    """One layer's or one expert's parameter."""

    parameter: Parameter
    name: str
    stored_name: str
    stored: Tensor
    shape: tuple[int, ...]
    first_row: int
    reorder: Callable[[np.ndarray], np.ndarray]
    stays_packed: bool

    @property
    def is_rounded(self) -> bool:
        """Whether it is decoded and quantized again, to Q8_0."""
        return self.stays_packed and self.stored.type not in LAYOUTS

    def part(self, ending: str, index: Index, saved_scales: np.ndarray | None = None) -> np.ndarray:
        """Read its values, or one array of its packed form. Reading codes also fills those rows of `saved_scales`."""
        if len(self.shape) == 1:
            values = gguf.dequantize(np.array(self.stored.rows()), self.stored.type).ravel()
            values = values[self._order(axis=0)] - has_one_added(self.parameter)
            return (np.log(-values) if self.stored_name.endswith(".ssm_a") else values)[index]
        rows, *columns = index or (slice(None),)
        if ending == SCALES and saved_scales is not None and not np.isnan(saved_scales[rows]).any():
            return saved_scales[rows, *columns]
        order, wanted, parts = self._order(axis=0), np.arange(self.shape[0])[rows], []
        for piece in np.array_split(wanted, max(1, len(wanted) * self.shape[1] // _VALUES_AT_ONCE)):
            stored = self.stored.rows()[self.first_row + order[piece]]
            if not ending:
                values = gguf.dequantize(stored, self.stored.type)
                values = values[:, self._order(axis=1)] if moves_columns(self.stored_name) else values
                parts.append(values[:, *columns])
                continue
            blocks = blocks_in(stored, self.stored.type)
            parts.append(self._packed(ending, blocks, len(piece))[:, *columns])
            if saved_scales is not None:
                saved_scales[piece] = self._packed(SCALES, blocks, len(piece))
        return np.concatenate(parts)

    def _order(self, axis: int) -> np.ndarray:
        """Return the index in the file of each row or each column."""
        places = np.arange(self.shape[axis])
        if (axis == 1) != moves_columns(self.stored_name):
            return places
        return np.argsort(self.reorder(np.expand_dims(places, 1 - axis)).ravel())

    def _packed(self, ending: str, blocks: np.ndarray, rows: int) -> np.ndarray:
        layout = layout_of(self.stored.type)
        part: Any = layout.codes(blocks) if ending == CODES else scales_and_zeros(layout, blocks)[ending != SCALES]
        part = part.reshape(rows, self.shape[1] // BLOCK, -1)
        if moves_columns(self.stored_name):
            part = part[:, self._order(axis=1)[::BLOCK] // BLOCK]
        part = part.reshape(rows, -1)
        return part[:, ::2] | part[:, 1::2] << 4 if ending == CODES and layout.scheme.format.bits == 4 else part


def gguf_plan(model: Model, container: Container) -> QuantPlan:
    """Return the layers that stay packed, with their schemes."""
    packed = (weight for weight in _weights(model, container) if weight.stays_packed)
    return {weight.name.removesuffix(".weight"): layout_of(weight.stored.type).scheme for weight in packed}


class GgufSource:
    def __init__(self, model: Model, file: GgufFile) -> None:
        description, weights = model.description, list(_weights(model, file.container))
        self.name, stored = file.name, file.weights.tensors
        used = {weight.stored_name for weight in weights}
        # Unused tensors keep their GGUF names, under which the loader refuses them.
        self.tensors = {
            name: info
            for name, info in stored.items()
            if name not in used and not _is_spare(name, description, file.container)
        }
        self._readers: dict[str, Callable[[Index], np.ndarray]] = {}
        self._assembled = lru_cache(maxsize=1)(self._assemble)
        self._pieces: dict[str, list[tuple[_Weight, Rule]]] = defaultdict(list)
        self._last_rounded: Parameter | None = None
        self._scales: dict[str, np.ndarray] = {}
        for weight in weights:
            self._add(weight)
        if rounded := {weight.stored.type.name for weight in weights if weight.is_rounded}:
            notice_once(f"The {', '.join(sorted(rounded))} tensors of {self.name} are held as Q8_0, which is finer.")

    def _add(self, weight: _Weight) -> None:
        if weight.stays_packed:
            packed = abstract_packed(weight.shape, layout_of(weight.stored.type).scheme)
            parts = {ending: TensorInfo(part.shape, part.dtype) for ending, part in stored_parts(packed).items()}
        elif rule := weight.parameter.rules.get(weight.name):
            self.tensors[str(rule.tensor)] = TensorInfo(rule.locate(weight.shape)[0], np.dtype(np.float32))
            self._pieces[str(rule.tensor)].append((weight, rule))
            return
        else:
            parts = {"": TensorInfo(weight.shape, np.dtype(np.float32))}
        for ending, info in parts.items():
            self.tensors[weight.name + ending] = info
            self._readers[weight.name + ending] = partial(self._read_part, weight, ending)

    def read(self, tensor: str, index: Index = ()) -> np.ndarray:
        values = self._readers[tensor](index) if tensor in self._readers else self._assembled(tensor)[index]
        return require_finite(values, tensor, self.name)

    def _read_part(self, weight: _Weight, ending: str, index: Index) -> np.ndarray:
        """Keep the scales that requantizing gives, because the loader reads a parameter's codes and then its scales."""
        if not weight.is_rounded:
            return weight.part(ending, index)
        if weight.parameter is not self._last_rounded:
            self._last_rounded, self._scales = weight.parameter, {}
        if weight.name not in self._scales:
            self._scales[weight.name] = np.full(self.tensors[weight.name + SCALES].shape, np.nan, np.float16)
        return weight.part(ending, index, self._scales[weight.name])

    def _assemble(self, tensor: str) -> np.ndarray:
        whole = np.zeros(*self.tensors[tensor])
        for weight, rule in self._pieces[tensor]:
            whole[rule.locate(weight.shape)[1]] = rule.store(weight.part("", ()))
        return whole


def _weights(model: Model, container: Container) -> Iterator[_Weight]:
    """Yield the model's weights that the file holds."""
    description = model.description
    tensors, architecture = container.tensors, ARCHITECTURES[description.family.model_type]
    for parameter in model.parameters():
        count = len(parameter.names) // len(parameter.layers or [0])
        for position, layer in enumerate(parameter.layers or [None]):
            unfused = gguf_name(parameter.name, layer, architecture) or ""
            # llama.cpp's converter may put each expert's gate and up projection in one tensor.
            name = unfused if unfused in tensors else re.sub("ffn_(gate|up)_exps", "ffn_gate_up_exps", unfused)
            if (stored := tensors.get(name)) is None:
                continue
            has_experts, parts = "experts" in parameter.variable.axes, 1 if name == unfused else 2
            if has_experts and stored.shape[:-2] != (count,):
                raise CheckpointError(f"{description.checkpoint.name} is damaged: {name} is not of {count} experts.")
            shape = (stored.shape[1] // parts, stored.shape[2]) if has_experts else stored.shape
            block = None if layer is None else description.spec.blocks[layer]
            reorder = partial(reordered, unfused, block=block, architecture=architecture)
            stays_packed = stored.type not in FLOATS and _may_be_packed(parameter, block, description)
            for expert in range(count):
                first_row = shape[0] * (expert * parts + (parts == 2 and "ffn_up" in unfused))
                path = parameter.names[position * count + expert]
                yield _Weight(parameter, path, name, stored, shape, first_row, reorder, stays_packed)


def _may_be_packed(parameter: Parameter, block: Any, description: Description) -> bool:
    module = parameter.module
    if parameter.attribute != "weight" or not isinstance(module, Matrix):
        return False
    if block is None and (description.tokens.rows or description.head_copies_table):
        return False  # The embeddings and lm_head are rebuilt from their values.
    if parameter.name.endswith("linear_attention.out_proj.weight"):
        return block.mixer.value_size % BLOCK == 0  # Its columns move, a head at a time.
    return module.quantizable or isinstance(module, Embedding)


def _is_spare(name: str, description: Description, container: Container) -> bool:
    """Whether it holds RoPE factors, which the config has too, or is a tensor that a folder's loader would skip."""
    if (match := re.match(r"blk\.(\d+)\.(\w+)", name)) is None:
        return name.startswith(("rope_freqs.", "rope_factors_")) or (
            name == "output.weight" and not description.generates
        )
    layer, keys = int(match[1]), container.keys
    if layer >= len(description.spec.blocks):
        # Multi-token prediction layers follow the last layer.
        return description.stored_depth <= layer < keys[f"{keys['general.architecture']}.block_count"]
    reuses_keys = getattr(description.spec.blocks[layer].mixer, "reuses_state", False)
    return reuses_keys and match[2] in ("attn_k", "attn_v", "attn_k_norm")
