"""Axes that fit their values, with round ticks that carry their unit."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

_MOST_POWERS = 9
_MOST_SIZES = 12
_STEPS = 5
_LOG_SIZES_FROM = 4
_LOG_VALUES_FROM = 20
"""On a straight axis, values that span more than this factor would leave the smallest lying on its foot."""

Label = Callable[[float], str]


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    ticks: Sequence[tuple[float, str]] = ()
    log: bool = False


def log_axis(title: str, values: Iterable[float], label: Label, base: int = 10) -> Axis:
    """Around the values, which must be above 0, with a tick at each power of `base` and at least two of them."""
    exponents = [math.log(value, base) for value in values]
    low, high = min(exponents) - 0.3, max(exponents) + 0.3
    if high - low < 2:
        low, high = math.floor(low), math.ceil(high)
    powers = range(math.ceil(low), math.floor(high) + 1)
    ticks = [(float(base**power), label(base**power)) for power in powers[:: math.ceil(len(powers) / _MOST_POWERS)]]
    return Axis(title, float(base) ** low, float(base) ** high, ticks, log=True)


def value_axis(title: str, values: Sequence[float], label: Label, is_binary: bool = False) -> Axis:
    """From zero in a few round steps, or logarithmic where that would hide the small values."""
    lowest, highest = min(values), max(values)
    if highest > _LOG_VALUES_FROM * lowest > 0:
        return log_axis(f"{title} (log scale)", values, trimmed(label), 2 if is_binary else 10)
    least = (highest or 1) / _STEPS
    decade = 10 ** math.floor(math.log10(least))
    steps = [2 ** math.ceil(math.log2(least))] if is_binary else [factor * decade for factor in (1, 2, 5, 10)]
    step = next((each for each in steps if each >= least), steps[-1])
    ticks = [(float(step * index), trimmed(label)(step * index)) for index in range(math.floor(highest / step) + 2)]
    return Axis(title, 0, ticks[-1][0], [(0.0, "0"), *ticks[1:]])


def size_axis(title: str, ticks: Sequence[tuple[float, str]]) -> Axis:
    """With a tick at each size, which must ascend. Logarithmic, unless they are close or evenly spaced."""
    low, high = ticks[0][0], ticks[-1][0]
    shown = ticks[:: math.ceil(len(ticks) / _MOST_SIZES)]
    middle = len(ticks) // 2
    is_even = len(ticks) > 2 and math.isclose(ticks[middle][0], low + (high - low) * middle / (len(ticks) - 1))
    if high > _LOG_SIZES_FROM * low > 0 and not is_even:
        margin = (high / low) ** 0.06
        return Axis(title, low / margin, high * margin, shown, log=True)
    margin = 0.06 * (high - low) or high or 1
    return Axis(title, low - margin, high + margin, shown)


def trimmed(label: Label) -> Label:
    """A round value needs no decimals: "1 ms" for "1.00 ms"."""

    def shorter(value: float) -> str:
        digits, space, unit = label(value).partition(" ")
        return f"{float(digits.replace(',', '')):g}{space}{unit}"

    return shorter
