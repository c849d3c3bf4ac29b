"""What a layer keeps of a sequence between steps of generation: a KV cache or a recurrent state."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from elm.ops.attention.kv_cache import kv_head_copies, pool_dtype, stored_heads
from elm.ops.runtime import Runtime
from elm.parallel.mesh import MeshAxes

Pool = tuple[Any, ...]
"""The arrays that hold one group's state for all sequences, or their shapes."""


@dataclass(frozen=True)
class StateKind:
    """How the state grows. All layers of one kind share one page table, whatever their shapes.

    - paged: a page for every `page_size` tokens.
    - windowed: the same, and pages are freed once the window has passed them.
    - recurrent: one slot, which each step overwrites.
    - cross: pages for the encoder's tokens, written once.
    """

    name: Literal["paged", "windowed", "recurrent", "cross"]
    window: int | None = None

    @property
    def shareable(self) -> bool:
        """Whether a sequence's state holds that of each of its prefixes. If not, the prefix cache takes snapshots."""
        return self.name != "recurrent"

    @property
    def rewindable(self) -> bool:
        """Whether rejected draft tokens can be forgotten. If not, they are kept out of the stored state."""
        return self.name != "recurrent"


PAGED, RECURRENT, CROSS = StateKind("paged"), StateKind("recurrent"), StateKind("cross")


@dataclass(frozen=True)
class StateSpec(ABC):
    """Layers with equal specs are a group, and share one pool."""

    kind: StateKind

    @property
    def key(self) -> str:
        return repr(self)

    @abstractmethod
    def arrays(self, layers: int, pages: int, page_size: int, runtime: Runtime, kv_format: str | None) -> Pool:
        """Return the group's pool, as shapes with shardings. A recurrent state has a slot for each of the `pages`."""


@dataclass(frozen=True)
class KVState(StateSpec):
    heads: int
    kv_heads: int
    head_size: int

    def arrays(self, layers: int, pages: int, page_size: int, runtime: Runtime, kv_format: str | None) -> Pool:
        layout = runtime.layout
        split, size = layout.spec(("heads",), (self.heads,))[0], self.head_size
        ways = layout.ways("heads") if split else 1
        count = self.kv_heads * kv_head_copies(self.heads, self.kv_heads, ways) // ways
        if self.kind != CROSS:
            count, size = stored_heads(layout.platform, count, size)
        return _pages((layers, pages, page_size, 2 * count * ways, size), split, runtime, kv_format)


@dataclass(frozen=True)
class LatentState(StateSpec):
    size: int

    def arrays(self, layers: int, pages: int, page_size: int, runtime: Runtime, kv_format: str | None) -> Pool:
        return _pages((layers, pages, page_size, 1, self.size), None, runtime, kv_format)


@dataclass(frozen=True)
class RecurrentState(StateSpec):
    """A convolution's last inputs and, for linear attention, a matrix for each head. Both are kept in fp32."""

    conv: tuple[int, int]
    matrices: tuple[int, int, int] | None = None

    def arrays(self, layers: int, pages: int, page_size: int, runtime: Runtime, kv_format: str | None) -> Pool:
        parts = [(self.conv, (None, None)), (self.matrices, ("heads", None, None))]
        return tuple(
            jax.ShapeDtypeStruct(
                (layers, pages, *shape),
                jnp.float32,
                sharding=runtime.layout.sharding((None, None, *axes), (1, 1, *shape)),
            )
            for shape, axes in parts
            if shape is not None
        )


def _pages(shape: tuple[int, ...], split: MeshAxes, runtime: Runtime, kv_format: str | None) -> Pool:
    """Return the shapes of the pool and of its scales, if it is quantized."""
    sharding = NamedSharding(runtime.layout.mesh, PartitionSpec(None, None, None, split))
    scales = jax.ShapeDtypeStruct(shape[:-1], jnp.float32, sharding=sharding) if kv_format else None
    return jax.ShapeDtypeStruct(shape, pool_dtype(runtime, kv_format), sharding=sharding), scales
