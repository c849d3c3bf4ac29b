"""The interface of the part of a block that mixes tokens, such as attention."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from flax import nnx

from elm.layers.cost import Cost
from elm.layers.state import StateSpec
from elm.ops.rope import Rope
from elm.ops.runtime import Runtime


@dataclass(frozen=True, kw_only=True)
class MixerSpec(ABC):
    """A mixer. Its module maps `(x, context, state)` to `(output, state)`. The state is None in training."""

    name: ClassVar[str]
    """The module's name in its block, and so in a family's `names`."""

    hidden_size: int
    rope: Rope | None = None
    causal: bool = True
    input_scale: float = 1
    output_scale: float = 1
    reuses_state: bool = False
    """Whether it reads the state of the previous layer of its group, instead of keeping its own."""

    @property
    @abstractmethod
    def state(self) -> StateSpec: ...

    @property
    @abstractmethod
    def parallel_units(self) -> int:
        """The number that `tp` must divide to split the work, such as the heads."""

    @abstractmethod
    def cost(self, length: float) -> Cost: ...

    @abstractmethod
    def build(self, runtime: Runtime, init_std: float) -> nnx.Module: ...


@dataclass(frozen=True, kw_only=True)
class MultiHeadSpec(MixerSpec):
    """A mixer whose heads `tp` splits."""

    heads: int

    @property
    def parallel_units(self) -> int:
        return self.heads
