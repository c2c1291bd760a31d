"""What a diff says, in sections."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from flopwatch.render import summary, units
from flopwatch.render.document import Block, Cell, Fact, Section, Table, Text
from flopwatch.report import paths
from flopwatch.report.differences import Change, Diff, ModuleChange, TimeChange
from flopwatch.report.report import Report

Unit = Callable[[float], str]

_CHANGES = 20
_TIME_CHANGES = 5
_TRACE_CHANGES = 10
_NAME_WIDTH = 36
_FEWEST_LAYERS = 3
_FIRST_NUMBER = re.compile(r"(?<![^.])[0-9]{1,9}(?![^.])")
_LAST_NUMBER = re.compile(r"(?<![^._])(0|[1-9][0-9]{0,8})\Z")

FIGURES: dict[str, tuple[str, Unit]] = {
    "macs": ("MACs", units.macs),
    "matmul_flops": ("Matmul FLOPs", units.flops),
    "model_flops": ("Model FLOPs", units.flops),
    "flops": ("All FLOPs", units.flops),
    "bytes": ("Bytes moved", units.size),
    "params": ("Parameters", units.count),
    "trainable_params": ("Trainable", units.count),
    "active_params": ("Active", units.count),
    "communicated_bytes": ("Communicated", units.size),
    "peak_bytes": ("Peak memory", units.size),
    "seconds": ("Time", units.seconds),
}
_CLOCK = {
    "span": "Span",
    "busy": "Busy",
    "idle": "Idle",
    "compute": "Compute",
    "unpriced": "  of it unpriced",
    "communication": "Communication",
    "exposed_communication": "  of it exposed",
    "copies": "Copies",
    "idle_before": "Idle between steps",
}
_PART_OF = {"trainable_params": "params", "active_params": "params", "model_flops": "matmul_flops"}


def diff_sections(diff: Diff, *, top: int | None = None) -> list[Section]:
    """`top` is the number of rows in each ranking."""
    parents = {paths.parent_of(module.path) for module in (*diff.old.modules, *diff.new.modules) if module.path}
    sides = [Fact("Old", _described(diff.old)), Fact("New", _described(diff.new))]
    opening = Section("What changed", [sides, *(Text(f"Warning: {text}", "alert") for text in diff.warnings)])
    totals = _totals(diff)
    counts = [Section(_titled("Totals", diff), [totals])] if totals.rows else []
    if diff.device_time:
        top = _TRACE_CHANGES if top is None else top
        if parents and any(any(_counted_deltas([each])) for each in diff.modules):
            counts.append(_modules(diff, parents, top))
        return [opening, *_device_sections(diff, parents, top), *counts]
    sections = [opening, *counts]
    if not diff.why_no_counts:
        sections.append(_modules(diff, parents, _CHANGES if top is None else top))
    by_time = sorted((each for each in diff.modules if each.seconds.delta), key=lambda each: -abs(each.seconds.delta))
    if shown := by_time[: _TIME_CHANGES if top is None else top]:
        rows = [(_group_name([each], parents), *_before_and_after(each.seconds, units.seconds)) for each in shown]
        sections.append(Section("Largest changes in time", [Table(("Module", "Old", "New", "Change", "%"), rows)]))
    if operators := _ranking("Operator", diff.operators, _TIME_CHANGES if top is None else top):
        sections.append(Section("Time by operator", operators))
    return sections


def percentage(change: Change) -> str:
    """Such as "+4.2%". A change too small to show still has its sign."""
    if change.fraction is None:
        return "from 0" if change.delta else ""
    if 0 < abs(change.fraction) < 0.0005:
        return "+<0.1%" if change.delta > 0 else "-<0.1%"
    return f"{change.fraction:+,.1%}" if change.delta else ""


def _described(report: Report) -> str:
    return ", ".join(filter(None, [summary.title(report), report.run.inputs, f"{report.attention} attention"]))


def _titled(title: str, diff: Diff) -> str:
    return f"{title}, per step" if diff.is_per_step else title


def _device_sections(diff: Diff, parents: set[str], top: int) -> list[Section]:
    clock = [
        (label, *_before_and_after(change, units.seconds))
        for name, label in _CLOCK.items()
        if any(change := diff.device_time.get(name, Change(0, 0))) or name == "span"
    ]
    sections = [Section(_titled("Device time", diff), [Table(("By the clock", "Old", "New", "Change", "%"), clock)])]
    rankings = {
        "kind of kernel": _ranking("Kind", diff.kernel_kinds, top),
        "kernel": _ranking("Kernel", diff.kernels, top),
        "module": _ranking("Module", _module_times(diff, parents), top) if parents else [],
        "operator": _ranking("Operator", diff.operators, top),
    }
    if kinds := rankings["kind of kernel"]:
        kinds.append(Text("From here on, the times of kernels that overlap are added up.", "faint"))
    earlier = [time.launched_earlier for time in (diff.old.device_time, diff.new.device_time) if time]
    if kinds and any(earlier):
        old, new = map(units.seconds, earlier)
        text = f"Kernels launched before the recording began are in no module or operator. Old: {old}. New: {new}."
        kinds.append(Text(text, "faint"))
    return sections + [Section(_titled(f"Time by {by}", diff), blocks) for by, blocks in rankings.items() if blocks]


def _ranking(header: str, changes: Sequence[TimeChange], top: int) -> list[Block]:
    if not changes:
        return []
    rows = [_time_row(change) for change in changes[:top]]
    if rest := changes[top:]:
        others = f"({units.plural(len(rest), 'other')})"
        rows.append([others, *_before_and_after(_total([each.seconds for each in rest]), units.seconds), ""])
    headers = (header, "Old", "New", "Change", "%", "Calls")
    if not any(change.calls.delta for change in changes[:top]):
        return [Table(headers[:-1], [row[:-1] for row in rows])]
    return [Table(headers, rows, optional=("Calls",))]


def _time_row(change: TimeChange) -> list[Cell]:
    old, new, delta, percent = _before_and_after(change.seconds, units.seconds)
    if change.status != "changed":
        old, new = (units.NOT_MEASURED, new) if change.status == "added" else (old, units.NOT_MEASURED)
        percent = Text(change.status, "strong")
    return [change.name, old, new, delta, percent, _signed(change.calls.delta, units.number)]


def _total(changes: Sequence[Change]) -> Change:
    return Change(sum(change.old for change in changes), sum(change.new for change in changes))


def _module_times(diff: Diff, parents: set[str]) -> list[TimeChange]:
    """The same module of every layer is one row. The layers are the level of a path that has most like siblings."""
    known = {module.path for module in (*diff.old.modules, *diff.new.modules)}
    siblings = Counter(map(_stem, known))
    groups: dict[object, list[ModuleChange]] = defaultdict(list)
    for change in diff.modules:
        if any(change.seconds):
            layer = max(paths.lineage(change.path), key=lambda path: (siblings[_stem(path)], -len(path)))
            place = (_stem(layer), change.path[len(layer) :]) if siblings[_stem(layer)] >= _FEWEST_LAYERS else None
            # Siblings without submodules, such as an attention's four projections, do different work.
            groups[place if place and layer in parents else change.path, change.status].append(change)
    found = [
        TimeChange(_group_name(group, parents), group[0].status, Change(0, 0), _total([each.seconds for each in group]))
        for group in groups.values()
    ]
    found = sorted((each for each in found if each.seconds.delta), key=lambda each: -abs(each.seconds.delta))
    names = _shortened([each.name for each in found])
    return [each._replace(name=name) for each, name in zip(found, names, strict=True)]


def _shortened(names: Sequence[str]) -> list[str]:
    """A trace's paths are made of class names, and so are long. Those that would become alike keep more."""
    short = list(names)
    for width in (2 * _NAME_WIDTH, _NAME_WIDTH):
        shorter = [paths.shortened(name, width) for name in names]
        uses = Counter(shorter)
        short = [new if uses[new] == 1 else old for old, new in zip(short, shorter, strict=True)]
    return short


