"""The NF4 format, under the names that the importers use."""

from elm.quant.format import NF4 as FORMAT  # noqa: F401
from elm.quant.format import NF4_LEVELS as LEVELS  # noqa: F401
