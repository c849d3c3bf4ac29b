"""The FLOPs and memory of a part of a block, for estimates that are made before anything is compiled."""

from dataclasses import astuple, dataclass


@dataclass(frozen=True, kw_only=True)
class Cost:
    """The cost of one token. The counts of values are those that `tp` splits."""

    flops: float = 0
    """The FLOPs of the matrix products in a forward pass."""
    kept: float = 0
    """Values that are kept for the backward pass, unless the block is recomputed."""
    kept_by_experts: float = 0
    """Those of `kept` that accelerators compute again under `ep`."""
    working: float = 0
    """Values that the backward pass holds while it is in this block."""
    scores: float = 0
    """Values of a whole score matrix, where one is built."""
    gathered: float = 0
    """Values that `sp` gathers along the sequence."""

    def __add__(self, other: "Cost") -> "Cost":
        sums = map(sum, zip(astuple(self), astuple(other), strict=True))
        return Cost(**dict(zip(self.__dataclass_fields__, sums, strict=True)))
