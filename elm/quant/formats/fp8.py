"""The FP8 format, under the name that the importers use."""

from elm.quant.format import FP8 as FORMAT  # noqa: F401
