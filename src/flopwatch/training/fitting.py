"""Fits a call's FLOPs to the shapes of its inputs, each of which may vary by itself.

The FLOPs are taken to be a sum of terms with factors of 0 or more. A term is an input's elements, as for a linear layer
or a convolution, or those times a length, as for attention within an input or between two. For Transformers and
convolutional networks that is exact.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from operator import mul
from typing import NamedTuple

from flopwatch.planning.formulas.polynomials import least_squares

Shapes = tuple[tuple[int, ...], ...]

_EXACT = 1e-9
_FINENESS = 64
_MAX_INPUTS = 8


class _Term(NamedTuple):
    """The elements of an input times the elements of each sample of another, or times one dimension of it."""

    tensor: int
    other: int | None = None
    dimension: int | None = None
    per_sample: bool = False
    """Only the input's samples."""

    def at(self, shapes: Shapes) -> int:
        own = shapes[self.tensor]
        size = math.prod(own[:1] if self.per_sample else own)
        if self.other is None:
            return size
        other = shapes[self.other]
        return size * (math.prod(other[1:]) if self.dimension is None else other[self.dimension])


class Curve:
    """From the FLOPs at some shapes. All must have as many inputs, with as many dimensions."""

    def __init__(self, flops: Mapping[Shapes, int]) -> None:
        points = {shapes: count for shapes, count in flops.items() if count}
        self._factors: dict[_Term, float] = {}
        columns: dict[_Term, list[int]] = {}
        # Whole numbers that bring all the FLOPs to about one value, so that each point's relative error counts.
        weights = {shapes: _FINENESS * max(points.values()) // count for shapes, count in points.items()}
        target = [weight * points[shapes] for shapes, weight in weights.items()]
        best = math.inf
        # A richer family must earn its place, since few points are easily fitted by chance.
        for family in _families(list(points)) if points else ():
            for term in family:
                column = [weight * term.at(shapes) for shapes, weight in weights.items()]
                if any(column) and not any(_are_parallel(column, other) for other in columns.values()):
                    columns[term] = column
            factors, error = _non_negative_fit(columns, target)
            if error < best / 2:
                self._factors, best = factors, error
            if best < _EXACT:
                break

    def at(self, shapes: Shapes) -> float:
        return sum(factor * term.at(shapes) for term, factor in self._factors.items())


def _families(known: list[Shapes]) -> list[list[_Term]]:
    histories = list(zip(*known, strict=True))
    distinct = {history: index for index, history in reversed(list(enumerate(histories)))}
    inputs = sorted(distinct.values(), key=lambda index: (len(set(histories[index])) == 1, index))[:_MAX_INPUTS]
    lengths = [
        (index, dimension)
        for index in inputs
        for dimension, sizes in enumerate(zip(*histories[index], strict=True))
        if len(set(sizes)) > 1
    ]
    own = [_Term(index, index) for index in inputs] + [_Term(index, index, dimension) for index, dimension in lengths]
    rest = [_Term(index, per_sample=True) for index in inputs[:1]]
    between = [_Term(index, *length) for index in inputs for length in lengths]
    return [[_Term(index) for index in inputs], own, rest, between]


def _are_parallel(first: Sequence[int], second: Sequence[int]) -> bool:
    return _dot(first, second) ** 2 == _dot(first, first) * _dot(second, second)


def _non_negative_fit(columns: dict[_Term, list[int]], target: list[int]) -> tuple[dict[_Term, float], float]:
    """Lawson and Hanson's method, with its relative error. In plain Python, so that no count sees it."""
    factors: dict[_Term, float] = {}
    points = len(target)
    residual = [1.0] * points
    for _ in range(3 * len(columns)):
        gains = {
            term: _dot(each, residual) / math.hypot(*each) for term, each in columns.items() if term not in factors
        }
        if not gains or len(factors) == points or max(gains.values()) < _EXACT / 1000:
            break
        factors[max(gains, key=gains.__getitem__)] = 0.0
        while factors:
            solved = least_squares([columns[term] for term in factors], target)
            free = dict(zip(factors, map(float, solved), strict=True))
            steps = {term: old / (old - free[term] or 1) for term, old in factors.items() if free[term] <= 0}
            if not steps:
                factors = free
                break
            first = min(steps, key=steps.__getitem__)
            factors = {term: old + steps[first] * (free[term] - old) for term, old in factors.items() if term != first}
        sums = (sum(factor * columns[term][row] for term, factor in factors.items()) for row in range(points))
        residual = [1 - found / wanted for found, wanted in zip(sums, target, strict=True)]
    return factors, math.hypot(*residual)


def _dot(first: Sequence[float], second: Sequence[float]) -> float:
    return sum(map(mul, first, second))  # type: ignore[no-any-return]
