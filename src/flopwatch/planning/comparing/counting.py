"""Fills a target's rows. Each model is built once, and a row that fails costs no other."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from flopwatch.counting.profile import profile_with
from flopwatch.errors import InputError
from flopwatch.hardware.local import usable_device
from flopwatch.planning.comparing.entry import Entry
from flopwatch.planning.comparing.grid import Grid, Point
from flopwatch.planning.formulas.deriving import formula_of_built
from flopwatch.planning.formulas.formula import Formula
from flopwatch.planning.targets import step_for
from flopwatch.report.report import with_notes
from flopwatch.targets.measuring import Measure, built_target, measure_built, measure_target, positions_in
from flopwatch.targets.notation import PAST_POSITIONS
from flopwatch.targets.resolution import FixedSizeError
from flopwatch.targets.target import Request, Target

_ABSENT_DEVICE = "For a device that is not here, leave --time out and use --hardware NAME."
_REBUILT = "The model takes one image size only, so it was built anew for this one, with {}."
_FORMULA_FROM = 16
"""Sizes of one model. Fewer are quicker counted one by one."""
# A script that is a target may call `sys.exit`.
_FAILURES = (Exception, SystemExit)


@dataclass(frozen=True, kw_only=True)
class Counting:
    options: Mapping[str, Any]
    """The keywords of `step_for` that all rows share."""
    by_formula: bool
    """Whether the table shows nothing that a formula lacks."""
    working: Callable[[str], AbstractContextManager[None]]

    def __post_init__(self) -> None:
        self._step(Point())  # What is wrong for every row is said once.

    def entries(self, label: str, name: str, grid: Grid, settings: Mapping[str, Any]) -> Iterator[Entry]:
        """The rows of one built model. After Ctrl-C, the rest come with that as their cause."""
        entry = partial(Entry, model=label, target=name)
        points, done = grid.points(settings), 0
        try:
            request, _ = self._step(Point(settings=settings, inputs=points[0].inputs, steps=points[0].steps))
            with self.working(f"Counting {name}"), built_target(name, request) as target:
                if grid.may_be_one_call and _takes_together(target, grid):
                    points = grid.as_one_call().points(settings)
                derived = self._derived(name, target, points) if self.by_formula else {}
                for index, point in enumerate(points):
                    found = derived.get(index) or self._counted(name, target, point)
                    done += 1
                    yield entry(point=point.values(), **found)
        except (*_FAILURES, KeyboardInterrupt) as error:
            yield from (entry(point=point.values(), cause=error) for point in points[done:])

    def _step(self, point: Point) -> tuple[Request, Measure]:
        return step_for(**self.options, **vars(point))

    def _counted(self, name: str, target: Target, point: Point) -> dict[str, Any]:
        try:
            request, measure = self._step(point)
            try:
                return {"report": measure_built(name, target, request, measure)}
            except FixedSizeError as refusal:
                report = measure_target(
                    name, replace(request, settings={**point.settings, **refusal.settings}), measure
                )
                return {"report": with_notes(report, _REBUILT.format(f"--set {' and '.join(refusal.settings)}"))}
        except _FAILURES as error:
            return {"cause": error}

    def _derived(self, name: str, target: Target, points: Sequence[Point]) -> dict[int, dict[str, Any]]:
        """By their index, the points that a formula covers."""
        derived: dict[int, dict[str, Any]] = {}
        positions = positions_in(target.model)
        for variable, other in (("seq", "size"), ("size", "seq")):
            families: dict[object, dict[int, int]] = defaultdict(dict)
            for index, point in enumerate(points):
                if isinstance(size := point.values().get(variable), int):
                    families[point.inputs, getattr(point, other)][index] = size
            for sizes in families.values():
                if len(sizes) < _FORMULA_FROM or derived.keys() & sizes.keys():
                    continue
                with suppress(*_FAILURES):  # A direct count gives the figure, or says what is wrong.
                    formula = formula_of_built(name, target, *self._step(points[next(iter(sizes))]))
                    if formula.variable == variable and not formula.uncounted:
                        covered = {index: size for index, size in sizes.items() if formula.covers(**{variable: size})}
                        for index, size in covered.items():
                            derived[index] = _from_formula(formula, points[index].batch, {variable: size}, positions)
        return derived


def _from_formula(
    formula: Formula, batch: int | None, size: Mapping[str, int], positions: int | None
) -> dict[str, Any]:
    spare = any(note.startswith("Decode:") for note in formula.report.run.notes)  # The new token needs a position.
    macs = formula.macs(batch=batch, **size)
    figures = {"params": formula.params, "macs": macs, "matmul_flops": 2 * macs}
    notes = [note for note in formula.report.run.notes if not note.startswith(PAST_POSITIONS.partition("{")[0])]
    notes += [PAST_POSITIONS.format(positions)] if positions and size.get("seq", 0) + spare > positions else []
    return {"derived": figures, "like": formula.report, "notes": tuple(notes)}


def timed(options: Mapping[str, Any], device: str | None, warmup: int | None, repeats: int | None) -> dict[str, Any]:
    """The keywords of `step_for` that run each step as `flopwatch profile` does."""
    if options.get("weight_free"):
        raise InputError("--time runs the arithmetic, and --weight-free does none. Leave one out.")
    if stage := options.get("stage"):
        raise InputError(f"--time cannot measure --{stage} alone. For its least time, give --hardware in its place.")
    return {
        **options,
        "weight_free": False,
        "is_timed": True,
        "device": None if device is None else usable_device(device, _ABSENT_DEVICE),
        "hardware": None,  # The step runs where it is. A named device only gives the limits.
        "run": partial(profile_with, hardware=options.get("hardware"), warmup=warmup, repeats=repeats),
    }


def _takes_together(target: Target, grid: Grid) -> bool:
    """Whether repeated shapes are the arguments of one call, and not a sweep."""
    least, most = _positional_arguments(target.model)
    if least <= 1 and most >= len(grid.calls) and target.users_code:
        grid.check_is_sweep()
    return least > 1


def _positional_arguments(model: Any) -> tuple[int, float]:
    """The least and the most that it takes."""
    forward = getattr(model, "forward", model)
    if schema := getattr(forward, "schema", None):  # TorchScript's, which starts with `self`.
        return sum(not each.has_default_value() for each in schema.arguments[1:]), len(schema.arguments) - 1
    with suppress(TypeError, ValueError):
        kinds = inspect.signature(forward).parameters.values()
        named = [each for each in kinds if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
        takes_any = any(each.kind == each.VAR_POSITIONAL for each in kinds)
        return sum(each.default is each.empty for each in named), float("inf") if takes_any else len(named)
    return 0, float("inf")
