"""Plots as plain data, which `assets/plot.js` draws at the reader's width.

A page puts `dataclasses.asdict(plot)` under a name in its data's "plots", and has `<div class="plot" data-plot=name>`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

_MOST_TICKS = 9


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    ticks: Sequence[tuple[float, str]] = ()
    log: bool = False


@dataclass(frozen=True)
class Line:
    points: Sequence[tuple[float, float]]
    series: int
    """A colour of the theme, from 0 to 5. 4 is grey."""
    label: str = ""
    dashed: bool = False
    filled: bool = False


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    series: int
    name: str
    text: str
    """Shown with the name when the dot is pointed at, or reached by the arrow keys."""
    radius: float = 4


@dataclass(frozen=True, kw_only=True)
class Plot:
    x: Axis
    y: Axis
    lines: Sequence[Line] = ()
    dots: Sequence[Dot] = ()
    legend: Sequence[tuple[str, int]] = ()
    hint: str = ""
    height: int = 340


def log_axis(title: str, values: Iterable[float], label: Callable[[float], str]) -> Axis:
    """Around the values, which must be above 0, with a tick at each power of ten and at least two of them."""
    exponents = [math.log10(value) for value in values]
    low, high = min(exponents) - 0.3, max(exponents) + 0.3
    if high - low < 2:
        low, high = math.floor(low), math.ceil(high)
    powers = range(math.ceil(low), math.floor(high) + 1)
    ticks = [(float(10**power), label(10**power)) for power in powers[:: math.ceil(len(powers) / _MOST_TICKS)]]
    return Axis(title, 10.0**low, 10.0**high, ticks, log=True)
