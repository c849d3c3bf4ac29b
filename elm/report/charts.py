"""Line charts in SVG coordinates, and the short forms of numbers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

Point = tuple[float, float]

WIDTH, HEIGHT = 520, 240
LEFT, RIGHT, TOP, BOTTOM = 58, 504, 10, 212
MAX_POINTS = 500
GEOMETRY = {"WIDTH": WIDTH, "HEIGHT": HEIGHT, "LEFT": LEFT, "RIGHT": RIGHT, "BOTTOM": BOTTOM}


@dataclass(frozen=True)
class Series:
    label: str
    points: Sequence[Point]
    colour: int = 0


@dataclass(frozen=True)
class Chart:
    title: str
    lines: list[Series]
    """The lines in SVG coordinates."""
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def chart(title: str, series: Sequence[Series]) -> Chart | None:
    drawn = [Series(line.label, _thinned(line.points), line.colour) for line in series if line.points]
    if not drawn:
        return None
    steps, values = zip(*(point for line in drawn for point in line.points), strict=True)
    step_ticks = [tick for tick in ticks(0, max(steps)) if tick.is_integer() and tick <= max(steps)]
    value_ticks = ticks(min(values), max(values))
    x, y = _scale(0, max(*steps, 1), LEFT, RIGHT), _scale(value_ticks[0], value_ticks[-1], BOTTOM, TOP)
    return Chart(
        title,
        [Series(line.label, [(x(step), y(value)) for step, value in line.points], line.colour) for line in drawn],
        [(x(tick), f"{tick:,.0f}") for tick in step_ticks],
        [(y(tick), number(tick, digits=6)) for tick in value_ticks],
    )


def ticks(low: float, high: float) -> list[float]:
    """Return about five round values, of which the first and last enclose `low` and `high`."""
    if high - low <= abs(high) * 1e-4:
        margin = abs(high) * 0.1 or 1
        low, high = low - margin, high + margin
    rough = (high - low) / 5
    power = 10.0 ** math.floor(math.log10(rough))
    spacing = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * 0.999)
    return [spacing * index for index in range(math.floor(low / spacing), math.ceil(high / spacing) + 1)]


def number(value: float, digits: int = 4) -> str:
    if not math.isfinite(value):
        return str(value)
    if 10 ** (digits - 1) <= abs(value) < 1e7:
        return f"{value:,.0f}"
    if value and not 1e-3 <= abs(value) < 1e7:
        mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
        return f"{float(mantissa):g}e{int(exponent)}"
    return f"{value:,.{digits}g}"


def _scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    return lambda value: round(start + (value - low) / (high - low) * (end - start), 1)


def _thinned(points: Sequence[Point]) -> list[Point]:
    """Average neighbouring points, so that a long run's page stays small."""
    size = math.ceil(len(points) / MAX_POINTS)
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(group[-1][0], fmean(value for _, value in group)) for group in groups]
