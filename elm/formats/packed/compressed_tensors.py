"""compressed-tensors, as llm-compressor writes it: integers in 32-bit words, or int8 or fp8 in bytes."""

import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, PositiveInt, model_validator

from elm.errors import CheckpointError
from elm.formats.packed.base import (
    FLOATS,
    Expected,
    ForeignImporter,
    QuantSettings,
    Weight,
    block_size,
    by_group,
    clipped,
    field_of,
    gather,
    numbers,
    present,
    signed,
    words_of,
)
from elm.formats.source import TensorSource
from elm.quant.format import FP8, integers
from elm.quant.packed import Scheme

Format = Literal["pack-quantized", "int-quantized", "float-quantized", "naive-quantized"]


class Weights(QuantSettings):
    inert = frozenset({"observer", "observer_kwargs", "zp_dtype", "scale_dtype"})

    num_bits: Literal[2, 4, 8] = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "block"]
    group_size: Annotated[int, Field(gt=0, multiple_of=4)] | Literal[-1] = -1
    block_structure: tuple[PositiveInt, PositiveInt] = (1, 1)
    dynamic: Literal[False] = False
    actorder: Literal["weight", "static", "group", "dynamic"] | bool = False

    @property
    def is_reordered(self) -> bool:
        """The other kinds of `actorder` only change the order of calibration."""
        return self.strategy == "group" and self.actorder in ("group", "dynamic", True)

    def tile(self, weight: Weight) -> tuple[int, int]:
        """The rows and columns that share a scale."""
        if self.strategy == "block":
            return self.block_structure
        width = self.group_size if self.strategy == "group" and self.group_size > 0 else weight.columns
        return weight.rows if self.strategy == "tensor" else 1, width


class Activations(QuantSettings):
    """elm does not quantize activations. Unless they are `dynamic`, their scales are tensors, which it skips."""

    inert = Weights.inert | (Weights.model_fields.keys() - {"dynamic"})

    dynamic: bool = False


class ConfigGroup(QuantSettings):
    targets: list[str]
    weights: Weights
    input_activations: Activations | None = None
    format: Format | None = None


class Sparsity(QuantSettings):
    """Pruned weights that are stored in full, zeros and all, need nothing more."""

    inert = frozenset({"global_sparsity", "sparsity_structure", "registry_requires_subclass", "targets", "ignore"})

    format: Literal["dense"]


