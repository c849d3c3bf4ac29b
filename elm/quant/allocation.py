"""Choose the matrices that are worth eight bits, from the errors that four were measured to cause."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

# Eight bits go only where each weight loses this many times the average, and to at most this share of the weights.
_TIMES_AVERAGE, _MAX_SHARE = 2, 0.08


class Loss(NamedTuple):
    path: str
    kind: str
    """The matrix's place in a block."""
    layer: int
    weights: int
    error: float


def worth_more_bits(losses: Sequence[Loss]) -> list[str]:
    """Return the paths of the matrices that lose most for their size.

    Each change of format between layers is one more block to compile. So the first and the last layer, which differ
    most from the rest, are judged on their own, and those between them together.
    """
    ends, groups = {0, max((loss.layer for loss in losses), default=0)}, defaultdict(list)
    for loss in losses:
        groups[loss.kind, loss.layer if loss.layer in ends else None].append(loss)
    room, chosen = _MAX_SHARE * _weights(losses), []
    for group in sorted(groups.values(), key=_error_per_weight, reverse=True):
        if _weights(group) <= room and _error_per_weight(group) > _TIMES_AVERAGE * _error_per_weight(losses):
            room -= _weights(group)
            chosen += [loss.path for loss in group]
    return chosen


def _weights(losses: Sequence[Loss]) -> int:
    return sum(loss.weights for loss in losses)


def _error_per_weight(losses: Sequence[Loss]) -> float:
    return sum(loss.error for loss in losses) / _weights(losses)