def _stem(path: str) -> str:
    return _LAST_NUMBER.sub("#", path)


def _totals(diff: Diff) -> Table:
    rows = []
    for name, change in diff.totals.items():
        says_nothing = change == diff.totals[_PART_OF[name]] if name in _PART_OF else not any(change)
        lacks_params = name == "params" and says_nothing and (diff.device_time or diff.why_no_counts)
        if lacks_params or (diff.device_time and name == "seconds"):
            continue  # A trace's time has its own sections, and it holds no parameters.
        if name in ("macs", "flops", "params") or not says_nothing:
            label, unit = FIGURES[name]
            exact = f"{round(change.delta):+,}" if change.delta and name != "seconds" else ""
            rows.append((label, *_before_and_after(change, unit), exact))
    return Table(("Total", "Old", "New", "Change", "%", "Exact change"), rows, optional=("Change",))


def _before_and_after(change: Change, unit: Unit) -> tuple[Cell, ...]:
    return unit(change.old), unit(change.new), _signed(change.delta, unit), Text(percentage(change), "strong")


def _signed(delta: float, unit: Unit) -> Cell:
    return f"{'+' if delta > 0 else '-'}{unit(abs(delta))}" if delta else Text("0", "faint")


def _modules(diff: Diff, parents: set[str], top: int) -> Section:
    groups = _alike([each for each in diff.modules if each.status != "changed" or any(_counted_deltas([each]))])
    if not groups:
        return Section("Modules", ["No module's counts changed."])
    names = [_group_name(group, parents) for group in groups[:top]]
    names = _shortened(names) if diff.device_time else names
    rows = [_module_row(name, group[0].status, group) for name, group in zip(names, groups, strict=False)]
    if rest := [change for group in groups[top:] for change in group]:
        rows.append(_module_row(f"({units.plural(len(rest), 'other')})", "", rest))
    headers = ("Module", "Status", "Params", "MACs", "FLOPs", "Bytes")
    blocks: list[Block] = [Table(headers, rows, text_columns=(0, 1), optional=("Bytes", "MACs"))]
    if rest:
        blocks.append(Text(f"--top {len(groups)} shows all.", "faint"))
    changed = sum(map(len, groups)) - len(diff.added) - len(diff.removed)
    return Section(f"Modules: {changed:,} changed, {len(diff.added):,} added, {len(diff.removed):,} removed", blocks)


def _module_row(name: str, status: str, changes: Sequence[ModuleChange]) -> list[Cell]:
    deltas = _counted_deltas(changes)
    return [name, status, *map(_signed, deltas, (units.count, units.macs, units.flops, units.size))]


def _counted_deltas(changes: Sequence[ModuleChange]) -> list[float]:
    return [sum(getattr(change, name).delta for change in changes) for name in ("params", "macs", "flops", "bytes")]


def _alike(changes: list[ModuleChange]) -> list[list[ModuleChange]]:
    """The same change in every layer is one row. Largest first."""
    groups: dict[object, list[ModuleChange]] = defaultdict(list)
    for change in changes:
        groups[tuple(_FIRST_NUMBER.split(change.path, maxsplit=1)), change.status, change.flops, change.params].append(
            change
        )
    return sorted(groups.values(), key=lambda group: -abs(group[0].flops.delta) * len(group))


def _group_name(group: list[ModuleChange], parents: set[str]) -> str:
    path = paths.merged_path(change.path for change in group)
    is_own = group[0].status == "changed" and group[0].path in parents
    name = paths.own_name(path) if is_own else path or summary.ROOT_NAME
    return name if len(group) == 1 else f"{name} x{len(group)}"