class CompressedTensors(ForeignImporter):
    inert = frozenset({"global_compression_ratio", "version"})
    splits_experts = True

    format: Format | Literal["mixed-precision"]
    config_groups: dict[str, ConfigGroup]
    quantization_status: Literal["compressed", "frozen"] = "compressed"
    ignore: tuple[str, ...] = ()
    sparsity_config: Sparsity | None = None

    @model_validator(mode="after")
    def _has_known_layouts(self) -> Self:
        for name, group in self.config_groups.items():
            args = group.weights
            if self._in_words(group):
                known = args.type == "int" and (args.symmetric or args.strategy in ("group", "channel"))
            else:
                known = args.num_bits == 8 and args.symmetric
            if not known:
                kind = f"{'' if args.symmetric else 'a'}symmetric {args.type}{args.num_bits}"
                raise ValueError(f"elm cannot read its {name}: {kind} as {group.format or self.format}")
        return self

    @property
    def rounds_activations(self) -> bool:
        return any(group.input_activations for group in self.config_groups.values())

    def packs(self, weight: Weight) -> bool:
        return weight.is_linear and not _matches(weight.path, self.ignore)

    def scheme(self, weight: Weight) -> Scheme | None:
        if weight.rule or not self._groups(weight):
            return None
        args = self._groups(weight)[0].weights
        size = block_size(weight.columns, args.tile(weight)[1])
        form = FP8 if args.type == "float" else integers(args.num_bits, args.symmetric)
        return Scheme(form, size, "bfloat16", not args.symmetric, args.is_reordered)

    def tensors(self, weight: Weight) -> dict[str, Expected]:
        group, name = self._groups(weight)[0], f"{weight.path}.weight"
        args, per_word = group.weights, 32 // group.weights.num_bits
        height, width = args.tile(weight)
        tiles = -(-weight.rows // height), -(-weight.columns // width)
        tensors = {f"{name}_scale": Expected(None if args.strategy == "tensor" else tiles, FLOATS)}
        if args.is_reordered:
            tensors[f"{name}_g_idx"] = Expected((weight.columns,), ("int32",))
        if not self._in_words(group):
            dtype = "float8_e4m3fn" if args.type == "float" else "int8"
            return tensors | {name: Expected((weight.rows, weight.columns), (dtype,))}
        tensors[f"{name}_packed"] = Expected((weight.rows, -(-weight.columns // per_word)), ("int32",))
        tensors[f"{name}_shape"] = Expected((2,), ("int64", "int32"))
        if not args.symmetric:
            tensors[f"{name}_zero_point"] = Expected((-(-weight.rows // per_word), tiles[1]), ("int32",))
        return tensors

    def verify(self, source: TensorSource, weight: Weight) -> Iterator[str]:
        args, name = self._groups(weight)[0].weights, f"{weight.path}.weight"
        if args.strategy == "tensor" and source.read(f"{name}_scale").size != 1:
            raise CheckpointError(f"{source.name} says strategy=tensor, but {name}_scale is not one number.")
        # Early versions stored the zero points of symmetric weights too.
        zeros = f"{name}_zero_point"
        if args.symmetric and zeros in source.tensors and not source.read(zeros).any():
            yield zeros
        activations = self._groups(weight)[0].input_activations
        if activations is not None and not activations.dynamic:
            yield from present(source, f"{weight.path}.input_scale", f"{weight.path}.input_zero_point")

    def codes(self, source: TensorSource, weight: Weight, rows: slice, span: slice) -> np.ndarray:
        group, name = self._groups(weight)[0], f"{weight.path}.weight"
        if not self._in_words(group):
            return source.read(name, (rows, clipped(span, weight.columns))).view(np.uint8)
        words, within = words_of(span, source.tensors[f"{name}_packed"].shape[1])
        codes = source.read(f"{name}_packed", (rows, words)).view(np.uint8)[:, within]
        return signed(codes, group.weights.num_bits)

    def scales(self, source: TensorSource, weight: Weight, rows: slice, starts: np.ndarray) -> np.ndarray:
        args, name = self._groups(weight)[0].weights, f"{weight.path}.weight_scale"
        if args.strategy == "tensor":
            return np.full((rows.stop - rows.start, len(starts)), source.read(name).item(), np.float32)
        height, width = args.tile(weight)
        return gather(source, name, numbers(rows) // height, starts // width)

    def zeros(self, source: TensorSource, weight: Weight, rows: slice, starts: np.ndarray) -> np.ndarray:
        args = self._groups(weight)[0].weights
        word, place = np.divmod(numbers(rows), 32 // args.num_bits)
        words = gather(source, f"{weight.path}.weight_zero_point", word, starts // args.tile(weight)[1])
        return signed(field_of(words, place[:, None], args.num_bits), args.num_bits)

    def order(self, source: TensorSource, weight: Weight) -> np.ndarray:
        return by_group(source, f"{weight.path}.weight_g_idx", self._groups(weight)[0].weights.tile(weight)[1])

    def _groups(self, weight: Weight) -> list[ConfigGroup]:
        """Return the groups that target the weight. One that names its path comes before one that names its class."""
        groups = self.config_groups.values()
        by_path = [group for group in groups if _matches(weight.path, group.targets)]
        return by_path + [group for group in groups if "Linear" in group.targets]

    def _in_words(self, group: ConfigGroup) -> bool:
        return (group.format or self.format) == "pack-quantized"


def _matches(path: str, targets: Iterable[str]) -> bool:
    """A multimodal model's config names the text model's layers by their paths inside the wrapper."""
    paths = path, f"language_model.{path}", path.replace("model.", "model.language_model.", 1)
    patterns = (target[3:] if target.startswith("re:") else rf"{re.escape(target)}\Z" for target in targets)
    return any(re.match(pattern, name) for pattern in patterns for name in paths)
