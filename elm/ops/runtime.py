"""How a model computes, as opposed to what."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from elm.parallel.layout import Layout


@dataclass(frozen=True)
class Runtime:
    layout: Layout
    dtype: np.dtype
    param_dtype: np.dtype
    precision: str = "default"
    attention: Literal["vanilla", "flash"] = "vanilla"
