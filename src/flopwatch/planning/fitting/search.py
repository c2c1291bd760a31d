"""Finds the largest size that fits, in few runs. Lines only choose the next size: the answer is run, and one more."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from itertools import count
from typing import NamedTuple

Levels = Mapping[Hashable, int]
"""The bytes alive at some moments of a run, among them its peak. As a size grows, each is nearly a line."""

LevelsAt = Callable[[int, bool], Levels]
"""From a size, and whether the search ends if that does not fit. Then any one level past the limit is answer enough."""

_GUESSES = 6
"""After so many runs, every other one halves the range."""


class Largest(NamedTuple):
    size: int
    """0 if none fits."""
    error: Exception | None = None
    """Why the next size did not run. None if it ran and did not fit, or is past the most."""


def largest(levels_at: LevelsAt, *, start: int, most: int, limit: int, fixed: int) -> Largest:
    """`fixed` is about what stays as the size goes to zero. Memory is taken never to fall as the size grows."""
    fits, too_large, error = 0, most + 1, None
    last: tuple[int, Levels] | None = None
    size = guess = min(start, most)
    for run in count(1):
        try:
            levels = levels_at(size, size == fits + 1)
        except Exception as refusal:  # A model may take only some sizes.
            too_large, error = size, refusal
        else:
            if max(levels.values()) <= limit:
                fits = size
            else:
                too_large, error = size, None
            guess = _crossing(last or (0, dict.fromkeys(levels, fixed)), (size, levels), limit, most)
            last = (size, levels)
        if too_large - fits == 1:
            break
        halves = (error is not None and guess >= too_large) or (run >= _GUESSES and run % 2 == 0)
        size = (fits + too_large) // 2 if halves else min(max(guess, fits + 1), too_large - 1)
    return Largest(fits, error)


def _crossing(one: tuple[int, Levels], other: tuple[int, Levels], limit: int, most: int) -> int:
    """The last size before the first moment passes the limit, if each follows a line through the two runs."""
    (small, below), (large, above) = sorted((one, other), key=lambda run: run[0])
    rising = (moment for moment, level in below.items() if above.get(moment, level) > level)
    sizes = (small + (limit - below[each]) * (large - small) // (above[each] - below[each]) for each in rising)
    return min(sizes, default=most)
