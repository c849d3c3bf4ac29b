"""GPTQ and AWQ, which both store integers in 32-bit words, with the outputs on the last axis."""

import re
from collections.abc import Iterator
from typing import Annotated, Literal

import numpy as np
from pydantic import BeforeValidator, Field, field_validator

from elm.errors import CheckpointError
from elm.formats.packed.base import (
    FLOATS,
    Expected,
    ForeignImporter,
    Weight,
    block_size,
    by_group,
    field_of,
    gather,
    is_listed,
    numbers,
    signed,
    words_of,
)
from elm.formats.source import TensorSource
from elm.quant.format import integers
from elm.quant.packed import Scheme

# The position of each of eight outputs in their word.
_AWQ_ORDER = np.array([0, 4, 1, 5, 2, 6, 3, 7])
Gemm = Annotated[Literal["gemm"], BeforeValidator(lambda name: str(name).lower())]


class _GroupedIntegers(ForeignImporter):
    """What the two layouts share: a scale and a zero point for each output and each group of inputs."""

    splits_experts = True

    bits: int
    group_size: int
    pack_dtype: Literal["int32"] = "int32"
    lm_head: bool = False
    modules_to_not_convert: tuple[str, ...] = ()

    def scales(self, source: TensorSource, weight: Weight, rows: slice, starts: np.ndarray) -> np.ndarray:
        return gather(source, f"{weight.path}.scales", starts // self._group(weight), numbers(rows)).T

    def _tensors(self, weight: Weight, qweight: tuple[int, int]) -> dict[str, Expected]:
        groups = -(-weight.columns // self._group(weight))
        return {
            f"{weight.path}.qweight": Expected(qweight, ("int32",)),
            f"{weight.path}.qzeros": Expected((groups, self._words(weight.rows)), ("int32",)),
            f"{weight.path}.scales": Expected((groups, weight.rows), FLOATS),
        }

    def _words(self, codes: int) -> int:
        return -(-codes * self.bits // 32)

    def _group(self, weight: Weight) -> int:
        return weight.columns if self.group_size == -1 else self.group_size


class Gptq(_GroupedIntegers):
    """As AutoGPTQ and GPTQModel store it: each word runs along the inputs."""

    inert = frozenset(
        {"damp_percent", "damp_auto_increment", "true_sequential", "act_group_aware", "hyb_act", "mse", "meta"}
        | {"dataset", "tokenizer", "batch_size", "pad_token_id", "model_seqlen", "cache_block_outputs"}
        | {"block_name_to_quantize", "module_name_preceding_first_block", "model_name_or_path", "model_file_base_name"}
        | {"backend", "use_cuda_fp16", "use_exllama", "disable_exllama", "exllama_config", "max_input_length"}
    )

    bits: Literal[2, 4, 8]
    group_size: Annotated[int, Field(gt=0, multiple_of=4)] | Literal[-1] = 128
    sym: bool = True
    desc_act: bool = False
    static_groups: bool = False
    checkpoint_format: Literal["gptq", "gptq_v2"] | None = None
    format: Literal["gptq", "gptq_v2"] = "gptq"
    method: Literal["gptq"] = "gptq"
    is_marlin_format: Literal[False] = False
    modules_in_block_to_quantize: tuple[list[str], ...] = ()
    dynamic: dict[str, object] = Field(default_factory=dict)
    """By pattern, settings for some layers. A pattern that begins with `-:` leaves its layers plain."""

    @field_validator("dynamic")
    @classmethod
    def _only_excludes(cls, dynamic: dict[str, object]) -> dict[str, object]:
        for pattern, settings in dynamic.items():
            if settings and not pattern.startswith("-:"):
                raise ValueError(f"its `dynamic` gives {pattern} settings of its own, which elm cannot read")
        return {pattern: settings for pattern, settings in dynamic.items() if pattern.startswith("-:")}

    def packs(self, weight: Weight) -> bool:
        if not weight.in_block:
            return weight.is_linear and self.lm_head
        named = [name for names in self.modules_in_block_to_quantize for name in names]
        excluded = any(re.match(pattern.removeprefix("-:"), weight.path) for pattern in self.dynamic)
        excluded = excluded or is_listed(weight.path, self.modules_to_not_convert)
        return weight.is_linear and not excluded and (not named or is_listed(weight.path, named))

    def scheme(self, weight: Weight) -> Scheme | None:
        if weight.is_fused:
            return None
        size = block_size(weight.columns, self.group_size)
        return Scheme(integers(self.bits, self.sym), size, "float16", not self.sym, self._is_reordered)

    def tensors(self, weight: Weight) -> dict[str, Expected]:
        order = {f"{weight.path}.g_idx": Expected((weight.columns,), ("int32",))} if self._is_reordered else {}
        return self._tensors(weight, (self._words(weight.columns), weight.rows)) | order

    def verify(self, source: TensorSource, weight: Weight) -> Iterator[str]:
        columns, group = np.arange(weight.columns), self._group(weight)
        if not self._is_reordered and (groups := f"{weight.path}.g_idx") in source.tensors:
            if not np.array_equal(source.read(groups), columns // group):
                raise CheckpointError(f"{source.name} has reordered groups in {groups}, against its desc_act.")
            yield groups
        middle = 0 if self.bits == 8 else 2 ** (self.bits - 1)
        if self.sym and (self.zeros(source, weight, slice(0, weight.rows), columns[::group]) != middle).any():
            raise CheckpointError(f"{source.name} says sym=true, but {weight.path}.qzeros are not all in the middle.")
        # AutoGPTQ gave every layer a bias, of zeros where the model has none.
        if not weight.has_bias and (bias := f"{weight.path}.bias") in source.tensors and not source.read(bias).any():
            yield bias

    def codes(self, source: TensorSource, weight: Weight, rows: slice, span: slice) -> np.ndarray:
        name = f"{weight.path}.qweight"
        words, within = words_of(span, source.tensors[name].shape[0])
        codes = np.ascontiguousarray(source.read(name, (words, rows)).T).view(np.uint8)[:, within]
        return signed(codes, self.bits)

    def zeros(self, source: TensorSource, weight: Weight, rows: slice, starts: np.ndarray) -> np.ndarray:
        word, place = np.divmod(numbers(rows), 32 // self.bits)
        words = gather(source, f"{weight.path}.qzeros", starts // self._group(weight), word).view(np.uint32)
        if (self.checkpoint_format or self.format) == "gptq":
            # The first version stores each zero point less 1. GPTQModel subtracts that from whole words.
            words = words + np.uint32(0xFFFFFFFF // (2**self.bits - 1))
        return signed(field_of(words, place, self.bits).T, self.bits)

    def order(self, source: TensorSource, weight: Weight) -> np.ndarray:
        return by_group(source, f"{weight.path}.g_idx", self._group(weight))

    @property
    def _is_reordered(self) -> bool:
        return self.desc_act and not self.static_groups and self.group_size != -1


class Awq(_GroupedIntegers):
    """AutoAWQ's GEMM layout: each word runs along the outputs."""

    # This layout stores its zero points even where they are all in the middle.
    inert = frozenset({"zero_point", "sym", "do_fuse", "fuse_max_seq_len", "modules_to_fuse", "exllama_config", "meta"})

    bits: Literal[4] = 4
    group_size: Annotated[int, Field(gt=0, multiple_of=2)] | Literal[-1] = 128
    method: Literal["awq"] = "awq"
    version: Gemm = "gemm"
    format: Gemm = "gemm"
    checkpoint_format: Gemm = "gemm"
    backend: Literal["autoawq", "auto"] = "auto"
    """`llm-awq` has a layout of its own."""
    desc_act: Literal[False] = False

    def packs(self, weight: Weight) -> bool:
        skipped = is_listed(weight.path, self.modules_to_not_convert)
        return weight.is_linear and (weight.in_block or self.lm_head) and not skipped

    def scheme(self, weight: Weight) -> Scheme | None:
        size = block_size(weight.columns, self.group_size)
        return None if weight.is_fused else Scheme(integers(4, symmetric=False), size, "float16", zero_point=True)

    def tensors(self, weight: Weight) -> dict[str, Expected]:
        return self._tensors(weight, (weight.columns, self._words(weight.rows)))

    def codes(self, source: TensorSource, weight: Weight, rows: slice, span: slice) -> np.ndarray:
        columns = np.arange(2 * span.start, min(2 * span.stop, weight.columns))
        codes = _unpack_awq(source, f"{weight.path}.qweight", columns, rows)
        return codes[:, ::2] | codes[:, 1::2] << 4

    def zeros(self, source: TensorSource, weight: Weight, rows: slice, starts: np.ndarray) -> np.ndarray:
        return _unpack_awq(source, f"{weight.path}.qzeros", starts // self._group(weight), rows)


def _unpack_awq(source: TensorSource, tensor: str, inputs: np.ndarray, rows: slice) -> np.ndarray:
    word, place = np.divmod(numbers(rows), 8)
    return field_of(gather(source, tensor, inputs, word), _AWQ_ORDER[place], 4).T
