"""What changed between two reports."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from statistics import fmean
from typing import Literal, NamedTuple

from flopwatch.errors import InputError
from flopwatch.files import PathLike
from flopwatch.report import paths
from flopwatch.report.device_time import DeviceTime
from flopwatch.report.report import Report, is_trace
from flopwatch.report.saved import COUNTS, load

_TOTALS = (*COUNTS, "peak_bytes", "seconds")
_MODULE_FIGURES = ("macs", "flops", "bytes", "params", "seconds")
_BUDGETED = ("flops", "params")
_CLOCK = ("span", "busy", "idle", "compute", "communication", "exposed_communication", "copies", "unpriced")

_NUMBER = re.compile(r"\b[0-9][0-9,]*\b")
_OF_ANY_TRACE = "A trace does not hold parameters"
_NAMED_NOTES = 2
_NAMED_OPERATORS = 3
_LONGEST_NAME = 40
# Beyond this ratio of work, two traces that mark no steps may well cover different numbers of them.
_LIKE_WORK = 1.2
# Beyond this gap between two priced shares, a change in the counts mostly shows what each trace recorded.
_LIKE_SHARE = 0.1

_CONDITIONS: dict[str, Callable[[Report], str]] = {
    "The inputs differ": lambda report: report.run.inputs,
    "The attention conventions differ": lambda report: report.attention,
    "The recipes differ": lambda report: report.run.recipe,
    "The kernels are those of different devices": lambda report: report.run.dispatched_as,
    "The modes differ": lambda report: report.run.mode,
    "The phases differ": lambda report: " + ".join(report.by_phase()),
    "The selections differ": lambda report: ", ".join(sorted(report.selection)),
    "The devices differ": lambda report: "weight-free" if report.run.weight_free else report.run.device,
    "The torch versions differ": lambda report: report.run.torch_version,
}


_Status = Literal["added", "removed", "changed"]
_Timed = tuple[str, int, float]
"""A name, its calls and their seconds."""


class Change(NamedTuple):
    """One figure, before and after. Counts stay integers."""

    old: float
    new: float

    @property
    def delta(self) -> float:
        return self.new - self.old

    @property
    def fraction(self) -> float | None:
        """The change as a fraction of the old figure. None if that was 0."""
        return self.delta / self.old if self.old else None


def grew_past(change: Change, limit: Fraction) -> bool:
    return change.delta > limit * change.old


class ModuleChange(NamedTuple):
    """An added or removed module with all its descendants, or the own figures of a module that both reports have.

    Its MACs, FLOPs and bytes are all 0 where the diff has a `why_no_counts`.
    """

    path: str
    status: _Status
    macs: Change
    flops: Change
    bytes: Change
    params: Change
    seconds: Change
    """Both 0 unless both reports timed their modules."""


class TimeChange(NamedTuple):
    """A kernel, a kind of kernel or an operator. Its calls' times are added up, also where they overlap."""

    name: str
    status: _Status
    calls: Change
    seconds: Change


