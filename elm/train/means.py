"""Running means of metrics."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass
class Means:
    """Values that are not finite, such as the gradient norm of a step that fp16 skipped, are left out."""

    totals: dict[str, tuple[float, float]] = field(default_factory=dict)
    """The weighted sum and the weight of each metric. JSON can hold it."""

    def add(self, metrics: Mapping[str, float], weight: float = 1) -> None:
        for name, value in metrics.items():
            total, weights = self.totals.get(name, (0, 0))
            self.totals[name] = (total + weight * value, weights + weight) if math.isfinite(value) else (total, weights)

    def values(self) -> dict[str, float]:
        return {name: total / weight if weight else math.nan for name, (total, weight) in self.totals.items()}
