"""The polynomials of a model's modules and phases, each over a range of sizes, and how they are written."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, partial
from typing import Literal, NamedTuple

from flopwatch.planning.formulas.polynomials import Point, Polynomial
from flopwatch.report import paths

Variable = Literal["seq", "size"]
LETTERS = {"seq": "s", "size": "r"}


class Place(NamedTuple):
    module: str
    phase: str
    is_attention: bool = False


@dataclass(frozen=True)
class Piece:
    sizes: range
    parts: Mapping[Place, Polynomial]
    merged: frozenset[str] = frozenset()
    """Modules that have a polynomial only as a whole, such as experts that share tokens in whole numbers."""

    @cached_property
    def total(self) -> Polynomial:
        return Polynomial.sum_of(self.parts.values())


@dataclass(frozen=True, kw_only=True)
class Piecewise:
    pieces: tuple[Piece, ...]
    """In the order of their sizes."""
    variable: Variable | None
    default: Point
    counted: tuple[Point, ...]
    refusal: str = ""
    """Why nothing larger than the last piece's sizes could be counted. Empty if that was never seen."""
    is_decode: bool = False

    def select(self, keep: Callable[[Place], bool]) -> Piecewise:
        return self._with_parts(lambda piece: {at: part for at, part in piece.parts.items() if keep(at)})

    def merged_around(self, path: str) -> str | None:
        """The module whose polynomial takes in that of this one, if there is such a one."""
        owner = paths.owner_named(path)
        outer = set(paths.lineage(path)[1:] if owner is None else paths.lineage(owner))
        return min((whole for piece in self.pieces for whole in piece.merged & outer), key=len, default=None)

    def per_token(self, batch: int, default_tokens: int) -> Piecewise:
        """Matmul FLOPs of forward and backward, at one batch. A step may hold several sequences for each sample."""
        power = 0 if self.is_decode else 1
        tokens = Fraction(default_tokens * batch, self.default[0] * self.default[1] ** power)

        def divided(part: Polynomial) -> Polynomial:
            return Polynomial.of(((0, j - power), 2 * factor * batch**i / tokens) for (i, j), factor in part.terms)

        passes = self.select(lambda place: place.phase in ("forward", "backward"))
        return passes._with_parts(lambda piece: {Place("", ""): divided(piece.total)})

    def attention(self) -> Piecewise:
        """Attention operators, and where attention is written out, whatever grows faster than the tokens."""
        linear = 0 if self.is_decode else 2 if self.variable == "size" else 1
        return self._with_parts(
            lambda piece: {at: part if at.is_attention else part.above(linear) for at, part in piece.parts.items()}
        )

    def attention_overtakes(self) -> int | None:
        for piece, attention in zip(self.pieces, self.attention().pieces, strict=True):
            leads = partial(_is_most, attention.total, piece.total, self.default[0])
            if leads(piece.sizes[-1]):
                return piece.sizes[bisect_left(piece.sizes, True, key=leads)]
        return None

    def lines(self) -> list[str]:
        """As Python expressions, each with its sizes unless it holds at all of them."""
        name = self.variable or ""
        return [
            polynomial.text(name) + (f"  for {sizes_text(name, sizes)}" if sizes else "")
            for polynomial, sizes in self.cases()
        ]

    def latex(self) -> str:
        letter = LETTERS[self.variable or "seq"]
        cases = [
            (polynomial.latex(letter), sizes_text(letter, sizes).replace("...", r"\dots") if sizes else "")
            for polynomial, sizes in self.cases()
        ]
        if len(cases) == 1:
            value, sizes = cases[0]
            return rf"{value} \quad ({sizes})" if sizes else value
        return r"\begin{cases} " + r" \\ ".join(f"{value} & {sizes}" for value, sizes in cases) + r" \end{cases}"

    def cases(self) -> list[tuple[Polynomial, range | None]]:
        """Neighbours with one polynomial are joined, as they are for a layer that no window touches."""
        cases: list[tuple[Polynomial, range]] = []
        for piece in self.pieces:
            sizes = piece.sizes
            if cases and cases[-1][0] == piece.total and sizes.step == cases[-1][1].step == sizes[0] - cases[-1][1][-1]:
                sizes = range(cases.pop()[1].start, sizes.stop, sizes.step)
            cases.append((piece.total, sizes))
        is_general = len(cases) == 1 and (self.variable is None or cases[0][1].start == cases[0][1].step == 1)
        return [(polynomial, None if is_general else sizes) for polynomial, sizes in cases]

    def _with_parts(self, parts_of: Callable[[Piece], Mapping[Place, Polynomial]]) -> Piecewise:
        return replace(self, pieces=tuple(replace(piece, parts=parts_of(piece)) for piece in self.pieces))


def sizes_text(name: str, sizes: range) -> str:
    return f"{name} = {', '.join(map(str, sizes if len(sizes) <= 3 else (*sizes[:2], '...', sizes[-1])))}"


def _is_most(part: Polynomial, total: Polynomial, batch: int, size: int) -> bool:
    return 2 * part.at(batch, size) > total.at(batch, size)
