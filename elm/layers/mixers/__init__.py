"""What a block asks of the part that mixes tokens."""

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
    """Its module is called with `(x, context, state)`, and returns `(output, state)`. The state is None in training."""

    name: ClassVar[str]
    """The module's name in its block, and so in a family's `names`."""

    hidden_size: int
    rope: Rope | None = None
    causal: bool = True
    input_scale: float = 1
    output_scale: float = 1
    reuses_state: bool = False
    """It reads the state of the last layer before it in its group, and has none of its own."""

    @property
    @abstractmethod
    def state(self) -> StateSpec: ...

    @property
    @abstractmethod
    def parallel_units(self) -> int:
        """What `tp` must divide to split the work."""

    @abstractmethod
    def cost(self, length: float) -> Cost: ...

    @abstractmethod
    def build(self, runtime: Runtime, init_std: float) -> nnx.Module: ...
