"""The integer formats, under the name that the importers use."""

from elm.quant.format import integers  # noqa: F401
