"""The Report: rows of priced work, and selections of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from flopwatch.errors import InputError, UnknownNameError, did_you_mean
from flopwatch.files import PathLike
from flopwatch.report import paths
from flopwatch.report.call import PHASES
from flopwatch.report.compilation import Compilation
from flopwatch.report.device_time import LOADING, Collective, DeviceTime
from flopwatch.report.records import Attention, Hardware, Memory, ModuleRecord, Row, Run, Timing, Verdict

if TYPE_CHECKING:
    from flopwatch.hardware.roofline import Roofline


@dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    """What a run cost. Selections are Reports too, and compose in any order."""

    rows: tuple[Row, ...] = ()
    modules: tuple[ModuleRecord, ...] = ()
    """Parents before children. Every row's module is here, and so are its ancestors up to `root`."""
    run: Run = field(default_factory=Run)
    timing: Timing | None = None
    memory: Memory | None = None
    hardware: Hardware | None = None
    """The device that renderings hold this run against."""
    root: str = ""
    """The path of the selected module."""
    selection: tuple[str, ...] = ()
    """The selections that led here, in words. Empty for a whole run."""
    device_time: DeviceTime | None = None
    """Where a traced device's time went. None without device events, and in a selection."""
    collectives: tuple[Collective, ...] = ()
    """Those of a trace, with their times, the longest first. A selection has none."""
    compilation: Compilation | None = None
    """The kernels, graph breaks and recompilations of compiled code that was timed. None in a selection."""

    @cached_property
    def macs(self) -> int:
        return sum(row.macs for row in self.rows)

    @property
    def matmul_flops(self) -> int:
        return 2 * self.macs

    @cached_property
    def model_flops(self) -> int:
        """The matmul FLOPs of forward and backward, without recompute: the figure of papers, and of MFU."""
        return 2 * sum(row.macs for row in self.rows if row.phase in ("forward", "backward"))

    @cached_property
    def other_flops(self) -> int:
        return sum(row.other_flops for row in self.rows)

    @property
    def flops(self) -> int:
        return self.matmul_flops + self.other_flops

    @cached_property
    def bytes(self) -> int:
        return sum(row.bytes for row in self.rows)

    @property
    def communicated_bytes(self) -> int:
        return sum(row.communicated_bytes for row in self.rows)

    @property
    def calls(self) -> int:
        return sum(row.calls for row in self.rows)

    @property
    def params(self) -> int:
        return sum(module.params for module in self.modules)

    @property
    def trainable_params(self) -> int:
        return sum(module.trainable_params for module in self.modules)

    @property
    def active_params(self) -> int:
        """The parameters that one token meets: fewer than `params` in a mixture of experts."""
        return sum(module.params if module.active_params is None else module.active_params for module in self.modules)

    @property
    def uncounted(self) -> dict[str, int]:
        """Calls by operator name, for whatever has no price. Empty means that the totals are complete."""
        calls: dict[str, int] = {}
        for row in self.rows:
            if row.uncounted is not None:
                calls[row.op] = calls.get(row.op, 0) + row.calls
        return calls

    @property
    def uncounted_reasons(self) -> dict[str, str]:
        return {row.op: row.uncounted for row in self.rows if row.uncounted is not None}

    @property
    def attention(self) -> Attention:
        return self.run.attention

    @cached_property
    def seconds(self) -> float | None:
        """None where time was not measured, or not at the level of this selection."""
        if self.timing is None:
            return None
        measured = [row.seconds for row in self.rows if row.seconds is not None]
        return sum(measured, 0.0) if measured or self.timing.breakdown == "operator" else None

    @property
    def data_wait(self) -> float | None:
        """The seconds spent waiting for batches: by a step, or by a trace's device. None if that is not known."""
        if self.device_time is not None:
            return self.device_time.idle_by_cause.get(LOADING, 0.0)
        return None if self.timing is None or self.selection else self.timing.data_wait

    @property
    def padding(self) -> float | None:
        """The share of the batch's positions that its mask hides. None without a mask."""
        return (self.run.padding_tokens or 0) / self.run.masked_positions if self.run.masked_positions else None

    @property
    def peak_bytes(self) -> int | None:
        """None unless memory was measured. A peak belongs to the whole run, so selections have none."""
        return None if self.memory is None else self.memory.peak_bytes

    @property
    def verdict(self) -> Verdict | None:
        """Whether the peak fits `hardware`, beside its context and allocator. None if either size is not known."""
        from flopwatch.hardware.room import room_on

        room = None if self.hardware is None else room_on(self.hardware)
        return None if room is None or self.peak_bytes is None else room.verdict(self.peak_bytes)

    @property
    def verdict_caveats(self) -> tuple[str, ...]:
        """Why the peak on `hardware` may be another than this run's. Empty if no such reason is known."""
        from flopwatch.hardware.room import caveats

        return caveats(self) if self.verdict else ()

    def phase(self, name: str) -> Report:
        if name not in PHASES:
            raise UnknownNameError(f"There is no phase {name!r}. The phases are {', '.join(PHASES)}.")
        return self._select(f"phase {name}", rows=tuple(row for row in self.rows if row.phase == name))

    def op(self, name: str) -> Report:
        """The calls of one operator, such as "aten::mm"."""
        return self._select(f"operator {name}", rows=tuple(row for row in self.rows if row.op == name))

    def module(self, path: str) -> Report:
        """A module with its descendants. It takes the names of `named_modules()`, and the keys of `by_module`."""
        known = {module.path for module in self.modules}
        if path in known:
            return self._select_modules(path, path, lambda other: paths.is_within(other, path))
        if (owner := paths.owner_named(path)) in known and owner is not None:
            return self._select_modules(path, owner, lambda other: other == owner)
        if (unwrapped := paths.without_wrappers(path)) != path:
            return self.module(unwrapped)
        if paths.is_within(self.root, path):
            return self
        hint = did_you_mean(path, known) or " The names are those of named_modules()."
        raise UnknownNameError(f"This report has no module {path!r}.{hint}")

    def by_phase(self) -> dict[str, Report]:
        """The phases that ran."""
        present = {row.phase for row in self.rows}
        return {name: self.phase(name) for name in PHASES if name in present}

    def by_op(self) -> dict[str, Report]:
        """Operators, most FLOPs first."""
        groups: dict[str, list[Row]] = defaultdict(list)
        for row in self.rows:
            groups[row.op].append(row)
        reports = {name: self._select(f"operator {name}", rows=tuple(rows)) for name, rows in groups.items()}
        return dict(sorted(reports.items(), key=lambda item: (-item[1].flops, -item[1].bytes)))

    def by_module(self, depth: int | None = None) -> dict[str, Report]:
        """Parts that add up to this report: the modules `depth` levels down, or the leaves.

        A parent's work beside its submodules is under "<parent> (own)".
        """
        if depth is not None and depth < 0:
            raise InputError(f"depth must be 0 or more, or None for the leaves, not {depth}.")
        limit = None if depth is None else paths.depth_of(self.root) + depth
        part_of = {module.path: ".".join(module.path.split(".")[:limit]) for module in self.modules}
        modules: dict[str, list[ModuleRecord]] = defaultdict(list)
        rows: dict[str, list[Row]] = defaultdict(list)
        for module in self.modules:
            modules[part_of[module.path]].append(module)
        for row in self.rows:
            rows[part_of[row.module]].append(row)

        parents = {paths.parent_of(path) for path in modules if path != self.root}
        parts = {}
        for path, members in modules.items():
            if path in parents and not rows[path] and not members[0].params:
                continue
            name = paths.own_name(path) if path in parents else path
            parts[name] = self._select(f"module {name}", rows=tuple(rows[path]), modules=tuple(members), root=path)
        return parts

    def to_dicts(self) -> list[dict[str, Any]]:
        """One dictionary per row, for `pandas.DataFrame`. Every numeric column adds up to its total."""
        columns = [name for name in Row._fields if name != "call"]
        return [dict(zip(columns, row, strict=False), matmul_flops=2 * row.macs, flops=row.flops) for row in self.rows]

    def roofline(self, hardware: Hardware | str | None = None) -> Roofline:
        """This work against a device's limits: a known device's name, your own figures, or the device it ran on."""
        from flopwatch.hardware.roofline import roofline

        return roofline(self, hardware)

    def save(self, path: PathLike, *, shapes: bool = False) -> None:
        """Write the report, whole or not at all. The extension picks the format. JSON always has the shapes."""
        from flopwatch.render.formats import save

        save(self, path, shapes=shapes)

    def to_text(self, *, depth: int | None = None, top: int | None = None, shapes: bool = False) -> str:
        """What `print` shows, with `depth` levels of modules, rankings of `top` rows, and the modules' `shapes`."""
        from flopwatch.render.sections import report_sections
        from flopwatch.render.terminal import text_of

        return text_of(report_sections(self, depth=depth, top=top, shapes=shapes))

    def __str__(self) -> str:
        return self.to_text()

    def __repr__(self) -> str:
        gap = f", {sum(self.uncounted.values()):,} calls uncounted" if self.uncounted else ""
        name = " ".join(filter(None, ["Report", self.run.model, *(f"[{step}]" for step in self.selection)]))
        return f"<{name}: {self.macs:,} MACs, {self.flops:,} FLOPs, {self.params:,} parameters{gap}>"

    def _repr_html_(self) -> str:
        from flopwatch.render.markup import html_of
        from flopwatch.render.sections import report_sections

        return html_of(report_sections(self))

    def _select(self, step: str, **changes: Any) -> Report:
        of_whole_run: dict[str, Any] = {"memory": None, "device_time": None, "collectives": (), "compilation": None}
        return replace(self, selection=(*self.selection, step), **of_whole_run, **changes)

    def _select_modules(self, name: str, root: str, keep: Callable[[str], bool]) -> Report:
        if not name:
            return self
        return self._select(
            f"module {name}",
            rows=tuple(row for row in self.rows if keep(row.module)),
            modules=tuple(module for module in self.modules if keep(module.path)),
            root=root,
        )


def is_trace(report: Report) -> bool:
    """A trace has times, and knows neither parameters nor where the model was."""
    return report.timing is not None and not report.params and not report.run.device


def with_notes(report: Report, *notes: str) -> Report:
    """The report with more assumptions or limits, each said once."""
    return replace(report, run=replace(report.run, notes=tuple(dict.fromkeys((*report.run.notes, *notes)))))
