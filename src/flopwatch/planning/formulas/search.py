"""Chooses the sizes to count, and finds the ranges of sizes over which the counts are one polynomial.

A piece is fitted at the top of what is left, where a window has long been full, and then followed down until a count
disagrees. Padding to blocks and strides leave no polynomial over all sizes, but one over every n-th.
"""

from __future__ import annotations

import math
import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from itertools import cycle, islice

from flopwatch.errors import InputError
from flopwatch.planning.formulas.piecewise import Piece, Place
from flopwatch.planning.formulas.polynomials import MOST_POINTS, PROOFS, Point, Polynomial, fitted
from flopwatch.report import paths

_MOST_PIECES = 4
_BATCHES = (2, 3, 5, 7, 4, 11, 6, 13)
LARGE_BATCH = 67
LARGEST_FITTED_BATCH = max(_BATCHES)


Counts = Mapping[Place, int]
"""MACs, where there are any."""


class Search:
    """`run` counts a batch at a size, and gives None if the model refuses it. `size` is one that it takes."""

    def __init__(self, run: Callable[[int, int], Counts | None], size: int) -> None:
        self.counts: dict[Point, Counts | None] = {}
        self._run, self._size = run, size
        self._random = random.Random(0)
        self._batch = 1 if self.at(1, size) is not None else 2

    def at(self, batch: int, size: int) -> Counts | None:
        if (batch, size) not in self.counts:
            self.counts[batch, size] = self._run(batch, size)
        return self.counts[batch, size]

    def largest(self, wanted: int, positions: int | None, is_refused: Callable[[int], bool]) -> int:
        """The size nearest to `wanted` that can be counted. Only a limit of the model's own is found to the unit."""
        for size in filter(None, (wanted, positions)):
            if size >= self._size and self._runs(size):
                return size
        size = self._size
        while 2 * size < wanted and self._runs(2 * size):
            size *= 2
        above = range(size + 1, min(2 * size, wanted) + 1)
        return _first(above, lambda size: not self._runs(size)) - 1 if above and is_refused(above[-1]) else size

    def pieces(self, largest: int) -> list[Piece]:
        """In the order of their sizes. One of them has the model's own size, unless its batches fit no polynomial."""
        found: list[Piece] = []
        while largest >= 1 and len(found) < _MOST_PIECES and (piece := self._top_piece(largest)):
            found.append(piece)
            largest = piece.sizes.start - piece.sizes.step
        if not any(self._size in piece.sizes for piece in found):
            found += self.own_piece()
        return sorted(found, key=lambda piece: piece.sizes.start)

    def own_piece(self) -> list[Piece]:
        """A polynomial in the batch alone, at the model's own size, if there is one."""
        piece = self._fit(only := range(self._size, self._size + 1))
        self.at(LARGE_BATCH, self._size)
        return [piece] if piece and self._followed_down(piece, only).sizes else []

    def _runs(self, size: int) -> bool:
        return self.at(self._batch, size) is not None

    def _top_piece(self, largest: int) -> Piece | None:
        # A step of the model's own size is a multiple of most blocks and strides, and a power of two of the others.
        steps = (1, self._size, *(1 << max((largest // points).bit_length() - 1, 0) for points in (16, 4)))
        grids = [self._grid(step, largest) for step in dict.fromkeys(steps)]
        tops = [(grid, grid[-max(len(grid) // 2, MOST_POINTS) :]) for grid in grids]
        # A window may end in the upper half, and a size of 1 often takes a path of its own.
        tops.append((grids[0], grids[0][-1:] if largest <= _MOST_PIECES else grids[0][-max(largest // 16, 4) :]))
        for grid, top in tops:
            if (len(top) > 2 or largest <= _MOST_PIECES) and top and (piece := self._fit(top)):
                piece = self._followed_down(piece, self._finest(piece, grid, largest))
                if piece.sizes:
                    return piece
        return None

    def _grid(self, step: int, largest: int) -> range:
        return range((self._size - 1) % step + 1, largest + 1, step)

    def _fit(self, sizes: range) -> Piece | None:
        points: dict[Point, Counts] = {}
        for batch, size in islice(zip(cycle((self._batch, *_BATCHES)), self._spread(sizes)), MOST_POINTS):
            # A mask may be too large to read at a larger batch.
            for point in ((batch, size), (min(batch, 2), size), (self._batch, size)):
                if (counts := self.at(*point)) is not None:
                    points[point] = counts
                    break
            else:
                return None
            if len(points) > PROOFS and (piece := _piece(sizes, points, frozenset())):
                return piece
        return _merged_piece(sizes, points)

    def _spread(self, sizes: range) -> Iterator[int]:
        """The largest, then others at uneven distances, so that no rounding treats them all alike."""
        yield sizes[-1]
        unused = self._random.sample(range(1, len(sizes)), min(len(sizes) - 1, 6 * MOST_POINTS))
        for turn in range(1, len(unused) + 1):
            # Each remainder by 2 and by 3 gets its turn.
            unused.remove(distance := next((each for each in unused if each % 6 == turn % 6), unused[0]))
            yield sizes[-1 - distance]
        yield from cycle(sizes)

    def _finest(self, piece: Piece, grid: range, largest: int) -> range:
        """The densest sizes at which a piece that was fitted on `grid` still holds."""
        for prime in _prime_factors(grid.step):
            finer = self._grid(grid.step // prime, largest)
            between = [size for size in finer[-8 * prime :] if size not in grid and size >= piece.sizes.start]
            trials = self._random.sample(between, min(len(between), 3))
            if trials and all(self._holds(piece, (self._batch, size)) for size in trials):
                grid = finer
        return grid

    def _followed_down(self, piece: Piece, grid: range) -> Piece:
        """The piece over those sizes of the grid that lie above every count that disagrees."""
        self._holds(piece, (self._batch, grid[0]))
        while wrong := [point for point in self.counts if point[1] in grid and self._disagrees(piece, point)]:
            batch, size = max(wrong, key=lambda point: point[1])
            if batch == LARGE_BATCH and self._holds(piece, (2, size)):
                raise InputError(f"The MACs of a batch of {batch} do not follow from those of smaller ones.")
            grid = grid[grid.index(size) + 1 :]
            if grid:
                grid = grid[grid.index(_first(grid, lambda size: self._holds(piece, (self._batch, size)))) :]
                self._holds(piece, (2, grid[self._random.randrange(min(len(grid), grid.start))]))
        return replace(piece, sizes=grid)

    def _disagrees(self, piece: Piece, point: Point) -> bool:
        # A model may refuse a batch, as batch norm does one of 1, and still take the size.
        return not self._holds(piece, point) and (point[0] == self._batch or self.counts[point] is not None)

    def _holds(self, piece: Piece, point: Point) -> bool:
        if (counts := self.at(*point)) is None:
            return False
        found, value = _summed(counts, piece.merged), cache(lambda polynomial: polynomial.at(*point))
        return found.keys() <= piece.parts.keys() and all(value(part) == found[at] for at, part in piece.parts.items())


def _first(sizes: range, holds: Callable[[int], bool]) -> int:
    """The first size from which on all hold, given that the last does. Early ones are found the soonest."""
    fails, passes = -1, len(sizes) - 1
    while passes - fails > 1:
        middle = math.isqrt((fails + 1) * passes) if passes > 4 * (fails + 1) else (fails + passes) // 2
        fails, passes = (fails, middle) if holds(sizes[middle]) else (middle, passes)
    return sizes[passes]


def _prime_factors(number: int) -> Iterator[int]:
    for factor in range(2, math.isqrt(number) + 1):
        while number % factor == 0:
            number //= factor
            yield factor
    if number > 1:
        yield number


def _summed(counts: Counts, merged: frozenset[str]) -> Counter[Place]:
    if not merged:
        return Counter(counts)
    sums: Counter[Place] = Counter()
    for place, macs in counts.items():
        owner = min(merged.intersection(paths.lineage(place.module)), key=len, default=None)
        sums[place if owner is None else Place(owner, place.phase)] += macs
    return sums


def _fits(points: Mapping[Point, Counts], merged: frozenset[str]) -> Iterator[tuple[Place, Polynomial | None]]:
    sums = [_summed(counts, merged) for counts in points.values()]
    fit = cache(lambda values: fitted(dict(zip(points, values, strict=True))))  # Like layers are fitted once.
    for place in dict.fromkeys(place for counts in sums for place in counts):
        yield place, fit(tuple(counts[place] for counts in sums))


def _piece(sizes: range, points: Mapping[Point, Counts], merged: frozenset[str]) -> Piece | None:
    parts = {}
    for place, polynomial in _fits(points, merged):
        if polynomial is None:
            return None
        parts[place] = polynomial
    return Piece(sizes, parts, merged)


def _merged_piece(sizes: range, points: Mapping[Point, Counts]) -> Piece | None:
    """Places without a polynomial are summed up, a level at a time, until their sum has one."""
    if _piece(sizes, points, frozenset([""])) is None:
        return None
    merged: frozenset[str] = frozenset()
    while failed := {place.module for place, polynomial in _fits(points, merged) if polynomial is None}:
        more = {paths.parent_of(path) if path in merged else path for path in failed}
        merged = frozenset([""]) if more <= merged else merged | more
    return _piece(sizes, points, merged)
