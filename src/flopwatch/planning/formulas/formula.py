"""The Formula: a model's MACs at any batch and size, for the whole and for each module and phase."""

from __future__ import annotations

import operator
import warnings
from dataclasses import dataclass, replace
from fractions import Fraction

from flopwatch.errors import InputError
from flopwatch.files import PathLike
from flopwatch.planning.formulas.piecewise import Piecewise, Variable, sizes_text
from flopwatch.planning.formulas.polynomials import Point
from flopwatch.planning.formulas.views import FormulaView
from flopwatch.render.terminal import text_of
from flopwatch.report import paths
from flopwatch.report.report import Report
from flopwatch.targets.notation import parse_length

Size = int | str | None


@dataclass(frozen=True, repr=False)
class Formula:
    """Selections are Formulas too, and `str` gives the polynomial. A size that is left out is that of `report`."""

    report: Report
    """The count at the default batch and size."""
    notes: tuple[str, ...]
    """Where the formula holds. The count's own assumptions are in `report.run.notes`."""
    _macs: Piecewise

    @property
    def variable(self) -> Variable | None:
        """What varies beside the batch: "seq", the sequence's length, or "size", a square image's side."""
        return self._macs.variable

    @property
    def params(self) -> int:
        return self.report.params

    @property
    def uncounted(self) -> dict[str, int]:
        """Calls without a price, at the default size. The formula leaves their MACs out."""
        return self.report.uncounted

    @property
    def attention_overtakes(self) -> int | None:
        """The least size at which attention has more MACs than all else. None if there is none among the pieces."""
        return self._macs.attention_overtakes()

    def macs(self, *, batch: Size = None, seq: Size = None, size: Size = None) -> int:
        """What a count at these sizes gives. A size between the pieces is refused, and never approximated."""
        return int(_value(self._macs, self._point(batch, seq, size)))

    def flops_per_token(self, *, batch: Size = None, seq: Size = None) -> float:
        """Matmul FLOPs of forward and backward, without recompute: in training, the figure that 6N estimates."""
        if self.variable != "seq" or not self.report.run.tokens:
            raise InputError("FLOPs per token need a formula in the length of token ids, and this is none.")
        point = self._point(batch, seq, None)
        return float(_value(self._macs.per_token(point[0], self.report.run.tokens), point))

    def covers(self, *, seq: Size = None, size: Size = None) -> bool:
        """Whether the size lies in one of the pieces."""
        wanted = self._point(None, seq, size)[1]
        return any(wanted in piece.sizes for piece in self._macs.pieces)

    def module(self, path: str) -> Formula:
        """A module with its descendants. It takes the names that `Report.module` takes."""
        selected = self.report.module(path)
        inside = {module.path for module in selected.modules}
        if (whole := self._macs.merged_around(selected.root if paths.owner_named(path) is None else path)) is not None:
            raise InputError(f"The MACs of {path} are no polynomial by themselves. Take {whole!r} as a whole.")
        return replace(self, report=selected, _macs=self._macs.select(lambda place: place.module in inside))

    def phase(self, name: str) -> Formula:
        return replace(self, report=self.report.phase(name), _macs=self._macs.select(lambda at: at.phase == name))

    def latex(self) -> str:
        """For math mode, with b as the batch, s as the length and r as the side. Several pieces need amsmath."""
        return self._macs.latex()

    def to_text(self, *, depth: int | None = None) -> str:
        """What `flopwatch count --formula` prints, with `depth` levels of modules."""
        return text_of(view_of(self, depth).sections())

    def save(self, path: PathLike) -> None:
        """Write it as .json, .tex, .md, .txt or .html."""
        view_of(self, None).save(path)

    def __str__(self) -> str:
        return "\n".join(self._macs.lines())

    def __repr__(self) -> str:
        return f"<Formula {self.report.run.model}: {'; '.join(self._macs.lines())}>"

    def _repr_latex_(self) -> str:
        return f"${self.latex()}$"

    def _point(self, batch: Size, seq: Size, size: Size) -> Point:
        given = {name: value for name, value in (("seq", seq), ("size", size)) if value is not None}
        if other := given.keys() - {self.variable}:
            own = f"batch and {self.variable}" if self.variable else "the batch alone"
            raise InputError(f"This formula is in {own}, and takes no {other.pop()}.")
        return (
            self._macs.default[0] if batch is None else _whole(batch, "batch"),
            next((_whole(value, name) for name, value in given.items()), self._macs.default[1]),
        )


def view_of(formula: Formula, depth: int | None) -> FormulaView:
    return FormulaView(formula.report, formula._macs, formula.notes, depth)


def _value(macs: Piecewise, point: Point) -> Fraction:
    name, size, last = macs.variable or "", point[1], macs.pieces[-1].sizes
    for piece in macs.pieces:
        if size in piece.sizes:
            return piece.total.at(*point)
    if size > last[-1] and not macs.refusal and len(last) > 1 and (size - last.start) % last.step == 0:
        warnings.warn(f"This formula was checked only up to {name}={last[-1]}.", stacklevel=3)
        return macs.pieces[-1].total.at(*point)
    covered = "; ".join(sizes_text(name, piece.sizes) for piece in macs.pieces)
    why = macs.refusal if size > last[-1] and macs.refusal else "Count that size with flopwatch.count_target."
    raise InputError(f"This formula does not hold at {name}={size}, only for {covered}. {why}")


def _whole(value: object, name: str) -> int:
    if isinstance(value, str):
        return parse_length(value, name)
    if isinstance(value, bool) or not hasattr(value, "__index__") or operator.index(value) < 1:
        raise InputError(f"{name} takes a whole number of 1 or more, not {value!r:.80}.")
    return operator.index(value)