@dataclass(frozen=True, repr=False)
class Diff:
    """What `flopwatch.diff` returns."""

    old: Report
    new: Report

    @property
    def steps(self) -> tuple[int, int]:
        """How many marked steps of each side ran on a device. 0 for a report that is no such trace."""
        old, new = (len(report.device_time.steps) if report.device_time else 0 for report in (self.old, self.new))
        return old, new

    @property
    def is_per_step(self) -> bool:
        """Two traces have different numbers of steps, so every figure here is that of a mean step."""
        return all(self.steps) and self.steps[0] != self.steps[1]

    @cached_property
    def device_time(self) -> dict[str, Change]:
        """By the name of the attribute of `Report.device_time`. Empty unless both reports have one."""
        old, new = self.old.device_time, self.new.device_time
        if old is None or new is None:
            return {}
        if not self.is_per_step:
            return {name: Change(getattr(old, name), getattr(new, name)) for name in _CLOCK}
        # A share of the whole span would hold the gaps between steps, of which a single step has none.
        changes = {
            name: _change_in_time(*(fmean(getattr(step, name) for step in time.steps) for time in (old, new)))
            for name in _CLOCK
        }
        if min(self.steps) > 1:
            gaps = (fmean(step.idle_before for step in time.steps[1:]) for time in (old, new))
            changes["idle_before"] = _change_in_time(*gaps)
        return changes

    @cached_property
    def kernel_kinds(self) -> tuple[TimeChange, ...]:
        """Those whose time or calls differ, the largest change in time first. So are `kernels` and `operators`."""
        return self._kernel_changes("kind")

    @cached_property
    def kernels(self) -> tuple[TimeChange, ...]:
        return self._kernel_changes("name")

    @cached_property
    def operators(self) -> tuple[TimeChange, ...]:
        """Empty unless both reports timed their operators."""
        if not all(report.timing and report.timing.breakdown == "operator" for report in (self.old, self.new)):
            return ()
        old, new = ([(row.op, row.calls, row.seconds or 0.0) for row in each.rows] for each in (self.old, self.new))
        return self._time_changes(old, new)

    @cached_property
    def why_no_counts(self) -> str:
        """Why MACs, FLOPs and bytes are not compared, as when one trace has no shapes. Empty if they are."""
        sides = {"old": self.old, "new": self.new}
        if empty := [side for side, each in sides.items() if is_trace(each) and each.uncounted and not each.flops]:
            which = "neither trace has" if len(empty) > 1 else f"the {empty[0]} trace has no"
            return f"{which} priced arithmetic ({_main_reason(sides[empty[0]])})"
        for side, each in sides.items():
            if self.is_per_step and each.device_time is not None and each.device_time.outside_steps:
                return f"the numbers of steps differ, and the {side} trace has work outside its steps (pick one --step)"
        old, new = map(_priced_share, sides.values())
        # Where both lack the same operators, the shares differ only because the times do.
        if (
            old is None
            or new is None
            or abs(old - new) <= _LIKE_SHARE
            or {*self.old.uncounted} == {*self.new.uncounted}
        ):
            return ""
        reason = _main_reason(self.old if old < new else self.new)
        return f"priced work takes {old:.0%} of the old side's working time, and {new:.0%} of the new one's ({reason})"

    @cached_property
    def totals(self) -> dict[str, Change]:
        """By the name of the Report's attribute. A figure that either report did not measure is left out.

        So are the counts of work, if there is a `why_no_counts`.
        """
        pairs = {name: (getattr(self.old, name), getattr(self.new, name)) for name in _TOTALS if self._compares(name)}
        return {name: self._change(name, *pair) for name, pair in pairs.items() if None not in pair}

    @cached_property
    def modules(self) -> tuple[ModuleChange, ...]:
        """The modules that differ, largest change in FLOPs first. Their changes add up to those of the totals."""
        old, new = ({report.root, *(module.path for module in report.modules)} for report in (self.old, self.new))
        timed = all(report.timing and report.timing.breakdown != "phase" for report in (self.old, self.new))
        before, after = _module_figures(self.old, new, timed), _module_figures(self.new, old, timed)
        changes = []
        for path in after | before:
            figures = [self._change(name, before[path][name], after[path][name]) for name in _MODULE_FIGURES]
            if path not in old or path not in new:
                changes.append(ModuleChange(path, "added" if path in new else "removed", *figures))
            elif any(figure.delta for figure in figures):
                changes.append(ModuleChange(path, "changed", *figures))
        return tuple(sorted(changes, key=lambda change: (-abs(change.flops.delta), -abs(change.params.delta))))

    @property
    def added(self) -> tuple[str, ...]:
        """The paths that only the new report has. Their descendants are not listed again."""
        return tuple(change.path for change in self.modules if change.status == "added")

    @property
    def removed(self) -> tuple[str, ...]:
        return tuple(change.path for change in self.modules if change.status == "removed")

    @cached_property
    def warnings(self) -> tuple[str, ...]:
        """Reasons why a change may not come from the model."""
        found = [warning] if (warning := self._steps_warning()) else []
        if self.why_no_counts:
            found.append(f"MACs, FLOPs and bytes are not compared: {self.why_no_counts}.")
        for warning, condition in _CONDITIONS.items():
            if (old := condition(self.old)) != (new := condition(self.new)):
                found.append(
                    f"{warning}. Old: {old.removesuffix('.') or 'none'}. New: {new.removesuffix('.') or 'none'}."
                )
        before, after = self._notes_of(self.old, self.new), self._notes_of(self.new, self.old)
        if is_trace(self.old) and is_trace(self.new):
            # A trace's notes are findings, of which the other has no counterpart.
            own = (("old", before), ("new", after))
            found += [f"Of the {side} trace alone: {_first_notes(notes)}." for side, notes in own if notes]
        elif before or after:
            found.append(f"The assumptions differ. Old: {_first_notes(before)}. New: {_first_notes(after)}.")
        times = [report.device_time for report in (self.old, self.new) if report.device_time]
        if len(set(devices := [len({stream.device for stream in time.streams}) for time in times])) > 1:
            found.append(f"The numbers of devices differ. Old: {devices[0]:,}. New: {devices[1]:,}.")
        timed_on = [report.hardware.name for report in (self.old, self.new) if report.timing and report.hardware]
        if len(set(timed_on)) > 1:
            found.append(f"The hardware differs. Old: {timed_on[0]}. New: {timed_on[1]}.")
        for side, report in (("old", self.old), ("new", self.new)):
            if report.uncounted:
                found.append(f"The {side} report has uncounted calls, so its totals are too low: {_uncounted(report)}.")
        return tuple(found)

    def grown_past(self, fraction: float | Fraction) -> dict[str, Change]:
        """Which of "flops" and "params" grew by more than `fraction`, such as 0.05. Any growth from 0 does.

        It raises where the counts are not compared.
        """
        try:
            # By way of its text, 0.05 is one twentieth and not the binary number nearest to it.
            limit = Fraction(str(fraction))
        except ValueError:
            limit = Fraction(-1)
        if limit < 0:
            raise InputError(f"A budget is a fraction of 0 or more, such as 0.05 for 5%, not {fraction!r}.")
        if self.why_no_counts:
            raise InputError(
                f"The budget cannot be checked: {self.why_no_counts}. Record both traces in the same way, with "
                "record_shapes=True and without CUDA graphs, or compare the reports of `flopwatch count`."
            )
        budgeted = {name: self.totals[name] for name in _BUDGETED}
        return {name: change for name, change in budgeted.items() if grew_past(change, limit)}

    def save(self, path: PathLike) -> None:
        """Write it as .md, .json, .html or .txt."""
        from flopwatch.render.diff_files import save

        save(self, path)

    def _compares(self, name: str) -> bool:
        return not (self.why_no_counts and name.endswith(("macs", "flops", "bytes")) and name != "peak_bytes")

    def _change(self, name: str, old: float, new: float) -> Change:
        if not self._compares(name):
            return Change(0, 0)
        if self.is_per_step and not name.endswith("params"):
            old, new = map(_share, (old, new), self.steps)
        return _change_in_time(old, new) if name == "seconds" else Change(old, new)

    def _kernel_changes(self, key: str) -> tuple[TimeChange, ...]:
        if self.old.device_time is None or self.new.device_time is None:
            return ()
        old, new = (
            [(getattr(kernel, key), kernel.calls, kernel.seconds) for kernel in time.kernels]
            for time in (self.old.device_time, self.new.device_time)
        )
        return self._time_changes(old, new)

    def _time_changes(self, old: Iterable[_Timed], new: Iterable[_Timed]) -> tuple[TimeChange, ...]:
        before, after = _sums(old), _sums(new)
        changes = []
        for name in after | before:
            calls, seconds = map(self._change, ("calls", "seconds"), before.get(name, (0, 0)), after.get(name, (0, 0)))
            if any(seconds) and (calls.delta or seconds.delta):
                is_in_both = name in before and name in after
                status: _Status = "changed" if is_in_both else "added" if name in after else "removed"
                changes.append(TimeChange(name, status, calls, seconds))
        return tuple(sorted(changes, key=lambda change: -abs(change.seconds.delta)))

    def _notes_of(self, report: Report, other: Report) -> list[str]:
        """Those that the other lacks. Any two traces differ in the numbers of their steps, ranks and kernels."""

        def gist(note: str) -> str:
            return _NUMBER.sub("", note) if self.device_time else note

        shared = set(map(gist, other.run.notes))
        if is_trace(report) and is_trace(other):
            shared.update(gist(note) for note in report.run.notes if note.startswith(_OF_ANY_TRACE))
        return [note for note in report.run.notes if gist(note) not in shared]

    def _steps_warning(self) -> str:
        old, new = self.old.device_time, self.new.device_time
        if old is None or new is None:
            return ""
        if self.is_per_step:
            outside = " Work outside the steps is shared among them." if old.outside_steps or new.outside_steps else ""
            numbers = "Old: {:,}. New: {:,}.".format(*self.steps)
            return f"The numbers of steps differ, so all figures are per step. {numbers}{outside}"
        if all(self.steps):
            return ""
        is_counted = self.old.macs and self.new.macs and not self.why_no_counts
        what, work = ("MACs", (self.old.macs, self.new.macs)) if is_counted else ("kernels", map(_launches, (old, new)))
        before, after = work
        if not before or (max(self.steps) < 2 and 1 / _LIKE_WORK <= after / before <= _LIKE_WORK):
            return ""
        unmarked = "The new trace marks no" if old.steps else "The old trace marks no" if new.steps else "Neither marks"
        return (
            f"The traces may cover different numbers of steps: the new one has {after / before:.3g} times the {what}. "
            f"{unmarked} steps, so whole traces are compared."
        )

    def __repr__(self) -> str:
        if self.why_no_counts:
            return f"<Diff: counts not compared, modules that differ: {len(self.modules):,}>"
        flops, params = (self.totals[name].delta for name in _BUDGETED)
        return f"<Diff: {round(flops):+,} FLOPs, {params:+,} parameters, modules that differ: {len(self.modules):,}>"

    def __str__(self) -> str:
        from flopwatch.render.differences import diff_sections
        from flopwatch.render.terminal import text_of

        return text_of(diff_sections(self))

    def _repr_html_(self) -> str:
        from flopwatch.render.differences import diff_sections
        from flopwatch.render.markup import html_of

        return html_of(diff_sections(self))


