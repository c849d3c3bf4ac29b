"""How a checkpoint stores a parameter, where that is not how elm holds it.

Each transform can be undone, so one rule drives import and export alike. It maps an index to the stored tensor's, so
that a device reads only its own part.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

Shape = tuple[int, ...]
Index = tuple[slice, ...]


class Transform(Protocol):
    def stored_shape(self, shape: Shape) -> Shape: ...

    def stored_index(self, index: Index, shape: Shape) -> Index: ...

    def load(self, piece: np.ndarray) -> np.ndarray: ...

    def store(self, piece: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True)
class Transpose:
    """The matrix is stored as [in, out]."""

    def stored_shape(self, shape: Shape) -> Shape:
        return shape[::-1]

    def stored_index(self, index: Index, shape: Shape) -> Index:
        return index[::-1]

    def load(self, piece: np.ndarray) -> np.ndarray:
        return piece.T

    store = load


@dataclass(frozen=True)
class Split:
    """The parameter is one of several equal `parts` of the tensor's rows, which follow one another or alternate."""

    part: int
    parts: int
    interleaved: bool = False

    def stored_shape(self, shape: Shape) -> Shape:
        return shape[0] * self.parts, *shape[1:]

    def stored_index(self, index: Index, shape: Shape) -> Index:
        first, step = (self.part, self.parts) if self.interleaved else (self.part * shape[0], 1)
        rows = range(first, first + shape[0] * step, step)[index[0]]
        return slice(rows[0], rows[-1] + 1, rows.step), *index[1:]

    def load(self, piece: np.ndarray) -> np.ndarray:
        return piece

    store = load


@dataclass(frozen=True)
class Squeeze:
    """The tensor has one more axis. The parameter is at `place` on it."""

    axis: int
    place: int = 0
    size: int = 1

    def stored_shape(self, shape: Shape) -> Shape:
        return *shape[: self.axis], self.size, *shape[self.axis :]

    def stored_index(self, index: Index, shape: Shape) -> Index:
        return *index[: self.axis], slice(self.place, self.place + 1), *index[self.axis :]

    def load(self, piece: np.ndarray) -> np.ndarray:
        return piece.squeeze(self.axis)

    def store(self, piece: np.ndarray) -> np.ndarray:
        return np.expand_dims(piece, self.axis)


@dataclass(frozen=True)
class Flatten:
    """A convolution's kernel is stored with this shape, and held as one axis, which is never split."""

    shape: Shape

    def stored_shape(self, shape: Shape) -> Shape:
        return shape[0], *self.shape

    def stored_index(self, index: Index, shape: Shape) -> Index:
        return index[0], *(slice(0, size) for size in self.shape)

    def load(self, piece: np.ndarray) -> np.ndarray:
        return piece.reshape(len(piece), -1)

    def store(self, piece: np.ndarray) -> np.ndarray:
        return piece.reshape(len(piece), *self.shape)


@dataclass(frozen=True)
class Stack(Squeeze):
    """The tensor holds all of a layer's experts along its first axis."""

    axis: int = 0


@dataclass(frozen=True)
class Rule:
    transforms: tuple[Transform, ...]
    """The transforms, in the order that leads from the stored tensor to the parameter."""
    tensor: str | None = None
    """The stored tensor's name, if the family's `names` do not give it. It may hold `{layer}`."""

    def for_expert(self, expert: int, experts: int) -> "Rule":
        placed = (
            replace(transform, place=expert, size=experts) if isinstance(transform, Stack) else transform
            for transform in self.transforms
        )
        return replace(self, transforms=tuple(placed))

    def locate(self, shape: Shape, index: Index = ()) -> tuple[Shape, Index]:
        """Return the shape of the stored tensor, and where a part of the parameter lies in it."""
        index = index or tuple(slice(0, size) for size in shape)
        for transform in reversed(self.transforms):
            shape, index = transform.stored_shape(shape), transform.stored_index(index, shape)
        return shape, index

    def read(self, read_stored: Callable[[Index], np.ndarray], shape: Shape, index: Index = ()) -> np.ndarray:
        """Read a part of the parameter. `read_stored` is given only contiguous slices of the stored tensor."""
        _, place = self.locate(shape, index)
        box = read_stored(tuple(slice(part.start, part.stop) for part in place))
        return self.load(box[tuple(slice(None, None, part.step) for part in place)])

    def load(self, piece: np.ndarray) -> np.ndarray:
        for transform in self.transforms:
            piece = transform.load(piece)
        return piece

    def store(self, piece: np.ndarray) -> np.ndarray:
        for transform in reversed(self.transforms):
            piece = transform.store(piece)
        return piece


def squeezed(*axes: int) -> Rule:
    """Return the rule for a tensor with extra axes of size 1, which are removed one after another."""
    return Rule(tuple(map(Squeeze, axes)))


def fused_experts(module: str, stored: str, *, transposed: bool = False, gated: bool = True) -> dict[str, Rule]:
    """Return rules for the experts of `module`, which `stored` holds fused as `gate_up_proj` and `down_proj`."""
    one: tuple[Transform, ...] = (Stack(), Transpose()) if transposed else (Stack(),)
    if not gated:
        return {f"{module}.{name}_experts.weight": Rule(one, f"{stored}.{name}_proj") for name in ("up", "down")}
    return {
        f"{module}.gate_experts.weight": Rule((*one, Split(0, 2)), f"{stored}.gate_up_proj"),
        f"{module}.up_experts.weight": Rule((*one, Split(1, 2)), f"{stored}.gate_up_proj"),
        f"{module}.down_experts.weight": Rule(one, f"{stored}.down_proj"),
    }
