"""Polynomials in a batch and a size with rational factors, and the exact fits that formulas and the Monitor use."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import product
from operator import mul

Point = tuple[int, int]
"""A batch and a size."""

Powers = tuple[int, int]
"""Of the batch and of the size."""

PROOFS = 2
"""How many points must agree with a fit, beyond those that decide its factors."""

_HIGHEST_POWER = 4
"""Attention over the patches of an image grows with the fourth power of its side."""


@dataclass(frozen=True)
class Polynomial:
    terms: tuple[tuple[Powers, Fraction], ...] = ()
    """No factor is 0. The highest power of the size comes first."""

    @classmethod
    def of(cls, terms: Iterable[tuple[Powers, Fraction]]) -> Polynomial:
        """Like terms are added up."""
        sums: dict[Powers, Fraction] = {}
        for powers, factor in terms:
            sums[powers] = sums[powers] + factor if powers in sums else factor
        ordered = sorted(sums.items(), key=lambda term: term[0][::-1], reverse=True)
        return cls(tuple(term for term in ordered if term[1]))

    @classmethod
    def sum_of(cls, parts: Iterable[Polynomial]) -> Polynomial:
        return cls.of(term for part in parts for term in part.terms)

    def at(self, batch: int, size: int) -> Fraction:
        return sum((factor * batch**i * Fraction(size) ** j for (i, j), factor in self.terms), Fraction())

    def above(self, power: int) -> Polynomial:
        """The terms with a higher power of the size."""
        return Polynomial(tuple(term for term in self.terms if term[0][1] > power))

    def text(self, variable: str) -> str:
        """As a Python expression, such as "3*batch*seq**2/2 + 64*seq"."""

        def written(powers: Powers, factor: Fraction) -> str:
            names = list(zip(("batch", variable), powers, strict=True))
            over = [name if power == 1 else f"{name}**{power}" for name, power in names if power > 0]
            under = [name if power == -1 else f"{name}**{-power}" for name, power in names if power < 0]
            over[:0] = [str(factor.numerator)] * (factor.numerator != 1 or not over)
            under[:0] = [str(factor.denominator)] * (factor.denominator != 1)
            return "/".join(["*".join(over), *under])

        return _signed((factor, written(powers, abs(factor))) for powers, factor in self.terms)

    def latex(self, letter: str) -> str:
        """For math mode, with b as the batch."""

        def written(powers: Powers, factor: Fraction) -> str:
            over, under = (f"{part:,}".replace(",", "{,}") for part in factor.as_integer_ratio())
            names = zip(("b", letter), powers, strict=True)
            parts = [name if power == 1 else f"{name}^{{{power}}}" for name, power in names if power]
            number = over if factor.denominator == 1 else rf"\frac{{{over}}}{{{under}}}"
            return r"\,".join(parts if parts and factor == 1 else [number, *parts])

        return _signed((factor, written(powers, abs(factor))) for powers, factor in self.terms)


def _signed(terms: Iterable[tuple[Fraction, str]]) -> str:
    return " ".join(f"{'-' if factor < 0 else '+'} {text}" for factor, text in terms).removeprefix("+ ") or "0"


def _families() -> list[tuple[Powers, ...]]:
    """The sets of terms that a fit may use, the smallest first. Most layers need one term, and so few runs."""
    single = [(powers,) for powers in product(range(3), range(_HIGHEST_POWER + 1))]
    full = [
        tuple(product(batches, range(highest + 1)))
        for batches in ((1,), (0,), (0, 1), (0, 1, 2))
        for highest in range(_HIGHEST_POWER + 1)
    ]
    return sorted((family for family in dict.fromkeys(single + full) if len(family) <= 10), key=len)


_FAMILIES = _families()
MOST_POINTS = len(_FAMILIES[-1]) + PROOFS


def fitted(values: Mapping[Point, int]) -> Polynomial | None:
    """The simplest polynomial through all the points, if enough of them are left over to prove it."""
    batches, sizes = (len(set(each)) for each in zip(*values, strict=True))
    target = list(values.values())
    for family in _FAMILIES:
        highest = family[-1][1]
        # Another batch at a size that was used proves nothing about sizes.
        least_sizes = 1 if not highest else 3 if len(family) == 1 else highest + 2
        if len(values) < len(family) + PROOFS or sizes < least_sizes or batches <= len({i for i, _ in family}):
            continue
        columns = [[batch**i * size**j for batch, size in values] for i, j in family]
        factors = least_squares(columns, target)
        if all(_dot(factors, row) == value for *row, value in zip(*columns, target, strict=True)):
            return Polynomial.of(zip(family, factors, strict=True))
    return None


def least_squares(columns: Sequence[Sequence[int]], target: Sequence[int]) -> list[Fraction]:
    """The factors that bring the columns' sum nearest to the target. A column that earlier ones span gets 0.

    The normal equations are solved in integers by Bareiss's method, so nothing is rounded.
    """
    rows = [[_dot(column, other) for other in (*columns, target)] for column in columns]
    used: list[int] = []
    last = 1
    for index, row in enumerate(rows):
        if pivot := row[index]:
            for other in rows:
                if other is not row:
                    share = other[index]
                    other[:] = [(pivot * own - share * its) // last for own, its in zip(other, row, strict=True)]
            used.append(index)
            last = pivot
    return [Fraction(row[-1], last) if index in used else Fraction() for index, row in enumerate(rows)]


def _dot(first: Iterable[int | Fraction], second: Iterable[int]) -> int:
    return sum(map(mul, first, second))  # type: ignore[no-any-return]