def diff(old: Report | PathLike, new: Report | PathLike) -> Diff:
    """Compare two reports, or the files that they were saved to."""
    return Diff(old if isinstance(old, Report) else load(old), new if isinstance(new, Report) else load(new))


def _priced_share(report: Report) -> float | None:
    """Of the time in operators that compute or move data. None where only a trace could tell."""
    if not report.uncounted:
        return 1.0
    unpriced = sum(row.seconds or 0.0 for row in report.rows if row.uncounted is not None)
    priced = sum(row.seconds or 0.0 for row in report.rows if (row.flops or row.bytes) and not row.communicated_bytes)
    return priced / (priced + unpriced) if is_trace(report) and priced + unpriced else None


def _main_reason(report: Report) -> str:
    """Why the longest part of its uncounted work has no price."""
    times = _sums((row.uncounted, row.calls, row.seconds or 0.0) for row in report.rows if row.uncounted is not None)
    return max(times, key=lambda reason: times[reason][1])


def _change_in_time(old: float, new: float) -> Change:
    """Equal times differ in their last digits when they are added up in another way."""
    return Change(old, old if math.isclose(old, new, rel_tol=1e-12) else new)


def _share(total: float, steps: int) -> float:
    """A count stays an integer where it can."""
    return total // steps if isinstance(total, int) and not total % steps else total / steps


