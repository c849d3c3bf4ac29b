"""MXFP4, as gpt-oss stores its experts: 4-bit floats in blocks of 32, each with a power of two for a scale."""

from dataclasses import replace

import numpy as np

from elm.formats.packed.base import Expected, ForeignImporter, Weight, is_listed
from elm.formats.source import TensorSource
from elm.models.rules import Rule, Transpose
from elm.quant.packed import Scheme, scheme_named

_BLOCK, _BLOCK_BYTES = 32, 16


class Mxfp4(ForeignImporter):
    inert = frozenset({"dequantize"})

    modules_to_not_convert: tuple[str, ...] = ()

    def packs(self, weight: Weight) -> bool:
        return not is_listed(weight.path, self.modules_to_not_convert)

    def scheme(self, weight: Weight) -> Scheme | None:
        return scheme_named("mxfp4", _BLOCK) if weight.is_fused and weight.columns % _BLOCK == 0 else None

    def tensors(self, weight: Weight) -> dict[str, Expected]:
        rule = _rule(weight)
        shape, _ = rule.locate((weight.rows, weight.columns // _BLOCK))
        return {
            f"{rule.tensor}_blocks": Expected((*shape, _BLOCK_BYTES), ("uint8",)),
            f"{rule.tensor}_scales": Expected(shape, ("uint8",)),
        }

    def codes(self, source: TensorSource, weight: Weight, rows: slice, span: slice) -> np.ndarray:
        blocks = _read(source, weight, "_blocks", rows, slice(span.start // _BLOCK_BYTES, span.stop // _BLOCK_BYTES))
        return blocks.reshape(len(blocks), -1)

    def scales(self, source: TensorSource, weight: Weight, rows: slice, starts: np.ndarray) -> np.ndarray:
        return _read(source, weight, "_scales", rows, slice(int(starts[0]) // _BLOCK, int(starts[-1]) // _BLOCK + 1))


def _rule(weight: Weight) -> Rule:
    """Packed experts are [out, in], though plain ones are stored transposed."""
    assert weight.rule is not None
    return replace(weight.rule, transforms=tuple(each for each in weight.rule.transforms if each != Transpose()))


def _read(source: TensorSource, weight: Weight, ending: str, rows: slice, blocks: slice) -> np.ndarray:
    rule = _rule(weight)
    _, index = rule.locate((weight.rows, weight.columns // _BLOCK), (rows, blocks))
    box = source.read(f"{rule.tensor}{ending}", tuple(slice(part.start, part.stop) for part in index))
    return rule.load(box[tuple(slice(None, None, part.step) for part in index)])