def _sums(entries: Iterable[_Timed]) -> dict[str, tuple[int, float]]:
    sums: dict[str, tuple[int, float]] = {}
    for name, calls, seconds in entries:
        so_far = sums.get(name, (0, 0.0))
        sums[name] = (so_far[0] + calls, so_far[1] + seconds)
    return sums


def _launches(time: DeviceTime) -> int:
    return sum(kernel.calls for kernel in time.kernels)


def _first_notes(notes: Sequence[str]) -> str:
    more = f" (and {len(notes) - _NAMED_NOTES:,} more)" if len(notes) > _NAMED_NOTES else ""
    return (" ".join(notes[:_NAMED_NOTES]).removesuffix(".") or "none") + more


def _uncounted(report: Report) -> str:
    """The first few, by time where there is one. A compiled model's trace has hundreds, with long names."""
    calls = report.uncounted
    times = _sums((row.op, row.calls, row.seconds or 0.0) for row in report.rows if row.uncounted is not None)
    named = sorted(calls, key=lambda op: -times[op][1])[:_NAMED_OPERATORS]
    listing = (f"{op if len(op) <= _LONGEST_NAME else op[: _LONGEST_NAME - 2] + '..'} x{calls[op]:,}" for op in named)
    return ", ".join(listing) + (f" and {len(calls) - len(named):,} more" if len(calls) > len(named) else "")


def _module_figures(report: Report, other_paths: set[str], timed: bool) -> dict[str, dict[str, float]]:
    """Each module's own figures. A subtree that the other report lacks is gathered under its top."""
    top_of = {report.root: report.root}
    figures: dict[str, dict[str, float]] = defaultdict(lambda: dict.fromkeys(_MODULE_FIGURES, 0))
    for module in report.modules:
        parent = paths.parent_of(module.path)
        under_unmatched = module.path not in other_paths and parent in top_of and parent not in other_paths
        top_of[module.path] = top_of[parent] if under_unmatched else module.path
        figures[top_of[module.path]]["params"] += module.params
    for row in report.rows:
        sums = figures[top_of[row.module]]
        sums["macs"] += row.macs
        sums["flops"] += row.flops
        sums["bytes"] += row.bytes
        if timed and row.seconds:
            sums["seconds"] += row.seconds
    return figures
